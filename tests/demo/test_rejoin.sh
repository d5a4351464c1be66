#!/usr/bin/env bash
# shellcheck source=tests/support/lan.sh
source "$SOURCE_DIR/tests/support/lan.sh"
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

[[ -d ${FASHION_MNIST_DIR:-/usr/share/datasets/fashion-mnist} ]] || skip "Fashion-MNIST is not installed"

start_trainer() { GRADSYNC_SILENCE_MS=2000 start_node "$1" 3 "$BUILD_DIR/examples/mlp/mlp" --epochs 1 --rejoin; }

# Slow cables hold the training back until the lost host has returned, however fast the machine is.
lose_and_regain() {
    local host pids=()
    make_lan 3
    for host in 0 1 2; do
        limit_host $host 50mbit
        start_trainer $host
        pids[host]=$!
    done
    eventually grep -q '^training' log.0
    sleep 0.5
    cable "$1" down
    kill -KILL "${pids[$1]}"
    wait "${pids[$1]}" 2>/dev/null || true
    eventually grep -q 'going on with 2 ranks' log.*

    cable "$1" up
    start_trainer "$1"
    pids[$1]=$!
    eventually grep -q "rejoined as rank $1 of 3" "log.$1"
    for host in 0 1 2; do on_host $host tc qdisc delete dev eth0 root; done
    for host in 0 1 2; do wait "${pids[host]}" || fail "host $host failed" "$(tail log.*)"; done
    expect_text log.0 'all 3 ranks hold the same weights'
    expect_text log.0 '^accuracy=0\.8'
}

test_a_host_that_went_silent_rejoins() { lose_and_regain 2; }

test_the_host_of_rank_zero_rejoins() { lose_and_regain 0; }

run_tests
