#include <signal.h>

#include "reducer/model.h"

static void refuse_config(struct rank *self, gsync_reducer_config config, const char *words) {
    gsync_reducer *reducer = NULL;
    config.size = sizeof config;
    CHECK_ERROR(gsync_reducer_create(self->group, &config, 10, &reducer), GSYNC_ERR_ARGUMENT, words);
    CHECK(!reducer);
}

static void refuse_configs(struct rank *self) {
    refuse_config(self, CONFIG(.strategy = (gsync_strategy)3), "strategy");
    refuse_config(self, CONFIG(.bucket_bytes = 1), "bucket_bytes");
    refuse_config(self, CONFIG(.algorithm = (gsync_algorithm)99), "algorithm");
    refuse_config(self, CONFIG(.pipeline_depth = 17), "pipeline_depth");
    refuse_config(self, CONFIG(.local_group_size = -1), "local_group_size");
    refuse_config(self, CONFIG(.timeout_ms = -1), "timeout_ms");
    refuse_config(self, CONFIG(.adapt_interval = -1), "adapt_interval");
    refuse_config(self, CONFIG(.warmup_steps = -1), "warmup_steps");
    refuse_config(self, CONFIG(.element_size = 1), "element_size");
    refuse_config(self, CONFIG(.max_tensors = SIZE_MAX), "max_tensors");
    refuse_config(self, CONFIG(.compression = "topk:1.5"), "topk:1.5");
    refuse_config(self, CONFIG(.shard_only = true), "reduce-scatter");
    refuse_config(
        self, CONFIG(.strategy = GSYNC_STRATEGY_REDUCE_SCATTER, .shard_only = true, .async_updates = true),
        "exclude");
    gsync_reducer *reducer;
    CHECK_ERROR(gsync_reducer_create(self->group, &CONFIG(0), 10, &reducer), GSYNC_ERR_ARGUMENT,
                "GSYNC_INIT");
    CHECK_ERROR(gsync_reducer_create(self->group, NULL, SIZE_MAX, &reducer), GSYNC_ERR_ARGUMENT, "max_count");
    CHECK_ERROR(gsync_reducer_create(NULL, NULL, 1, &reducer), GSYNC_ERR_ARGUMENT, "NULL");
    CHECK_OK(gsync_reducer_create(self->group, NULL, 0, &reducer));
    CHECK_OK(gsync_reducer_sync(reducer, NULL, 0, GSYNC_F32));
    CHECK_OK(gsync_reducer_sync_tensors(reducer, NULL, 0));
    CHECK_OK(gsync_reducer_synchronize_all(reducer));
    gsync_reducer_destroy(reducer);
    gsync_reducer_destroy(NULL);
}

TEST(a_bad_config_names_its_field) { run_ranks((struct ranks){.size = 2}, refuse_configs); }

static void refuse_tensors(gsync_reducer *reducer, const gsync_tensor *good) {
    gsync_tensor bad[2] = {good[0], good[1]};
#define REFUSED(field, value, words)                                                     \
    bad[1] = good[1], bad[1].field = value;                                              \
    CHECK_ERROR(gsync_reducer_sync_tensors(reducer, bad, 2), GSYNC_ERR_ARGUMENT, words); \
    CHECK(strstr(gsync_last_error(), "tensor 1"))
    REFUSED(dtype.code, kDLInt, "expected f16");
    REFUSED(dtype.lanes, 4, "4 lanes");
    REFUSED(ndim, 17, "17 dimensions");
    REFUSED(shape, NULL, "NULL");
    REFUSED(shape, ((int64_t[]){2, -3}), "extent -3");
    REFUSED(shape, ((int64_t[]){INT64_MAX, 3}), "2^48");
    REFUSED(strides, ((int64_t[]){0, 1}), "overlap");
    REFUSED(strides, ((int64_t[]){INT64_MAX, 1}), "past any memory");
    REFUSED(byte_offset, 2, "aligned");
    REFUSED(device.device_type, kDLCUDA, "config.exchange");
}

static void refuse_arguments(struct rank *self) {
    float values[12] = {0};
    gsync_tensor tensors[3], view;
    const int64_t shape[] = {2, 3}, other[] = {3, 2}, large[] = {3, 3};
    for (int i = 0; i < 3; i++)
        CHECK_OK(gsync_tensor_wrap(values + 6 * (i % 2), GSYNC_F32, 2, shape, &tensors[i]));
    gsync_reducer *reducer = reducer_for(self, CONFIG(.max_tensors = 2), 12);
    CHECK_ERROR(gsync_reducer_sync(reducer, values, 13, GSYNC_F32), GSYNC_ERR_ARGUMENT, "max_count of 12");
    CHECK_ERROR(gsync_reducer_sync_part(reducer, values, SIZE_MAX, 2, GSYNC_F32), GSYNC_ERR_ARGUMENT,
                "max_count");
    CHECK_ERROR(gsync_reducer_sync(reducer, NULL, 1, GSYNC_F32), GSYNC_ERR_ARGUMENT, "NULL");
    CHECK_ERROR(gsync_reducer_sync(reducer, values, 1, GSYNC_I32), GSYNC_ERR_ARGUMENT, "i32");
    CHECK_ERROR(gsync_reducer_sync(NULL, values, 1, GSYNC_F32), GSYNC_ERR_ARGUMENT, "NULL");
    CHECK_ERROR(gsync_reducer_mark_ready(reducer, 0, NULL), GSYNC_ERR_STATE, "gsync_reducer_register");
    CHECK_ERROR(gsync_reducer_drain(reducer), GSYNC_ERR_STATE, "async_updates");
    CHECK_ERROR(gsync_reducer_gather(reducer, values, 1, GSYNC_F32), GSYNC_ERR_STATE, "shard_only");
    CHECK_ERROR(gsync_reducer_sync_tensors(reducer, tensors, 3), GSYNC_ERR_ARGUMENT, "max_tensors of 2");
    CHECK_ERROR(gsync_reducer_sync_tensors(reducer, NULL, 2), GSYNC_ERR_ARGUMENT, "NULL");
    tensors[2].shape = (int64_t *)large;
    CHECK_ERROR(gsync_reducer_sync_tensors(reducer, tensors + 1, 2), GSYNC_ERR_ARGUMENT,
                "at tensor 1: 15 elements");
    refuse_tensors(reducer, tensors);

    CHECK_OK(gsync_reducer_sync_tensors(reducer, tensors, 2));
    refuse_tensors(reducer, tensors);
    tensors[2].shape = (int64_t *)other;
    CHECK_ERROR(gsync_reducer_sync_tensors(reducer, tensors + 1, 2), GSYNC_ERR_ARGUMENT,
                "tensor 1 is f32[3, 2], but was f32[2, 3] before");
    CHECK_ERROR(gsync_reducer_sync_tensors(reducer, tensors, 1), GSYNC_ERR_ARGUMENT, "had 2 before");
    CHECK_ERROR(gsync_reducer_mark_ready(reducer, 1, &tensors[2]), GSYNC_ERR_ARGUMENT,
                "tensor 1 is f32[3, 2]");
    CHECK_ERROR(gsync_reducer_get_bucket_view(reducer, 2, &view), GSYNC_ERR_ARGUMENT, "no tensor 2");

    values[0] = (float)self->rank;
    CHECK_OK(gsync_reducer_mark_ready(reducer, 0, NULL));
    CHECK_ERROR(gsync_reducer_mark_ready(reducer, 0, NULL), GSYNC_ERR_STATE, "already marked");
    CHECK_ERROR(gsync_reducer_sync(reducer, values, 1, GSYNC_F32), GSYNC_ERR_STATE, "synchronize_all");
    CHECK_OK(gsync_reducer_synchronize_all(reducer));
    CHECK(values[0] == 0.5f);
    gsync_reducer_destroy(reducer);

    reducer = reducer_for(self, CONFIG(.async_updates = true), 12);
    CHECK_OK(gsync_reducer_sync(reducer, values, 12, GSYNC_F32));
    CHECK_ERROR(gsync_reducer_sync(reducer, values, 11, GSYNC_F32), GSYNC_ERR_ARGUMENT, "12 x f32 before");
    CHECK_ERROR(gsync_reducer_sync_tensors(reducer, tensors, 2), GSYNC_ERR_STATE, "create another");
    gsync_reducer_destroy(reducer);
}

TEST(a_bad_argument_names_the_tensor_and_leaves_the_reducer_usable) {
    run_ranks((struct ranks){.size = 2}, refuse_arguments);
}

static void differ_in_config(struct rank *self) {
    const struct {
        gsync_reducer_config odd;
        const char *words;
    } cases[] = {
        {{.strategy = GSYNC_STRATEGY_ALLGATHER},
         "rank 2 has strategy allgather, but rank 0 has strategy allreduce"},
        {{.sum = true}, "sum on"},
        {{.bucket_bytes = 4096}, "bucket_bytes 4096"},
        {{.algorithm = GSYNC_ALGORITHM_RING}, "algorithm ring"},
        {{.compression = "topk:0.25"}, "compression topk:0.25"},
        {{.async_updates = true}, "async_updates on"},
    };
    for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
        gsync_reducer_config config = self->rank == 2 ? cases[c].odd : CONFIG(0);
        config.size = sizeof config;
        gsync_reducer *reducer;
        CHECK_ERROR(gsync_reducer_create(self->group, &config, 10, &reducer), GSYNC_ERR_MISMATCH,
                    cases[c].words);
        CHECK(gsync_last_error_rank() == 2);
    }
}

TEST(ranks_whose_configs_differ_all_learn_the_setting) {
    run_ranks((struct ranks){.size = 3}, differ_in_config);
}

enum difference { SHAPE, LENGTH, FLAT_BUCKETS, FLAT_ONE_BUCKET, DIFFERENCES };

static void differ_in_step(struct rank *self) {
    static const char *const WORDS[] = {
        "rank 1 has tensor 1 as f32[3, 2], but rank 0 has tensor 1 as f32[2, 3]", "rank 1 has only 1 tensors",
        "f32[12]", "x f32"};
    enum difference difference = *(enum difference *)self->context;
    bool odd = self->rank == 1;
    float values[18] = {0};
    const int64_t shape[] = {2, 3}, other[] = {3, 2};
    gsync_tensor tensors[2];
    CHECK_OK(gsync_tensor_wrap(values, GSYNC_F32, 2, shape, &tensors[0]));
    CHECK_OK(gsync_tensor_wrap(values + 6, GSYNC_F32, 2, odd ? other : shape, &tensors[1]));
    gsync_reducer *reducer = reducer_for(self, CONFIG(.bucket_bytes = 6 * sizeof(float)), 18);
    meet_outside(self);
    gsync_status status =
        difference <= LENGTH
            ? gsync_reducer_sync_tensors(reducer, tensors, odd && difference == LENGTH ? 1 : 2)
            : gsync_reducer_sync(reducer, values,
                                 !odd                         ? 18
                                 : difference == FLAT_BUCKETS ? 12
                                                              : 6,
                                 GSYNC_F32);
    CHECK_ERROR(status, GSYNC_ERR_MISMATCH, WORDS[difference]);
    CHECK(gsync_barrier(self->group) == GSYNC_ERR_MISMATCH);
    gsync_reducer_destroy(reducer);
}

TEST(ranks_whose_tensors_or_counts_differ_all_fail_even_with_equal_buckets) {
    for (enum difference difference = SHAPE; difference < DIFFERENCES; difference++)
        run_ranks((struct ranks){.size = 3, .context = &difference}, differ_in_step);
}

static void time_out(struct rank *self) {
    gsync_reducer *reducer = reducer_for(self, CONFIG(.timeout_ms = self->rank == 0 ? 300 : 0), 1);
    meet_outside(self);
    if (self->rank == 0)
        CHECK_ERROR(gsync_reducer_sync(reducer, &(float){0}, 1, GSYNC_F32), GSYNC_ERR_TIMEOUT, "rank 1");
    meet_outside(self);
    CHECK(gsync_barrier(self->group) == GSYNC_ERR_TIMEOUT);
    gsync_reducer_destroy(reducer);
}

TEST(the_reducers_own_timeout_fails_the_trainers_group_too) {
    run_ranks((struct ranks){.size = 2}, time_out);
}

static void lose_a_rank(struct rank *self) {
    struct model *model = model_create(6, GSYNC_F32, 1, 0);
    gsync_reducer *reducer = reducer_for(self, CONFIG(.bucket_bytes = 512), model->elements);
    CHECK_OK(gsync_reducer_register(reducer, model->tensors, model->count));
    meet_outside(self);
    if (self->rank == 1) raise(SIGKILL);
    for (int step = 0; step < 2; step++) {
        for (size_t t = 0; t < model->count; t++) CHECK_OK(gsync_reducer_mark_ready(reducer, t, NULL));
        CHECK_ERROR(gsync_reducer_synchronize_all(reducer), GSYNC_ERR_PEER, "rank 1");
        CHECK(gsync_last_error_rank() == 1 && stats_of(reducer).pending_operations == 0);
    }
    gsync_reducer_destroy(reducer);
    model_destroy(model);
}

TEST(a_failure_in_the_background_reaches_the_caller_with_its_rank) {
    run_ranks((struct ranks){.size = 3, .killed = 2}, lose_a_rank);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_config_names_its_field),
        cmocka_unit_test(a_bad_argument_names_the_tensor_and_leaves_the_reducer_usable),
        cmocka_unit_test(ranks_whose_configs_differ_all_learn_the_setting),
        cmocka_unit_test(ranks_whose_tensors_or_counts_differ_all_fail_even_with_equal_buckets),
        cmocka_unit_test(the_reducers_own_timeout_fails_the_trainers_group_too),
        cmocka_unit_test(a_failure_in_the_background_reaches_the_caller_with_its_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
