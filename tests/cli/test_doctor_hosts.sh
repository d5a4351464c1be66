#!/usr/bin/env bash
# shellcheck source=tests/support/lan.sh
source "$SOURCE_DIR/tests/support/lan.sh"
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

test_the_rank_behind_a_slow_cable_is_named() {
    make_lan 3
    limit_host 1 20mbit
    for host in 0 1 2; do start_node $host 3 gradsync doctor; done
    wait
    expect_text log.0 'Links tested: 3; slow: 2'
    expect_equal "$(grep 'is slow' log.0 | cut -d' ' -f1,2)" "rank 1"
}

test_a_rank_that_cannot_be_reached_is_named() {
    make_lan 3
    cable 2 down
    for host in 2 1 0; do GRADSYNC_TIMEOUT_MS=4000 start_node $host 3 gradsync doctor; done
    if wait $!; then fail "doctor found nothing wrong"; fi
    expect_text log.0 '^gradsync: .*ranks? (1(,| and) )?2\b'
}

run_tests
