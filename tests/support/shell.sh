# shellcheck shell=bash
# Sourced by tests written in shell. Each function named test_* is a test: run_tests, the script's last
# line, runs each in a subshell and an empty folder, where any command that fails ends it. CASES may hold
# a pattern that picks some of them.
set -uo pipefail

EXIT_SKIPPED=77
PATH=$BUILD_DIR/bin:$PATH

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

skip() {
    echo "$1" >&2
    exit "$EXIT_SKIPPED"
}

need_program() {
    local program
    for program; do command -v "$program" >/dev/null || skip "$program is not installed"; done
}

expect_equal() { [[ $1 == "$2" ]] || fail "got:      $1" "expected: $2"; }

# expect_text FILE PATTERN: some line matches the extended regular expression.
expect_text() { grep -Eq -- "$2" "$1" || fail "no line of $1 matches: $2" "$(head -c 4000 "$1")"; }

# expect_status STATUS COMMAND...: leaves the command's output in the files out and err.
expect_status() {
    local status=0
    "${@:2}" >out 2>err || status=$?
    ((status == $1)) || fail "status $status, not $1, from: ${*:2}" "$(tail -n 40 out err)"
}

# eventually COMMAND...: waits up to a minute for the command to succeed.
eventually() {
    local end=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < end)) || fail "never happened: $*"
        sleep 0.02
    done
}

stop_background_jobs() {
    local pid
    for pid in $(jobs -p); do kill -KILL "$pid" 2>/dev/null || true; done
}

# Returns EXIT_SKIPPED if no test failed but one was skipped, so that a skip is counted.
run_tests() {
    local name verdict=0 scratch
    scratch=$(mktemp -d)
    for name in $(compgen -A function test_ | grep -E "${CASES:-.}"); do
        mkdir "$scratch/$name"
        (
            set -eE
            trap 'echo "${BASH_SOURCE[0]}:$LINENO: failed: $BASH_COMMAND" >&2' ERR
            trap stop_background_jobs EXIT
            cd "$scratch/$name"
            "$name"
        )
        case $? in
        0) echo "ok      $name" ;;
        "$EXIT_SKIPPED") echo "skipped $name" && verdict=$((verdict ? verdict : EXIT_SKIPPED)) ;;
        *) echo "FAILED  $name" && verdict=1 ;;
        esac
    done
    rm -rf "$scratch"
    return "$verdict"
}
