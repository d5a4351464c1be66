# shellcheck shell=bash
# What the tests of installed use share.
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

# expect_average LAUNCHER PROGRAM: a build of examples/minimal gives the right answer on three ranks.
expect_average() {
    expect_status 0 "$1" run -n 3 -- "$2"
    expect_equal "$(sort out | xargs)" "rank 0 holds 1 and 1 rank 1 holds 1 and 1 rank 2 holds 1 and 1"
}
