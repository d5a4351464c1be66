#include "support/test.h"

#include <stdlib.h>

#include "base/settings.h"

static gsync_status check_with(const char *name, const char *value) {
    setenv(name, value, 1);
    gsync_status status = settings_check_environment();
    unsetenv(name);
    return status;
}

TEST(values_survive_spaces_quotes_carriage_returns_and_case) {
    static const char *const spellings[] = {"tcp", " tcp ", "TCP", "\"tcp\"", "'Tcp'\r", "\" tcp \"\r\n"};
    for (size_t i = 0; i < sizeof spellings / sizeof *spellings; i++) {
        int64_t value = 0;
        setenv("GRADSYNC_TRANSPORT", spellings[i], 1);
        assert_ok(setting_number(SETTING_TRANSPORT, &value));
        assert_int_equal(value, GSYNC_TRANSPORT_TCP);
    }
    unsetenv("GRADSYNC_TRANSPORT");
}

TEST(a_bad_value_says_what_is_expected) {
    assert_error(check_with("GRADSYNC_TRANSPORT", "tpc"), GSYNC_ERR_ARGUMENT,
                 "GRADSYNC_TRANSPORT=\"tpc\": expected auto, shm, tcp or mpi");
    assert_error(check_with("GRADSYNC_TIMEOUT_MS", "10s"), GSYNC_ERR_ARGUMENT, "a whole number");
    assert_error(check_with("GRADSYNC_TIMEOUT_MS", "0"), GSYNC_ERR_ARGUMENT, "from 1 to");
    assert_error(check_with("GRADSYNC_CHECKSUM", "maybe"), GSYNC_ERR_ARGUMENT, "expected off, on");
}

TEST(a_misspelt_name_is_reported_with_the_nearest) {
    assert_error(check_with("GRADSYNC_TRANSPROT", "tcp"), GSYNC_ERR_ARGUMENT, "mean GRADSYNC_TRANSPORT");
    assert_error(check_with("GRADSYNC_TIMEOUT", "5"), GSYNC_ERR_ARGUMENT, "mean GRADSYNC_TIMEOUT_MS");
    assert_error(check_with("GRADSYNC_ALGO", "ring"), GSYNC_ERR_ARGUMENT, "mean GRADSYNC_ALGORITHM");
    assert_error(check_with("gradsync_log", "info"), GSYNC_ERR_ARGUMENT, "mean GRADSYNC_LOG");
    assert_error(check_with("GRADSYNC_LOG_LEVEL", "debug"), GSYNC_ERR_ARGUMENT, "mean GRADSYNC_LOG");
    assert_error(check_with("GRADSYNC_TIMEOUT_SEC", "5"), GSYNC_ERR_ARGUMENT, "mean GRADSYNC_TIMEOUT_MS");
    assert_error(check_with("GRADSYNC_COMPRESSOR", "int8"), GSYNC_ERR_ARGUMENT, "mean GRADSYNC_COMPRESSION");
}

TEST(names_that_belong_to_others_are_left_alone) {
    assert_ok(check_with("GRADSYNC_HOME", "/opt"));
    assert_ok(check_with("GRADSYNC_SERVICE_HOST", "x"));
    assert_ok(check_with("GRADSYNC_PORT", "x"));
    static const char *const own[] = {"GRADSYNC_LOG_DIR",    "GRADSYNC_LOGDIR",    "GRADSYNC_LOG_FILE",
                                      "GRADSYNC_JOB_DIR",    "GRADSYNC_STORE_DIR", "GRADSYNC_TRACE_DIR",
                                      "GRADSYNC_SECRET_NAME"};
    for (size_t i = 0; i < sizeof own / sizeof *own; i++) assert_ok(check_with(own[i], "logs"));
}

TEST(a_config_field_wins_over_the_environment) {
    int64_t value = 0;
    setenv("GRADSYNC_TIMEOUT_MS", "70", 1);
    assert_ok(setting_resolve(SETTING_TIMEOUT_MS, "timeout_ms", 0, &value));
    assert_int_equal(value, 70);
    assert_ok(setting_resolve(SETTING_TIMEOUT_MS, "timeout_ms", 5, &value));
    assert_int_equal(value, 5);
    assert_error(setting_resolve(SETTING_TIMEOUT_MS, "config.timeout_ms", -1, &value), GSYNC_ERR_ARGUMENT,
                 "config.timeout_ms");
    setenv("GRADSYNC_TIMEOUT_MS", " ", 1);
    assert_ok(setting_number(SETTING_TIMEOUT_MS, &value));
    assert_int_equal(value, 600000);
    unsetenv("GRADSYNC_TIMEOUT_MS");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_survive_spaces_quotes_carriage_returns_and_case),
        cmocka_unit_test(a_bad_value_says_what_is_expected),
        cmocka_unit_test(a_misspelt_name_is_reported_with_the_nearest),
        cmocka_unit_test(names_that_belong_to_others_are_left_alone),
        cmocka_unit_test(a_config_field_wins_over_the_environment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
