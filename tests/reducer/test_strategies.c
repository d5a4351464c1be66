#include <stdlib.h>

#include "reducer/model.h"
#include "support/ways.h"

enum { STRATEGIES = 3 };

static void sync_every_way(struct rank *self) {
    static const size_t BUCKETS[] = {0, 1000, 6000};
    for (int way = 0; way < 2 * STRATEGIES; way++) {
        uint64_t seed = 100 * (uint64_t)self->size + (uint64_t)way;
        struct model *model = model_create(12, MIXED_TYPES, seed, seed * 64 + (uint64_t)self->rank);
        gsync_reducer_config config = {.strategy = (gsync_strategy)(way / 2),
                                       .sum = way % 2,
                                       .bucket_bytes = BUCKETS[(way + self->size) % 3]};
        gsync_reducer *reducer = reducer_for(self, config, model->elements);
        for (int step = 0; step < 2; step++) {
            model_fill(model, self->rank, step);
            CHECK_OK(gsync_reducer_sync_tensors(reducer, model->tensors, model->count));
            model_check_reduced(model, self->size, step, config.sum);
        }
        model_check_gaps(model);
        gsync_reducer_destroy(reducer);
        model_destroy(model);
    }
}

TEST(every_strategy_gives_the_sum_trees_mean_and_sum_for_any_type_strides_and_bucket) {
    for (int size = 1; size <= 5; size++) run_ranks((struct ranks){.size = size}, sync_every_way);
    run_ranks((struct ranks){.size = 3, .config.transport = GSYNC_TRANSPORT_TCP}, sync_every_way);
}

static void sync_flat_buffers(struct rank *self) {
    for (int strategy = 0; strategy < STRATEGIES; strategy++) {
        gsync_reducer *reducer =
            reducer_for(self, CONFIG(.strategy = (gsync_strategy)strategy, .bucket_bytes = 2048), 2999);
        for (int dtype = GSYNC_F32; dtype <= GSYNC_BF16; dtype++) {
            static const size_t COUNTS[] = {0, 1, 2, 512, 1025, 2999};
            struct model *model = model_create(1, dtype, 1, 0);
            for (size_t c = 0; c < sizeof COUNTS / sizeof *COUNTS; c++) {
                model_fill(model, self->rank, 0);
                CHECK_OK(gsync_reducer_sync(reducer, COUNTS[c] ? model->tensors[0].data : NULL, COUNTS[c],
                                            (gsync_dtype)dtype));
                for (size_t i = 0; i < model->elements; i++)
                    CHECK(model_get(model, 0, i) == (i < COUNTS[c]
                                                         ? model_reduced(model, self->size, 0, false, 0, 0, i)
                                                         : model_value(model, self->rank, 0, 0, i)));
            }
            model_destroy(model);
        }
        gsync_reducer_destroy(reducer);
    }
}

TEST(a_flat_buffer_may_change_its_count_and_type) {
    run_each_way((struct ranks){.size = 3}, sync_flat_buffers);
}

static void sync_with_each_algorithm(struct rank *self) {
    const gsync_reducer_config configs[] = {
        {.algorithm = GSYNC_ALGORITHM_TREE},
        {.algorithm = GSYNC_ALGORITHM_HIERARCHICAL, .local_group_size = 2},
        {.algorithm = GSYNC_ALGORITHM_HALVING, .pipeline_depth = 4, .checksum = true},
        {.algorithm = GSYNC_ALGORITHM_RING},
    };
    for (size_t c = 0; c < sizeof configs / sizeof *configs; c++) {
        gsync_reducer *reducer = reducer_for(self, configs[c], 1000);
        float values[1000];
        for (int i = 0; i < 1000; i++) values[i] = (float)(i + 2 * self->rank);
        CHECK_OK(gsync_reducer_sync(reducer, values, 1000, GSYNC_F32));
        for (int i = 0; i < 1000; i++) CHECK(values[i] == (float)(i + 3));
        CHECK(stats_of(reducer).algorithm == configs[c].algorithm);
        gsync_reducer_config back = GSYNC_INIT(gsync_reducer_config);
        CHECK_OK(gsync_reducer_get_config(reducer, &back));
        CHECK(back.algorithm == configs[c].algorithm && back.pipeline_depth == configs[c].pipeline_depth);
        CHECK(back.bucket_bytes == 25 << 20 && back.timeout_ms == 60000 &&
              strcmp(back.compression, "none") == 0);
        gsync_reducer_destroy(reducer);
    }
}

TEST(the_configured_algorithm_carries_the_buckets) {
    run_ranks((struct ranks){.size = 4, .config.transport = GSYNC_TRANSPORT_TCP}, sync_with_each_algorithm);
}

static void measure_traffic(struct rank *self) {
    enum { COUNT = 1 << 16 };
    static float values[COUNT];
    const struct {
        gsync_reducer_config config;
        double buffers_sent;
    } cases[] = {
        {{.strategy = GSYNC_STRATEGY_ALLREDUCE, .algorithm = GSYNC_ALGORITHM_HALVING}, 1.5},
        {{.strategy = GSYNC_STRATEGY_ALLGATHER, .algorithm = GSYNC_ALGORITHM_HALVING}, 3},
        {{.strategy = GSYNC_STRATEGY_REDUCE_SCATTER, .algorithm = GSYNC_ALGORITHM_HALVING}, 1.5},
        {{.strategy = GSYNC_STRATEGY_REDUCE_SCATTER,
          .algorithm = GSYNC_ALGORITHM_HALVING,
          .shard_only = true},
         0.75},
    };
    for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
        gsync_reducer *reducer = reducer_for(self, cases[c].config, COUNT);
        CHECK_OK(gsync_reducer_sync(reducer, values, COUNT, GSYNC_F32));
        CHECK((double)stats_of(reducer).sent_bytes == cases[c].buffers_sent * sizeof values);
        gsync_reducer_destroy(reducer);
    }
}

TEST(each_strategy_sends_the_bytes_of_its_algorithm) {
    run_ranks((struct ranks){.size = 4, .config.transport = GSYNC_TRANSPORT_TCP}, measure_traffic);
}

struct onlooker {
    struct model *model;
    size_t seen;
};

static void check_copies(void *context, const gsync_gathered *gathered) {
    struct onlooker *onlooker = context;
    CHECK(gathered->ranks == 3 && gathered->dtype == GSYNC_F32 && gathered->rank_stride <= 4096);
    for (int rank = 0; rank < gathered->ranks; rank++) {
        const float *copy =
            (const void *)((const char *)gathered->copies + (size_t)rank * gathered->rank_stride);
        for (size_t i = 0; i < gathered->count; i++)
            CHECK(copy[i] == model_value(onlooker->model, rank, 0, gathered->tensor, gathered->first + i));
    }
    onlooker->seen += gathered->count;
}

static void read_gathered_copies(struct rank *self) {
    struct onlooker onlooker = {model_create(12, GSYNC_F32, 3, 7), 0};
    struct model *model = onlooker.model;
    /* A model of 2^36 elements would not fit if the copies grew with it. */
    gsync_reducer *reducer = reducer_for(self,
                                         CONFIG(.strategy = GSYNC_STRATEGY_ALLGATHER, .bucket_bytes = 4096,
                                                .on_gathered = check_copies, .gathered_context = &onlooker),
                                         (size_t)1 << 36);
    model_fill(model, self->rank, 0);
    CHECK_OK(gsync_reducer_sync_tensors(reducer, model->tensors, model->count));
    CHECK(onlooker.seen == model->elements);
    gsync_reducer_destroy(reducer);
    model_destroy(model);
}

TEST(the_gathered_copies_can_be_read_a_bucket_at_a_time) {
    run_ranks((struct ranks){.size = 3}, read_gathered_copies);
}

static void update_shards_of_tensors(struct rank *self) {
    struct model *gradients = model_create(12, GSYNC_BF16, 4, 9 + (uint64_t)self->rank);
    struct model *parameters = model_create(12, GSYNC_F32, 4, 5 * (uint64_t)self->rank);
    gsync_reducer *reducer = reducer_for(
        self, CONFIG(.strategy = GSYNC_STRATEGY_REDUCE_SCATTER, .shard_only = true, .bucket_bytes = 1500),
        gradients->elements);
    model_fill(gradients, self->rank, 0);
    CHECK_OK(gsync_reducer_sync_tensors(reducer, gradients->tensors, gradients->count));
    uint64_t owned = 0;
    for (size_t t = 0; t < gradients->count; t++) {
        size_t first, count;
        CHECK_OK(gsync_reducer_get_shard(reducer, t, &first, &count));
        for (size_t i = first; i < first + count; i++)
            model_set(parameters, t, i, -2 * model_get(gradients, t, i));
        owned += count;
    }
    CHECK(owned + 50 > gradients->elements / 3 && owned < gradients->elements / 3 + 50);
    CHECK_OK(gsync_reducer_gather_tensors(reducer, parameters->tensors, parameters->count));
    for (size_t t = 0; t < gradients->count; t++)
        for (size_t i = 0; i < gradients->items[t].count; i++)
            CHECK(model_get(parameters, t, i) ==
                  -2 * model_reduced(gradients, self->size, 0, false, 0, t, i));
    model_check_gaps(parameters);
    gsync_reducer_destroy(reducer);
    model_destroy(gradients);
    model_destroy(parameters);
}

TEST(each_rank_updates_its_shard_of_the_tensors_and_gathers_the_rest) {
    run_each_way((struct ranks){.size = 3}, update_shards_of_tensors);
}

static void update_flat_shards(struct rank *self) {
    gsync_reducer *reducer = reducer_for(
        self, CONFIG(.strategy = GSYNC_STRATEGY_REDUCE_SCATTER, .shard_only = true, .bucket_bytes = 64),
        1000);
    for (size_t total = 0; total <= 1000; total = 3 * total + 2) {
        double gradients[1000], parameters[1000] = {0};
        for (size_t i = 0; i < total; i++) gradients[i] = (double)i + self->rank;
        size_t first, count;
        CHECK_OK(gsync_reducer_sync(reducer, gradients, total, GSYNC_F64));
        CHECK_OK(gsync_reducer_get_flat_shard(reducer, total, &first, &count));
        for (size_t i = first; i < first + count; i++) parameters[i] = -gradients[i];
        CHECK_OK(gsync_reducer_gather(reducer, parameters, total, GSYNC_F64));
        for (size_t i = 0; i < total; i++) CHECK(parameters[i] == -((double)i + 1));
    }
    gsync_reducer_destroy(reducer);
}

TEST(each_rank_updates_its_shard_of_a_flat_buffer) {
    run_each_way((struct ranks){.size = 3}, update_flat_shards);
}

static void adapt(struct rank *self) {
    struct model *model = model_create(3, GSYNC_F32, 6, 0);
    gsync_reducer *reducer =
        reducer_for(self, CONFIG(.adaptive = true, .adapt_interval = 4), model->elements);
    uint32_t seen[2] = {0, 0};
    for (int step = 0; step < 32; step++) {
        model_fill(model, self->rank, step);
        CHECK_OK(gsync_reducer_sync_tensors(reducer, model->tensors, model->count));
        model_check_reduced(model, self->size, step, false);
        int32_t algorithm = (int32_t)stats_of(reducer).algorithm, highest;
        CHECK_OK(gsync_allreduce(self->group, &algorithm, &highest, 1, GSYNC_I32, GSYNC_MAX));
        CHECK(algorithm == highest && algorithm != GSYNC_ALGORITHM_RING);
        seen[step / 16] |= 1u << algorithm;
    }
    CHECK(__builtin_popcount(seen[0]) >= 3 && seen[1] == seen[0]);
    gsync_reducer_destroy(reducer);
    model_destroy(model);
}

TEST(adaptive_ranks_switch_together_at_each_interval_and_keep_the_bits) {
    run_ranks((struct ranks){.size = 3, .config.transport = GSYNC_TRANSPORT_TCP}, adapt);
}

TEST(strategies_convert_to_and_from_their_names) {
    gsync_strategy strategy;
    for (int i = 0; i < STRATEGIES; i++) {
        assert_ok(gsync_strategy_from_name(gsync_strategy_name((gsync_strategy)i), &strategy));
        assert_int_equal(strategy, i);
    }
    assert_ok(gsync_strategy_from_name("All_Gather", &strategy));
    assert_int_equal(strategy, GSYNC_STRATEGY_ALLGATHER);
    assert_string_equal(gsync_strategy_name(GSYNC_STRATEGY_REDUCE_SCATTER), "reduce-scatter");
    assert_string_equal(gsync_strategy_name((gsync_strategy)7), "unknown");
    assert_error(gsync_strategy_from_name("reduce", &strategy), GSYNC_ERR_ARGUMENT, "expected allreduce");
    assert_error(gsync_strategy_from_name(NULL, &strategy), GSYNC_ERR_ARGUMENT, "NULL");
}

static void keep_nan_payloads(struct rank *self) {
    for (int strategy = 0; strategy < 3; strategy++) {
        gsync_reducer *reducer = reducer_for(self, CONFIG(.strategy = (gsync_strategy)strategy), 1);
        for (gsync_dtype dtype = GSYNC_F32; dtype <= GSYNC_BF16; dtype++) {
            uint64_t bits = ~UINT64_C(2); /* a negative NaN in every type */
            CHECK_OK(gsync_reducer_sync(reducer, &bits, 1, dtype));
            CHECK(bits == ~UINT64_C(2));
        }
        gsync_reducer_destroy(reducer);
    }
}

TEST(on_one_rank_no_strategy_rewrites_a_nan) { run_ranks((struct ranks){.size = 1}, keep_nan_payloads); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_strategy_gives_the_sum_trees_mean_and_sum_for_any_type_strides_and_bucket),
        cmocka_unit_test(a_flat_buffer_may_change_its_count_and_type),
        cmocka_unit_test(the_configured_algorithm_carries_the_buckets),
        cmocka_unit_test(each_strategy_sends_the_bytes_of_its_algorithm),
        cmocka_unit_test(the_gathered_copies_can_be_read_a_bucket_at_a_time),
        cmocka_unit_test(each_rank_updates_its_shard_of_the_tensors_and_gathers_the_rest),
        cmocka_unit_test(each_rank_updates_its_shard_of_a_flat_buffer),
        cmocka_unit_test(adaptive_ranks_switch_together_at_each_interval_and_keep_the_bits),
        cmocka_unit_test(strategies_convert_to_and_from_their_names),
        cmocka_unit_test(on_one_rank_no_strategy_rewrites_a_nan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
