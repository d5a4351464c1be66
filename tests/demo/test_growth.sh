#!/usr/bin/env bash
# shellcheck source=tests/support/lan.sh
source "$SOURCE_DIR/tests/support/lan.sh"
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

[[ -d ${FASHION_MNIST_DIR:-/usr/share/datasets/fashion-mnist} ]] || skip "Fashion-MNIST is not installed"

MLP=$BUILD_DIR/examples/mlp/mlp
export GRADSYNC_SECRET=of-this-test

# start_launcher HOST LOG OPTION...: gradsync run in the background.
start_launcher() { ip netns exec "host$1" gradsync run --no-bind --keep-going "${@:3}" >"$2" 2>&1 & }

has_lines() { (($(grep -c "$2" "$3" || true) == $1)); }

# Slow cables hold the training back until the newcomers are in, however fast the machine is.
test_a_job_of_two_takes_in_two_from_another_host_and_loses_rank_zero() {
    local host pids=() trainer=("$MLP" --epochs 1 --max-ranks 4 --kill-rank 0)
    make_lan 3
    for host in 0 1; do
        limit_host $host 50mbit
        start_node $host 2 "${trainer[@]}"
        pids[host]=$!
    done
    eventually grep -q '^training .* on 2 ranks' log.0
    start_launcher 2 log.2 -n 2 --join 10.9.0.1 -- "${trainer[@]}"
    pids[2]=$!
    eventually has_lines 2 'joined as rank' log.2
    for host in 0 1; do on_host $host tc qdisc delete dev eth0 root; done
    for host in 1 2; do wait "${pids[host]}" || fail "host $host failed" "$(tail log.*)"; done
    expect_text log.0 'rank 0 dies by SIGKILL'
    expect_text log.1 'all 3 ranks hold the same weights'
    expect_text log.1 '^accuracy=0\.8'
}

# The launch has a random job id, which the newcomer does not know.
test_on_one_host_a_newcomer_takes_over_from_ranks_that_leave_on_sigterm() {
    local launch trainer=("$MLP" --epochs 1000 --max-ranks 3)
    make_lan 1
    start_launcher 0 first -n 2 --master 127.0.0.1:4000 --grace 60 -- "${trainer[@]}"
    launch=$!
    start_launcher 0 second -n 1 --join 127.0.0.1:4000 --grace 60 -- "${trainer[@]}"
    eventually grep -q 'joined as rank 2 of 3' second
    kill "$launch"
    wait "$launch" || true
    has_lines 2 'rank . has left' first || fail "$(cat first)"
    eventually grep -q '^epoch' second
    kill $!
    wait $! || true
    expect_text second 'rank 0 has left'
    ! grep 'going on with' first second || fail "a rank saw the leaving as a loss"
}

run_tests
