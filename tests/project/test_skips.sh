#!/usr/bin/env bash
# Under CI, scripts/test fails if a test skipped that needs no GPU. These run its check on CTest's real reports.
# shellcheck source=tests/support/shell.sh
source "$SOURCE_DIR/tests/support/shell.sh"

# report COMMAND: runs the shell command as the test "sample", beside one that passes.
report() {
    cat >CTestTestfile.cmake <<END
add_test(passes true)
add_test(sample sh -c "$1")
set_tests_properties(sample PROPERTIES SKIP_RETURN_CODE 77)
END
    ctest --quiet --output-junit report.xml
}

test_a_suite_that_skips_is_named() {
    report 'exit 77'
    expect_status 1 "$SOURCE_DIR/scripts/unexcused-skips" report.xml another
    expect_equal "$(cat out)" 'must not skip under CI: sample'
}

test_a_case_that_skips_within_a_passing_suite_is_named() {
    report "printf '[  %s ] one_case' SKIPPED"
    expect_status 1 "$SOURCE_DIR/scripts/unexcused-skips" report.xml
    expect_text out sample
}

test_a_test_that_needs_a_gpu_may_skip() {
    report 'exit 77'
    expect_status 0 "$SOURCE_DIR/scripts/unexcused-skips" report.xml sample
}

run_tests
