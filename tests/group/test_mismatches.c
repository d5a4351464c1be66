/* Ranks that disagree on a call: none succeeds, and the error shows both sides. */
#include "base/types.h"
#include "support/ways.h"

enum { LONG = 200000 };
static float buffer[5 * LONG];

static gsync_status sum(gsync_group *group, size_t count, gsync_dtype dtype, gsync_op op) {
    return gsync_allreduce(group, buffer, buffer, count, dtype, op);
}

static gsync_status by_count(gsync_group *group, bool odd) {
    return sum(group, odd ? 1000 : 1024, GSYNC_F32, GSYNC_SUM);
}
static gsync_status by_far(gsync_group *group, bool odd) {
    return sum(group, odd ? 0 : LONG, GSYNC_F32, GSYNC_SUM);
}
static gsync_status by_type(gsync_group *group, bool odd) {
    return sum(group, 4, odd ? GSYNC_I32 : GSYNC_F32, GSYNC_SUM);
}
static gsync_status by_op(gsync_group *group, bool odd) {
    return sum(group, 0, GSYNC_F32, odd ? GSYNC_MAX : GSYNC_SUM);
}
static gsync_status by_root(gsync_group *group, bool odd) {
    return gsync_broadcast(group, buffer, 4, GSYNC_F32, odd ? 2 : 0);
}
static gsync_status by_kind(gsync_group *group, bool odd) {
    return odd ? gsync_barrier(group) : gsync_scatter(group, buffer, buffer, 0, GSYNC_F32, 0);
}

static gsync_status by_counts(gsync_group *group, bool odd) {
    size_t counts[] = {1 + odd, 2 - odd, 3, 4, 5};
    return gsync_gatherv(group, buffer, buffer, counts, GSYNC_F32, 0);
}

static gsync_status by_pair(gsync_group *group, bool odd) {
    size_t sent[] = {2, 2 + odd, 2, 2, 2}, expected[] = {2, 2, 2, 2, 2};
    return gsync_alltoallv(group, buffer, sent, buffer + 100, expected, GSYNC_F32);
}

static gsync_status by_setting(gsync_group *group, bool odd) {
    gsync_group *duplicate;
    return gsync_group_duplicate(
        group, &(gsync_group_config){.size = sizeof(gsync_group_config), .pipeline_depth = 2 + odd},
        &duplicate);
}

static const struct disagreement {
    gsync_status (*call)(gsync_group *group, bool odd);
    const char *one_side, *other_side;
} DISAGREEMENTS[] = {
    {by_count, "1000 x f32", "1024 x f32"},
    {by_far, "(0 x f32", "200000 x f32"},
    {by_type, "i32", "f32"},
    {by_op, "max", "sum"},
    {by_root, "root 2", "root 0"},
    {by_kind, "barrier", "scatter"},
    {by_counts, "gather", "counts hashing to"},
    {by_pair, "sends 3 x f32", "expects 2"},
    {by_setting, "pipeline_depth to 3", "set it to 2"},
};

static void disagree(struct rank *self) {
    const struct disagreement *disagreement = self->context;
    meet_outside(self);
    gsync_status status = disagreement->call(self->group, self->rank == self->size - 1);
    CHECK_ERROR(status, GSYNC_ERR_MISMATCH, disagreement->one_side);
    CHECK_ERROR(gsync_barrier(self->group), GSYNC_ERR_MISMATCH, disagreement->other_side);
}

TEST(no_rank_succeeds_when_one_differs) {
    for (size_t i = 0; i < COUNT_OF(DISAGREEMENTS); i++)
        for (int size = 3; size <= 5; size += 2)
            run_each_way((struct ranks){.size = size, .context = (void *)&DISAGREEMENTS[i]}, disagree);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_rank_succeeds_when_one_differs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
