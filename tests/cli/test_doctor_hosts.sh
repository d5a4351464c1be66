#!/usr/bin/env bash
# shellcheck source=tests/support/lan.sh
source "$SOURCE_DIR/tests/support/lan.sh"
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

is_listening() { [[ $(on_host "$1" ss -Hltn) ]]; }

test_the_rank_behind_a_slow_cable_is_named() {
    make_lan 3
    limit_host 1 20mbit
    for host in 0 1 2; do start_node $host 3 gradsync doctor; done
    wait
    expect_text log.0 'Links tested: 3; slow: 2'
    expect_equal "$(grep 'is slow' log.0 | cut -d' ' -f1,2)" "rank 1"
}

test_a_slow_host_that_has_most_links_does_not_set_the_bar() {
    make_lan 3
    local host script=({0..3}-{4,5}"=90000")
    for host in 0 1 2; do
        GRADSYNC_SECRET=of-this-test on_host $host gradsync run -n 4,1,1 --nodes 3 --node-rank $host \
            --master 10.9.0.1 -- "$BUILD_DIR/tests/cli/scripted_links" "${script[@]}" >log.$host &
    done
    wait
    expect_text log.0 'Links tested: 15; slow: 8'
}

# Each message takes three trips, so an echo of the library's takes 120 ms here.
test_the_round_trip_is_that_of_the_link() {
    DELAY_LINE=$BUILD_DIR/bench/cluster/bench_delay_line \
        "$SOURCE_DIR/bench/reducer/slow-link" --rate 10mbit --round-trip 40 -- gradsync doctor >log
    expect_text log 'between hosts +[4-9][0-9]{4}\.'
}

test_both_ends_of_a_cut_link_are_named() {
    make_lan 3
    on_host 1 ip route add blackhole 10.9.0.3
    for host in 0 1 2; do GRADSYNC_SILENCE_MS=2000 start_node $host 3 gradsync doctor; done
    wait
    for host in 0 1 2; do expect_text log.$host 'rank 2 .* cannot be reached at 10\.9\.0\.3:[0-9]+ from rank 1 '; done
}

test_a_range_of_ports_that_is_taken_is_a_problem() {
    make_lan 1
    GRADSYNC_TIMEOUT_MS=60000 RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=7000 \
        ip netns exec host0 gradsync doctor >/dev/null &
    eventually is_listening 0
    GRADSYNC_LISTEN_PORTS=7000 expect_status 1 on_host 0 gradsync doctor
    expect_text out 'PROBLEM.*every port is taken'
}

test_a_rank_that_cannot_be_reached_is_named() {
    make_lan 3
    cable 2 down
    for host in 2 1 0; do GRADSYNC_TIMEOUT_MS=4000 start_node $host 3 gradsync doctor; done
    if wait $!; then fail "doctor found nothing wrong"; fi
    expect_text log.0 'PROBLEM.*ranks? (1(,| and) )?2\b'
}

run_tests
