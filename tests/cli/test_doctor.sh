#!/usr/bin/env bash
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

test_the_report_has_what_a_bug_report_needs() {
    GRADSYNC_ISA=scalar expect_status 0 gradsync doctor
    expect_equal "$(grep -E '^\w+$' out | xargs)" "Host Transports Interfaces Devices Launcher Limits Settings"
    expect_text out 'instruction set +scalar'
    expect_text out 'shm +available'
    expect_text out '^  mpi +\S'
    expect_text out 'lo +127\.0\.0\.1'
    expect_text out 'host:0 .* GiB'
    expect_text out "open files +$(ulimit -n)\$"
    expect_text out 'GRADSYNC_ISA +scalar \(environment\)'
    expect_text out 'GRADSYNC_TRANSPORT +auto \(default\)'
}

test_the_secret_is_never_shown() {
    GRADSYNC_SECRET=swordfish expect_status 0 gradsync doctor
    expect_text out 'GRADSYNC_SECRET +hidden \(environment\)'
    if grep swordfish out err; then fail "there it is"; fi
}

test_what_would_stop_a_job_is_a_problem() {
    GRADSYNC_TRANSPORT=tpc expect_status 1 gradsync doctor
    expect_text out 'PROBLEM.*expected auto, shm, tcp or mpi'
    GRADSYNC_TRANSPROT=tcp expect_status 1 gradsync doctor
    expect_text out 'PROBLEM.*did you mean GRADSYNC_TRANSPORT'
    GRADSYNC_COMPRESSION=topk:2 expect_status 1 gradsync doctor
    expect_text out 'PROBLEM.*topk'
    RANK=3 WORLD_SIZE=2 expect_status 1 gradsync doctor
    expect_text out 'PROBLEM.*RANK'
}

test_under_a_launcher_every_pair_is_tested() {
    expect_status 0 gradsync run -n 5 -- gradsync doctor
    expect_text out 'All 5 ranks are reachable. Links tested: 10;'
    expect_equal "$(awk '/within a host/ { print $1 $2 }' out | sort | xargs)" "01 02 03 04 12 13 14 23 24 34"
    expect_equal "$(grep -c '^Settings' out)" 1
}

run_tests
