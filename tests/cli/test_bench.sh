#!/usr/bin/env bash
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

bench() { expect_status 0 gradsync bench --time-ms 0 "$@"; }
checked_sizes() { awk '$NF == "ok" { print $1 }' out | xargs; }

test_every_collective_is_timed_and_checked() {
    for collective in allreduce broadcast reduce allgather gather reduce-scatter scatter alltoall; do
        bench -n 3 --collective $collective --sizes 0,12,300K
        expect_text out "^$collective of f32 in malloc buffers; ranks 3, hosts 1, transport shm"
        expect_equal "$(checked_sizes)" "0 12 307200"
    done
    bench --collective barrier
    expect_equal "$(checked_sizes)" 0
}

test_sums_that_round_or_wrap_are_still_checked() {
    for dtype in bf16 f16 f64 i8 u64; do
        bench -n 5 --dtype $dtype --shared --sizes 4K
        expect_equal "$(checked_sizes)" 4096
    done
}

test_sizes_round_up_to_whole_parts() {
    bench -n 3 --collective allgather --dtype f64 --sizes 1,25
    expect_equal "$(checked_sizes)" "24 48"
}

test_json_follows_the_launcher_and_the_settings() {
    need_program jq
    GRADSYNC_TRANSPORT=tcp GRADSYNC_ALGORITHM=ring \
        expect_status 0 gradsync run -n 4 -- gradsync bench --json --time-ms 0 --sizes 8,1M
    expect_equal "$(jq -c '[length, (.[1] | .ranks, .transport, .algorithm, .bytes)]' out)" '[2,4,"tcp","ring",1048576]'
    jq -e '.[1] | (.bytes / .median_us * 1e6 / .algorithm_bandwidth - 1 | fabs) < 1e-3
        and (.bus_bandwidth / .algorithm_bandwidth - 1.5 | fabs) < 1e-3 and .p99_us >= .median_us' out >/dev/null
}

test_bad_options_are_refused() {
    refused() { expect_status 2 gradsync bench "${@:2}" && expect_text err "$1"; }
    refused 'expected one of allreduce, broadcast' --collective all
    refused 'expected one of f32' --dtype float
    refused 'expected a size' --sizes 8,,16
    refused 'expected a size' --sizes -8
    refused 'expected a size' --sizes 99999999999999999999G
    refused 'takes no "allreduce"' allreduce
    RANK=0 WORLD_SIZE=1 refused 'a job of 1' -n 3
}

run_tests
