#include "support/ranks.h"

#define REFUSED(call, words) CHECK_ERROR(call, GSYNC_ERR_ARGUMENT, words)

/* Only rank 0 errs, so a refusal that had to wait for rank 1 would never come. */
static void pass_bad_arguments(struct rank *self) {
    gsync_group *group = self->group;
    float buffer[8] = {1};
    size_t counts[] = {2, 1}, other[] = {1, 2}, huge[] = {SIZE_MAX, 1};
    if (self->rank == 0) {
        REFUSED(gsync_allreduce(group, buffer, buffer, SIZE_MAX / 2, GSYNC_F32, GSYNC_SUM),
                "allreduce: count overflows");
        REFUSED(gsync_allgather(group, buffer, buffer, SIZE_MAX / 2 + 1, GSYNC_U8),
                "count_per_rank overflows");
        REFUSED(gsync_gather(group, buffer, NULL, SIZE_MAX / 6, GSYNC_U8, 1), "overflows");
        REFUSED(gsync_allgatherv(group, buffer, buffer, huge, GSYNC_U8), "the sum of counts overflows");
        REFUSED(gsync_allreduce(group, NULL, buffer, 1, GSYNC_F32, GSYNC_SUM), "send is NULL");
        REFUSED(gsync_reduce(group, buffer, NULL, 1, GSYNC_F32, GSYNC_SUM, 0), "recv is NULL");
        REFUSED(gsync_broadcast(group, NULL, 1, GSYNC_F32, 0), "buffer is NULL");
        REFUSED(gsync_scatterv(group, buffer, buffer, NULL, GSYNC_F32, 0), "counts is NULL");
        REFUSED(gsync_allreduce(group, buffer, buffer + 1, 2, GSYNC_F32, GSYNC_SUM), "send and recv overlap");
        REFUSED(gsync_allgather(group, buffer + 2, buffer, 2, GSYNC_F32), "send and recv overlap");
        REFUSED(gsync_reduce_scatter(group, buffer, buffer + 3, 2, GSYNC_F32, GSYNC_SUM),
                "send and recv overlap");
        REFUSED(gsync_alltoall(group, buffer, buffer + 3, 2, GSYNC_F32), "send and recv overlap");
        REFUSED(gsync_alltoallv(group, buffer, counts, buffer, other, GSYNC_F32), "must be equal");
        REFUSED(gsync_broadcast(group, buffer, 1, GSYNC_F32, 2), "root is 2, but the ranks are 0 to 1");
        REFUSED(gsync_reduce(group, buffer, buffer, 1, GSYNC_F32, GSYNC_SUM, -1), "root is -1");
        REFUSED(gsync_allreduce(group, buffer, buffer, 1, (gsync_dtype)99, GSYNC_SUM), "dtype is 99");
        REFUSED(gsync_allreduce(group, buffer, buffer, 1, GSYNC_F32, (gsync_op)99), "op is 99");
        REFUSED(gsync_allreduce(group, buffer, buffer, 1, GSYNC_F32, GSYNC_BXOR), "needs an integer dtype");
        REFUSED(gsync_ibarrier(group, NULL), "request is NULL");
        REFUSED(gsync_send(group, buffer, 1, GSYNC_F32, GSYNC_ANY_SOURCE, 0), "destination is -1");
        REFUSED(gsync_recv(group, buffer, 1, GSYNC_F32, 2, 0, NULL), "source is 2");
        REFUSED(gsync_group_set_timeout(group, -1), "timeout_ms");
        REFUSED(gsync_barrier(NULL), "group is NULL");
        REFUSED(gsync_request_wait(NULL), "request is NULL");
        void *memory;
        CHECK_ERROR(gsync_alloc(group, SIZE_MAX, &memory), GSYNC_ERR_MEMORY, "cannot allocate");
        gsync_free(group, buffer);
    }
    CHECK_OK(gsync_allreduce(group, buffer, buffer, 1, GSYNC_F32, GSYNC_SUM));
    CHECK(buffer[0] == 2);
}

TEST(bad_arguments_are_refused_at_once_and_leave_the_group_usable) {
    run_ranks((struct ranks){.size = 2}, pass_bad_arguments);
}

TEST(a_config_must_carry_its_size) {
    gsync_group *group;
    gsync_group_config config = {0};
    assert_error(gsync_group_create(&config, &group), GSYNC_ERR_ARGUMENT, "GSYNC_INIT(gsync_group_config)");
}

TEST(an_older_and_shorter_config_works) {
    gsync_group *group;
    gsync_group_config config = {
        .size = offsetof(gsync_group_config, master_addr), .world_size = 1, .timeout_ms = -1};
    assert_ok(gsync_group_create(&config, &group));
    assert_int_equal(gsync_world_size(group), 1);
    gsync_group_destroy(group);
}

static void ask_for_direct_over_tcp(struct rank *self) {
    CHECK_ERROR(gsync_group_create(&self->config, &self->group), GSYNC_ERR_UNSUPPORTED,
                "needs all ranks in shared memory");
}

TEST(the_direct_algorithm_needs_shared_memory) {
    run_ranks(
        (struct ranks){.size = 2,
                       .no_group = true,
                       .config = {.transport = GSYNC_TRANSPORT_TCP, .algorithm = GSYNC_ALGORITHM_DIRECT}},
        ask_for_direct_over_tcp);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_arguments_are_refused_at_once_and_leave_the_group_usable),
        cmocka_unit_test(a_config_must_carry_its_size),
        cmocka_unit_test(an_older_and_shorter_config_works),
        cmocka_unit_test(the_direct_algorithm_needs_shared_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
