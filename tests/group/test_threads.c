/* Ranks that are threads of one process. */
#include "support/calls.h"
#include "support/ways.h"

static void make_random_calls(struct rank *self) {
    struct calls calls = {.seed = 7, .largest_count = 1500};
    for (int i = 0; i < 150; i++) CHECK_OK(random_call(self->group, &calls));
}

TEST(thread_ranks_match_the_reference) {
    run_each_way((struct ranks){.size = 3, .threads = true, .config.chunk_bytes = 256}, make_random_calls);
}

static void split_and_reduce(struct rank *self) {
    gsync_group *part = self->group, *again;
    CHECK_OK(gsync_group_split(self->group, self->rank == 4 ? -1 : self->rank % 2, -self->rank, &part));
    CHECK((part == NULL) == (self->rank == 4));
    CHECK(gsync_local_rank(self->group) == self->rank && gsync_local_size(self->group) == 5);
    gsync_group_destroy(self->group);
    self->group = part;
    if (!part) return;
    CHECK(gsync_world_size(part) == 2 && gsync_rank(part) == (self->rank < 2));
    int32_t ranks[2];
    CHECK_OK(gsync_allgather(part, &self->rank, ranks, 1, GSYNC_I32));
    CHECK(ranks[0] == self->rank % 2 + 2 && ranks[1] == self->rank % 2);
    CHECK_OK(gsync_group_split(part, 0, 0, &again));
    struct calls calls = {.seed = self->rank % 2, .largest_count = 3000};
    for (int i = 0; i < 20; i++) CHECK_OK(random_call(i % 2 ? part : again, &calls));
    gsync_group_destroy(again);
}

TEST(split_orders_by_key_and_its_parts_outlive_the_parent) {
    run_each_way((struct ranks){.size = 5, .threads = true}, split_and_reduce);
    run_each_way((struct ranks){.size = 5}, split_and_reduce);
}

static void fail_a_duplicate(struct rank *self) {
    gsync_group *duplicate, *part;
    gsync_group_config config = GSYNC_INIT(gsync_group_config);
    config.algorithm = GSYNC_ALGORITHM_TREE;
    CHECK_OK(gsync_group_duplicate(self->group, &config, &duplicate));
    CHECK_OK(gsync_group_split(self->group, 0, 0, &part));
    float value = 1;
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    CHECK_OK(gsync_allreduce(duplicate, &value, &value, 1, GSYNC_F32, GSYNC_SUM));
    CHECK_OK(gsync_group_get_stats(duplicate, &stats));
    CHECK(value == 2 && stats.algorithm == GSYNC_ALGORITHM_TREE && stats.calls == 1 && stats.sent_bytes == 4);
    meet_outside(self);
    if (self->rank == 1) gsync_group_abort(duplicate, "for the test");
    CHECK_ERROR(gsync_barrier(self->group), GSYNC_ERR_ABORTED, "for the test");
    CHECK_OK(gsync_barrier(part));
    gsync_group_destroy(duplicate);
    gsync_group_destroy(part);
}

TEST(a_duplicate_fails_with_its_original_and_a_split_does_not) {
    run_each_way((struct ranks){.size = 2, .threads = true}, fail_a_duplicate);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(thread_ranks_match_the_reference),
        cmocka_unit_test(split_orders_by_key_and_its_parts_outlive_the_parent),
        cmocka_unit_test(a_duplicate_fails_with_its_original_and_a_split_does_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
