/* Random sequences of collectives between processes, bit for bit against the reference. */
#include "support/cache.h"
#include "support/calls.h"

struct workload {
    int calls;
    size_t largest_count;
};

static void make_random_calls(struct rank *self) {
    const struct workload *workload = self->context;
    const gsync_group_config *config = &self->config;
    struct calls calls = {
        .seed = 1000 * self->size + 10 * config->algorithm + config->transport + config->chunk_bytes,
        .largest_count = workload->largest_count,
        .any_order = config->algorithm == GSYNC_ALGORITHM_RING || config->local_group_size == 3};
    for (int i = 0; i < workload->calls; i++) CHECK_OK(random_call(self->group, &calls));
}

/* Rank 0 and the others each take the paths of every kind of cache, in all combinations. */
static void call_with_every_cache(struct rank *self) {
    struct calls calls = {.seed = self->size, .largest_count = 6000};
    for (int i = 0; i < 900; i++) {
        pretend_cache_kind(self->rank == 0 ? i : i / CACHE_KINDS);
        CHECK_OK(random_call(self->group, &calls));
    }
}

static void run(int size, gsync_group_config config, struct workload workload) {
    run_ranks((struct ranks){.size = size, .config = config, .context = &workload}, make_random_calls);
}

/* With chunks this small, short buffers cross every boundary. */
static const struct workload SHORT = {100, 2000};
enum { TINY_CHUNK = 128 };

TEST(shm_collectives_match_the_reference) {
    for (int size = 1; size <= 11; size++) run(size, (gsync_group_config){.chunk_bytes = TINY_CHUNK}, SHORT);
}

/* Two ranks swap blocks, try the eager protocol and fuse rounds, each according to its own buffers. */
TEST(two_ranks_match_the_reference_whatever_each_passes) {
    run(2, (gsync_group_config){.chunk_bytes = 2 * TINY_CHUNK}, (struct workload){1500, 3000});
    run(2, (gsync_group_config){0}, (struct workload){1500, 12000});
}

TEST(the_paths_for_other_processors_match_the_reference) {
    for (int size = 2; size <= 3; size++)
        run_ranks((struct ranks){.size = size, .config.chunk_bytes = 2048}, call_with_every_cache);
}

TEST(automatic_schedules_match_the_reference) {
    for (int size = 2; size <= 9; size++)
        run(size, (gsync_group_config){.transport = GSYNC_TRANSPORT_TCP, .chunk_bytes = TINY_CHUNK}, SHORT);
}

TEST(each_named_algorithm_matches_the_reference_on_each_transport) {
    for (int algorithm = GSYNC_ALGORITHM_DOUBLING; algorithm <= GSYNC_ALGORITHM_HIERARCHICAL; algorithm++) {
        gsync_group_config config = {.algorithm = algorithm, .chunk_bytes = TINY_CHUNK};
        run(3, config, SHORT);
        config.transport = GSYNC_TRANSPORT_TCP;
        config.pipeline_depth = 16;
        run(4, config, SHORT);
        config.pipeline_depth = 1;
        run(7, config, SHORT);
    }
}

TEST(local_groups_that_follow_the_tree_keep_the_bits_and_others_the_sum) {
    for (int local = 2; local <= 4; local++)
        run(7,
            (gsync_group_config){.algorithm = GSYNC_ALGORITHM_HIERARCHICAL,
                                 .local_group_size = local,
                                 .chunk_bytes = TINY_CHUNK},
            SHORT);
}

TEST(long_buffers_match_the_reference_with_the_usual_chunks) {
    const struct workload workload = {30, 200000};
    for (int size = 2; size <= 3; size++) {
        run(size, (gsync_group_config){0}, workload);
        run(size, (gsync_group_config){.transport = GSYNC_TRANSPORT_TCP}, workload);
    }
    run(2, (gsync_group_config){.algorithm = GSYNC_ALGORITHM_HALVING}, workload);
}

TEST(checksums_and_several_connections_change_nothing) {
    run(3, (gsync_group_config){.transport = GSYNC_TRANSPORT_TCP, .checksum = true, .connections = 3},
        (struct workload){40, 100000});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shm_collectives_match_the_reference),
        cmocka_unit_test(two_ranks_match_the_reference_whatever_each_passes),
        cmocka_unit_test(the_paths_for_other_processors_match_the_reference),
        cmocka_unit_test(automatic_schedules_match_the_reference),
        cmocka_unit_test(each_named_algorithm_matches_the_reference_on_each_transport),
        cmocka_unit_test(local_groups_that_follow_the_tree_keep_the_bits_and_others_the_sum),
        cmocka_unit_test(long_buffers_match_the_reference_with_the_usual_chunks),
        cmocka_unit_test(checksums_and_several_connections_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
