/* The reducer and the optimizer on device memory, beside the same on the host: the bits must be equal. */
#include <signal.h>

#include "device/backend.h"
#include "exchange/fixture.h"

enum { COUNT = 9001, BUCKET_BYTES = 10000, STEPS = 5 };

struct pair {
    gsync_reducer *host, *device;
};

static struct pair open_pair(gsync_group *group, const struct node *node, gsync_reducer_config config) {
    struct pair pair;
    config.size = sizeof config;
    config.bucket_bytes = BUCKET_BYTES;
    CHECK_OK(gsync_reducer_create(group, &config, COUNT, &pair.host));
    config.exchange = node->exchange;
    CHECK_OK(gsync_reducer_create(group, &config, COUNT, &pair.device));
    CHECK_OK(gsync_reducer_set_queues(pair.device, node->queues));
    return pair;
}

static void close_pair(struct pair pair) {
    gsync_reducer_destroy(pair.host);
    gsync_reducer_destroy(pair.device);
}

/* Several devices bring equal gradients, and the host that many times one: doubling is exact. */
static void step_both(struct pair pair, const struct node *node, gsync_dtype dtype, uint64_t seed,
                      bool overflow) {
    size_t bytes = COUNT * dtype_size(dtype);
    void *values = random_elements(seed, dtype, COUNT, false);
    if (overflow) put_real(values, dtype, 77, INFINITY);
    gsync_memory memory[NODE_DEVICES_MAX];
    for (int d = 0; d < node->count; d++) memory[d] = upload(node->devices[d], values, bytes);
    for (size_t i = 0; i < COUNT; i++) put_real(values, dtype, i, get_real(values, dtype, i) * node->count);
    CHECK_OK(gsync_reducer_sync(pair.host, values, COUNT, dtype));
    CHECK_OK(gsync_reducer_set_queues(pair.device, node->queues));
    CHECK_OK(gsync_reducer_sync_devices(pair.device, memory, COUNT, dtype));
    for (size_t i = 0; i < COUNT; i++) put_real(values, dtype, i, get_real(values, dtype, i)); /* one NaN */
    for (int d = 0; d < node->count; d++) {
        CHECK(holds(node->devices[d], node->queues[d], memory[d], values, bytes));
        gsync_device_free(node->devices[d], memory[d].handle);
    }
    free(values);
}

/* The host's reducer and the device's each load the state that the other saved. */
static void swap_states(struct pair pair) {
    static char states[2][16 * COUNT];
    size_t bytes[2];
    CHECK_OK(gsync_reducer_save(pair.host, states[0], sizeof states[0], &bytes[0]));
    CHECK_OK(gsync_reducer_save(pair.device, states[1], sizeof states[1], &bytes[1]));
    CHECK_OK(gsync_reducer_load(pair.host, states[1], bytes[1]));
    CHECK_OK(gsync_reducer_load(pair.device, states[0], bytes[0]));
}

static void sync_flat_buffers(struct rank *self) {
    static const gsync_reducer_config CONFIGS[] = {{.strategy = GSYNC_STRATEGY_ALLREDUCE},
                                                   {.strategy = GSYNC_STRATEGY_ALLGATHER},
                                                   {.strategy = GSYNC_STRATEGY_REDUCE_SCATTER},
                                                   {.async_updates = true},
                                                   {.compression = "bf16"},
                                                   {.compression = "int8", .warmup_steps = 1},
                                                   {.compression = "topk:0.02"},
                                                   {.compression = "topk-2bit:0.03"}};
    struct node node = open_node(self->group, *(int *)self->context, false, OWN_PATH);
    for (size_t c = 0; c < 2 * COUNT_OF(CONFIGS); c++) {
        gsync_reducer_config config = CONFIGS[c / 2];
        gsync_dtype dtype = c % 2 == 0 ? GSYNC_F32 : c / 2 % 2 ? GSYNC_BF16 : GSYNC_F64;
        config.sum = node.count > 1;
        struct pair pair = open_pair(self->group, &node, config);
        for (int step = 0; step < STEPS; step++) {
            step_both(pair, &node, dtype, c * 1000 + step * 10 + self->rank, step == 2 && self->rank == 1);
            if (step == 3 && config.compression && node.count == 1) swap_states(pair);
        }
        gsync_reducer_stats host = GSYNC_INIT(gsync_reducer_stats), device = host;
        CHECK_OK(gsync_reducer_get_stats(pair.host, &host));
        CHECK_OK(gsync_reducer_get_stats(pair.device, &device));
        CHECK(device.device_path == GSYNC_DEVICE_PATH_OWN);
        CHECK(config.async_updates || device.bytes_after == host.bytes_after);
        close_pair(pair);
    }
    close_node(&node);
}

TEST(every_strategy_and_compression_gives_the_hosts_bits) {
    run_ranks((struct ranks){.size = 3, .context = &(int){1}}, sync_flat_buffers);
}

TEST(they_do_so_with_two_devices_on_each_rank) {
    run_ranks((struct ranks){.size = 2, .context = &(int){2}}, sync_flat_buffers);
}

static DLDevice dlpack_device(const gsync_device *device) {
    static const DLDeviceType TYPES[] = {kDLCPU, kDLOpenCL, kDLCUDA};
    return (DLDevice){TYPES[backend], device_info(device)->ordinal};
}

/* Three tensors in one buffer: a small one, a transposed one with gaps, and a large one. */
enum { TENSORS = 3 };

struct model {
    float *values;
    gsync_memory memory;
    gsync_tensor host[TENSORS], device[TENSORS];
};

static struct model open_model(const struct node *node, uint64_t seed) {
    static int64_t shapes[TENSORS][2] = {{2, 5}, {30, 40}, {50, 100}}, transposed[2] = {1, 33};
    static const size_t FIRSTS[TENSORS] = {3, 100, 3000};
    struct model model = {.values = random_elements(seed, GSYNC_F32, COUNT, false)};
    model.memory = upload(node->devices[0], model.values, COUNT * sizeof(float));
    for (int t = 0; t < TENSORS; t++) {
        CHECK_OK(gsync_tensor_wrap(model.values, GSYNC_F32, 2, shapes[t], &model.host[t]));
        model.host[t].byte_offset = FIRSTS[t] * sizeof(float);
        model.host[t].strides = t == 1 ? transposed : NULL;
        model.device[t] = model.host[t];
        model.device[t].data = model.memory.handle;
        model.device[t].device = dlpack_device(node->devices[0]);
    }
    return model;
}

static void close_model(const struct node *node, struct model *model) {
    CHECK(holds(node->devices[0], node->queues[0], model->memory, model->values, COUNT * sizeof(float)));
    gsync_device_free(node->devices[0], model->memory.handle);
    free(model->values);
}

static void mark_tensors(struct rank *self) {
    struct node node = open_node(self->group, 1, false, OWN_PATH);
    struct pair pair =
        open_pair(self->group, &node, (gsync_reducer_config){.compression = "int8", .dense_below = 100});
    gsync_program *program;
    CHECK_OK(gsync_program_create(node.devices[0], SLOW_FILL, &program));
    for (int step = 0; step < 3; step++) {
        struct model model = open_model(&node, step * 10 + self->rank);
        CHECK_OK(gsync_reducer_register(pair.device, model.device, TENSORS));
        for (int i = 0; i < 500; i++) model.values[i] = 1.5F;
        fill_slowly(program, node.queues[0], model.memory, 500, 1.5F);
        for (int t = 0; t < TENSORS; t++)
            CHECK_OK(gsync_reducer_mark_ready(pair.device, (t + self->rank) % TENSORS, NULL));
        CHECK_OK(gsync_reducer_synchronize_all(pair.device));
        CHECK_OK(gsync_reducer_sync_tensors(pair.host, model.host, TENSORS));
        if (backend != GSYNC_DEVICE_HOST)
            CHECK_ERROR(gsync_reducer_sync_tensors(pair.device, model.host, TENSORS), GSYNC_ERR_ARGUMENT,
                        "lies elsewhere");
        close_model(&node, &model);
    }
    gsync_program_destroy(program);
    close_pair(pair);
    close_node(&node);
}

TEST(marked_strided_tensors_wait_for_the_callers_queue) {
    run_ranks((struct ranks){.size = 2}, mark_tensors);
}

static gsync_sync_result optimize(gsync_reducer *reducer, double clip_norm, const gsync_tensor *first,
                                  const gsync_tensor *second, int rank) {
    gsync_optimizer_backend table = GSYNC_INIT(gsync_optimizer_backend);
    gsync_optimizer *optimizer;
    gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
    CHECK_OK(gsync_optimizer_backend_from_reducer(reducer, &table));
    CHECK_OK(gsync_optimizer_create(
        &table, &(gsync_optimizer_config){sizeof(gsync_optimizer_config), .clip_norm = clip_norm},
        &optimizer));
    CHECK_OK(gsync_optimizer_accumulate_weighted(optimizer, first, TENSORS, 3 + rank));
    CHECK_OK(gsync_optimizer_accumulate_weighted(optimizer, second, TENSORS, 7));
    CHECK_OK(gsync_optimizer_sync(optimizer, first, TENSORS, &result));
    gsync_optimizer_destroy(optimizer);
    return result;
}

static void accumulate_and_clip(struct rank *self) {
    struct node node = open_node(self->group, 1, false, OWN_PATH);
    for (int clip = 0; clip <= 1; clip++) {
        struct pair pair = open_pair(self->group, &node, (gsync_reducer_config){0});
        struct model first = open_model(&node, self->rank), second = open_model(&node, self->rank + 5);
        gsync_sync_result host = optimize(pair.host, clip, first.host, second.host, self->rank);
        gsync_sync_result device = optimize(pair.device, clip, first.device, second.device, self->rank);
        CHECK(device.weight == 21 && device.clipped == clip && !device.non_finite &&
              fabs(device.norm / host.norm - 1) < 1e-12);
        close_model(&node, &first);
        close_model(&node, &second);
        close_pair(pair);
    }
    close_node(&node);
}

TEST(the_optimizer_weighs_and_clips_on_the_device) {
    run_ranks((struct ranks){.size = 2}, accumulate_and_clip);
}

static void meet_extremes(struct rank *self) {
    static const int64_t TWO = 2;
    struct node node = open_node(self->group, 1, false, OWN_PATH);
    struct pair pair =
        open_pair(self->group, &node, (gsync_reducer_config){.strategy = GSYNC_STRATEGY_ALLGATHER});
    const uint16_t nan = 0xfffd;
    gsync_memory memory = upload(node.devices[0], &nan, sizeof nan);
    CHECK_OK(gsync_reducer_sync(pair.device, memory.handle, 1, GSYNC_F16));
    CHECK(holds(node.devices[0], node.queues[0], memory, &nan, sizeof nan));
    gsync_device_free(node.devices[0], memory.handle);

    const double values[] = {0x3p600, 0x4p600};
    memory = upload(node.devices[0], values, sizeof values);
    gsync_tensor tensors[TENSORS];
    for (int t = 0; t < TENSORS; t++) {
        CHECK_OK(gsync_tensor_wrap(t == 1 ? memory.handle : NULL, GSYNC_F64, 1, &TWO, &tensors[t]));
        tensors[t].device = dlpack_device(node.devices[0]);
    }
    gsync_sync_result result = optimize(pair.device, 0, tensors, tensors, self->rank);
    CHECK(!result.non_finite && result.norm == 0x5p600);
    CHECK(holds(node.devices[0], node.queues[0], memory, values, sizeof values));
    gsync_device_free(node.devices[0], memory.handle);
    close_pair(pair);
    close_node(&node);
}

TEST(a_single_rank_keeps_its_nan_and_a_huge_norm_is_finite) {
    run_ranks((struct ranks){.size = 1}, meet_extremes);
}

static void check_copies(void *context, const gsync_gathered *gathered) {
    for (int r = 0; r < gathered->ranks; r++) {
        float *values = random_elements(r, GSYNC_F32, COUNT, false);
        CHECK(memcmp((const char *)gathered->copies + r * gathered->rank_stride,
                     (char *)(values + gathered->first), gathered->count * sizeof(float)) == 0);
        free(values);
    }
    *(size_t *)context += gathered->count;
}

static void use_the_other_calls(struct rank *self) {
    struct node node = open_node(self->group, 1, false, OWN_PATH);
    size_t shown = 0, k, device_k;
    struct pair pair = open_pair(self->group, &node,
                                 (gsync_reducer_config){.strategy = GSYNC_STRATEGY_ALLGATHER,
                                                        .on_gathered = check_copies,
                                                        .gathered_context = &shown});
    step_both(pair, &node, GSYNC_F32, self->rank, false);
    CHECK(shown == 2 * COUNT);
    close_pair(pair);

    struct model model = open_model(&node, self->rank);
    pair = open_pair(self->group, &node, (gsync_reducer_config){.compression = "topk:0.01"});
    static struct {
        float values[100];
        int32_t indices[100];
    } host, device;
    CHECK_OK(gsync_reducer_compress(pair.host, model.values, COUNT, GSYNC_F32, 100, host.values, host.indices,
                                    &k));
    CHECK_OK(gsync_reducer_compress(pair.device, model.memory.handle, COUNT, GSYNC_F32, 100, device.values,
                                    device.indices, &device_k));
    CHECK(k >= 90 && k == device_k && memcmp((char *)&host, (char *)&device, sizeof host) == 0);
    close_pair(pair);

    pair = open_pair(self->group, &node,
                     (gsync_reducer_config){.strategy = GSYNC_STRATEGY_REDUCE_SCATTER, .shard_only = true});
    CHECK_OK(gsync_reducer_sync(pair.host, model.values, COUNT, GSYNC_F32));
    CHECK_OK(gsync_reducer_gather(pair.host, model.values, COUNT, GSYNC_F32));
    CHECK_OK(gsync_reducer_sync(pair.device, model.memory.handle, COUNT, GSYNC_F32));
    CHECK_OK(gsync_reducer_gather(pair.device, model.memory.handle, COUNT, GSYNC_F32));
    close_model(&node, &model);
    close_pair(pair);
    close_node(&node);
}

TEST(gathered_copies_top_k_and_shards_are_the_hosts) {
    run_ranks((struct ranks){.size = 3}, use_the_other_calls);
}

/* Rank r's devices hold 10 r + 1 and 10 r + 3, and its micro-batch weighs r + 1. */
static void lose_a_rank(struct rank *self) {
    struct node node = open_node(self->group, 2, false, OWN_PATH);
    gsync_reducer *reducer;
    gsync_optimizer *optimizer;
    gsync_optimizer_backend table = GSYNC_INIT(gsync_optimizer_backend);
    CHECK_OK(gsync_reducer_create(
        self->group, &(gsync_reducer_config){sizeof(gsync_reducer_config), .exchange = node.exchange}, 1,
        &reducer));
    CHECK_OK(gsync_optimizer_backend_from_reducer(reducer, &table));
    CHECK_OK(gsync_optimizer_create(&table, NULL, &optimizer));
    gsync_tensor tensors[2];
    for (int d = 0; d < 2; d++) {
        gsync_memory memory =
            upload(node.devices[d], &(float){(float)(10 * self->rank + 2 * d + 1)}, sizeof(float));
        CHECK_OK(gsync_tensor_wrap(memory.handle, GSYNC_F32, 0, NULL, &tensors[d]));
        tensors[d].device = dlpack_device(node.devices[d]);
    }
    CHECK_OK(gsync_optimizer_accumulate_weighted(optimizer, tensors, 2, self->rank + 1));
    meet_outside(self);
    if (self->rank == 1) raise(SIGKILL);
    CHECK_ERROR(gsync_optimizer_sync(optimizer, tensors, 2, NULL), GSYNC_ERR_PEER, "rank 1");
    gsync_group *survivors;
    CHECK_OK(gsync_group_shrink(self->group, &survivors));
    CHECK_OK(gsync_optimizer_move(optimizer, survivors, NULL));
    CHECK_OK(gsync_optimizer_sync(optimizer, tensors, 2, NULL));
    for (int d = 0; d < 2; d++) {
        CHECK(holds(node.devices[d], NULL, (gsync_memory){tensors[d].data, 0},
                    &(float){(1 * 2 + 3 * 22) / 4.0F}, sizeof(float)));
        gsync_device_free(node.devices[d], tensors[d].data);
    }
    gsync_optimizer_destroy(optimizer);
    gsync_reducer_destroy(reducer);
    gsync_group_destroy(survivors);
    close_node(&node);
}

TEST(what_survivors_accumulated_on_their_devices_outlives_a_rank) {
    run_ranks((struct ranks){.size = 3, .killed = 2}, lose_a_rank);
}

/* Micro-batch 5 of the second step holds a NaN. */
static void number_both(struct rank *self) {
    struct node node = open_node(self->group, 1, false, OWN_PATH);
    struct pair pair =
        open_pair(self->group, &node, (gsync_reducer_config){.strategy = *(gsync_strategy *)self->context});
    gsync_optimizer *optimizers[2];
    for (int side = 0; side < 2; side++) {
        gsync_optimizer_backend table = GSYNC_INIT(gsync_optimizer_backend);
        CHECK_OK(gsync_optimizer_backend_from_reducer(side ? pair.device : pair.host, &table));
        gsync_optimizer_config config = {sizeof config, .micro_batches = 11};
        CHECK_OK(gsync_optimizer_create(&table, &config, &optimizers[side]));
    }
    static float mean[COUNT];
    gsync_memory memory = upload(node.devices[0], mean, sizeof mean);
    gsync_tensor tensors[2];
    const int64_t count = COUNT;
    CHECK_OK(gsync_tensor_wrap(mean, GSYNC_F32, 1, &count, &tensors[0]));
    CHECK_OK(gsync_tensor_wrap(memory.handle, GSYNC_F32, 1, &count, &tensors[1]));
    tensors[1].device = dlpack_device(node.devices[0]);
    for (int step = 0; step < 2; step++) {
        for (int side = 1; side >= 0; side--) {
            CHECK_OK(gsync_optimizer_register_tensors(optimizers[side], &tensors[side], 1));
            for (int64_t index;
                 gsync_optimizer_next_micro_batch(optimizers[side], &index) == GSYNC_OK && index >= 0;) {
                uint64_t seed = (uint64_t)index;
                for (size_t i = 0; i < COUNT; i++) mean[i] = (float)random_real(&seed);
                if (step == 1 && index == 5) mean[COUNT - 1] = NAN;
                if (side)
                    CHECK_OK(device_write_now(node.devices[0], node.queues[0], memory, mean, sizeof mean));
                double weight = 0.3 * (double)index;
                CHECK_OK(gsync_optimizer_mark_ready(optimizers[side], index, 0, &tensors[side], weight));
                CHECK_OK(
                    gsync_optimizer_accumulate_numbered(optimizers[side], index, &tensors[side], 1, weight));
            }
            gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
            CHECK_OK(gsync_optimizer_sync(optimizers[side], &tensors[side], 1, &result));
            CHECK(result.non_finite == step && result.non_finite_micro_batch == (step ? 5 : -1));
        }
        CHECK(step || holds(node.devices[0], node.queues[0], memory, mean, sizeof mean));
    }
    for (int side = 0; side < 2; side++) gsync_optimizer_destroy(optimizers[side]);
    gsync_device_free(node.devices[0], memory.handle);
    close_pair(pair);
    close_node(&node);
}

TEST(numbered_micro_batches_give_the_hosts_bits) {
    run_ranks((struct ranks){.size = 3, .context = &(gsync_strategy){GSYNC_STRATEGY_ALLREDUCE}}, number_both);
    run_ranks((struct ranks){.size = 2, .context = &(gsync_strategy){GSYNC_STRATEGY_ALLGATHER}}, number_both);
}

static void step_locally(struct rank *self) {
    struct node node = open_node(self->group, 1, false, OWN_PATH);
    struct pair pair = open_pair(self->group, &node, *(gsync_reducer_config *)self->context);
    static float parameters[COUNT];
    gsync_memory memory = upload(node.devices[0], parameters, sizeof parameters);
    for (int side = 1; side >= 0; side--) {
        gsync_optimizer_backend table = GSYNC_INIT(gsync_optimizer_backend);
        gsync_optimizer_config config = {sizeof config,     .local_steps = 2,      .fragments = 2,
                                         .outer_rate = 0.7, .outer_momentum = 0.6, .local_residual = 0.5};
        gsync_optimizer *optimizer;
        gsync_tensor tensor;
        CHECK_OK(gsync_optimizer_backend_from_reducer(side ? pair.device : pair.host, &table));
        CHECK_OK(gsync_optimizer_create(&table, &config, &optimizer));
        CHECK_OK(
            gsync_tensor_wrap(side ? memory.handle : parameters, GSYNC_F32, 1, &(int64_t){COUNT}, &tensor));
        if (side) tensor.device = dlpack_device(node.devices[0]);
        memset(parameters, 0, sizeof parameters);
        CHECK_OK(gsync_optimizer_begin_local_steps(optimizer, &tensor, 1));
        uint64_t seed = (uint64_t)self->rank;
        for (int step = 1; step <= STEPS; step++) {
            if (side)
                CHECK_OK(
                    device_read_now(node.devices[0], node.queues[0], parameters, memory, sizeof parameters));
            for (size_t i = 0; i < COUNT; i++) parameters[i] += (float)random_real(&seed);
            if (side)
                CHECK_OK(
                    device_write_now(node.devices[0], node.queues[0], memory, parameters, sizeof parameters));
            CHECK_OK(gsync_optimizer_local_step(optimizer, 1 + self->rank));
            CHECK_OK(gsync_optimizer_outer_step(optimizer, &tensor, 1, step == STEPS, NULL));
        }
        gsync_optimizer_destroy(optimizer);
    }
    int changed = 0;
    for (size_t i = 0; i < COUNT; i++) changed += parameters[i] != 0;
    CHECK(changed > COUNT / 20 &&
          holds(node.devices[0], node.queues[0], memory, parameters, sizeof parameters));
    gsync_device_free(node.devices[0], memory.handle);
    close_pair(pair);
    close_node(&node);
}

TEST(local_steps_give_the_hosts_bits) {
    run_ranks((struct ranks){.size = 2, .context = &(gsync_reducer_config){0}}, step_locally);
    run_ranks((struct ranks){.size = 2,
                             .context = &(gsync_reducer_config){.async_updates = true,
                                                                .compression = "topk-2bit:0.03"}},
              step_locally);
}

static bool always(gsync_queue *queue) {
    (void)queue;
    return true;
}

/* Only CUDA has graphs, so any other backend is made to say that its queues are being captured. */
static void set_capturing(const struct node *node, bool capturing) {
    static struct device_backend pretending;
    void *graph;
    if (backend != GSYNC_DEVICE_CUDA) {
        pretending = *device_backend_of(backend);
        pretending.queue_is_capturing = always;
        node->devices[0]->backend = capturing ? &pretending : device_backend_of(backend);
    } else if (capturing) {
        CHECK(CALL("libcuda.so.1", cuStreamBeginCapture_v2, int, (void *, int))(node->queues[0], 0) == 0);
    } else {
        CHECK(CALL("libcuda.so.1", cuStreamEndCapture, int, (void *, void **))(node->queues[0], &graph) == 0);
        CHECK(CALL("libcuda.so.1", cuGraphDestroy, int, (void *))(graph) == 0);
    }
}

#define CHECK_REFUSED(call) CHECK_ERROR(call, GSYNC_ERR_UNSUPPORTED, "cannot be captured")

static void step_during_a_capture(struct rank *self) {
    struct node node = open_node(self->group, 1, false, OWN_PATH);
    struct pair pair = open_pair(self->group, &node, (gsync_reducer_config){0});
    struct model model = open_model(&node, self->rank);
    CHECK_OK(gsync_reducer_register(pair.device, model.device, TENSORS));
    set_capturing(&node, true);
    CHECK_REFUSED(gsync_exchange_broadcast(node.exchange, &model.memory, 1, GSYNC_F32, 0, node.queues));
    CHECK_REFUSED(gsync_reducer_sync_devices(pair.device, &model.memory, COUNT, GSYNC_F32));
    CHECK_REFUSED(gsync_reducer_sync_tensors(pair.device, model.device, TENSORS));
    CHECK_REFUSED(gsync_reducer_mark_ready(pair.device, 0, NULL));
    CHECK_REFUSED(gsync_reducer_synchronize_all(pair.device));
    set_capturing(&node, false);
    step_both(pair, &node, GSYNC_F32, self->rank, false);

    gsync_optimizer_backend table = GSYNC_INIT(gsync_optimizer_backend);
    gsync_optimizer *optimizer;
    CHECK_OK(gsync_optimizer_backend_from_reducer(pair.device, &table));
    CHECK_OK(gsync_optimizer_create(&table, NULL, &optimizer));
    set_capturing(&node, true);
    CHECK_REFUSED(gsync_optimizer_accumulate(optimizer, model.device, TENSORS));
    CHECK_REFUSED(gsync_optimizer_sync(optimizer, model.device, TENSORS, NULL));
    set_capturing(&node, false);
    gsync_optimizer_destroy(optimizer);
    CHECK_OK(gsync_barrier(self->group));
    close_model(&node, &model);
    close_pair(pair);
    close_node(&node);
}

TEST(a_step_on_a_capturing_queue_is_refused_and_the_group_goes_on) {
    run_ranks((struct ranks){.size = 2}, step_during_a_capture);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_strategy_and_compression_gives_the_hosts_bits),
        cmocka_unit_test(they_do_so_with_two_devices_on_each_rank),
        cmocka_unit_test(marked_strided_tensors_wait_for_the_callers_queue),
        cmocka_unit_test(the_optimizer_weighs_and_clips_on_the_device),
        cmocka_unit_test(numbered_micro_batches_give_the_hosts_bits),
        cmocka_unit_test(local_steps_give_the_hosts_bits),
        cmocka_unit_test(a_single_rank_keeps_its_nan_and_a_huge_norm_is_finite),
        cmocka_unit_test(gathered_copies_top_k_and_shards_are_the_hosts),
        cmocka_unit_test(a_step_on_a_capturing_queue_is_refused_and_the_group_goes_on),
        cmocka_unit_test(what_survivors_accumulated_on_their_devices_outlives_a_rank),
    };
    return RUN_ON_BACKEND(tests);
}
