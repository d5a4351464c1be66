/* The automatic mode on a real slow link. The program starts itself as the ranks. */
#include "compress/syncing.h"

static int run_as_rank_on_a_slow_link(void) {
    gsync_group *group;
    CHECK_OK(gsync_group_create(NULL, &group));
    struct syncer syncer = syncer_open(group, "auto", 400000, GSYNC_F32, 0);
    for (int step = 0; step <= auto_trials(); step++) CHECK_OK(syncer_step(&syncer, GSYNC_AVG));
    CHECK(syncer.compressor != NULL);
    syncer_close(&syncer);
    gsync_group_destroy(group);
    return 0;
}

#define SLOW_LINK "bash '" SOURCE_DIR "/bench/reducer/slow-link' --rate 50mbit "

TEST(a_slow_link_is_compressed) { assert_int_equal(system(SLOW_LINK "\"$TEST_PROGRAM\" --rank"), 0); }

int main(int argc, char **argv) {
    if (argc > 1) return run_as_rank_on_a_slow_link();
    if (system(SLOW_LINK "true") != 0) {
        print_message("skipped: network namespaces or tc are not available\n");
        return EXIT_SKIPPED;
    }
    setenv("TEST_PROGRAM", argv[0], 1);
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_slow_link_is_compressed)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
