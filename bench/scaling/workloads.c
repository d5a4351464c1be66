#include "workloads.h"

#include <err.h>
#include <stdlib.h>
#include <string.h>

enum { MESSAGE_ELEMENTS = 256, PATTERN_ELEMENTS = 100003, RECORD_SLACK_BYTES = 1 << 20 };

static const size_t SPARE_BYTES = sizeof(float) * FACTOR * ELEMENTS + RECORD_SLACK_BYTES;

void check(gsync_status status) {
    if (status != GSYNC_OK) errx(1, "%s", gsync_last_error());
}

static void *resident(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) errx(1, "out of memory");
    return memset(memory, 1, bytes);
}

struct buffers buffers_allocate(void) {
    return (struct buffers){resident(sizeof(float) * FACTOR * ELEMENTS), resident(SPARE_BYTES),
                            resident(sizeof(gsync_tensor) * FACTOR * TENSORS),
                            resident(sizeof(gsync_request *) * 2 * FACTOR * REQUESTS)};
}

void run_refill(const struct run *run) {
    static uint32_t seed;
    float *values = run->buffers.values;
    seed += (uint32_t)gsync_rank(run->group);
    for (size_t i = 0; i < PATTERN_ELEMENTS; i++)
        values[i] = (float)(int32_t)(seed = seed * 1664525 + 1013904223) * 0x1p-31F;
    for (size_t at = PATTERN_ELEMENTS; at < run->elements; at += PATTERN_ELEMENTS) {
        size_t left = run->elements - at;
        memcpy(values + at, values, (left < PATTERN_ELEMENTS ? left : PATTERN_ELEMENTS) * sizeof *values);
    }
}

static float *part_of(const struct run *run, float *buffer, size_t part) {
    return buffer + part * (size_t)run->part_elements;
}

/* ---- Collectives and messages. */

static void allreduce(struct run *run) {
    float *values = run->buffers.values;
    check(gsync_allreduce(run->group, values, values, run->elements, GSYNC_F32, GSYNC_AVG));
}

static void wait_for(const struct run *run, size_t requests) {
    for (size_t i = 0; i < requests; i++) check(gsync_request_wait(run->buffers.requests[i]));
}

/* Rank 1 starts only when rank 0 has made all its requests, so that they really are pending. */
static void take_turn(const struct run *run, int rank) {
    enum { TURN = FACTOR * REQUESTS };
    if (gsync_rank(run->group) != rank) return;
    check(rank == 0 ? gsync_send(run->group, NULL, 0, GSYNC_U8, 1, TURN)
                    : gsync_recv(run->group, NULL, 0, GSYNC_U8, 0, TURN, NULL));
}

static void pending_allreduces(struct run *run) {
    take_turn(run, 1);
    for (size_t i = 0; i < run->parts; i++) {
        float *part = part_of(run, run->buffers.values, i);
        check(gsync_iallreduce(run->group, part, part, MESSAGE_ELEMENTS, GSYNC_F32, GSYNC_AVG,
                               &run->buffers.requests[i]));
    }
    take_turn(run, 0);
    wait_for(run, run->parts);
}

static void pass_messages(struct run *run, bool reversed) {
    int peer = 1 - gsync_rank(run->group);
    gsync_request **request = run->buffers.requests;
    take_turn(run, 1);
    for (size_t i = 0; i < run->parts; i++) {
        check(gsync_irecv(run->group, part_of(run, run->buffers.spare, i), MESSAGE_ELEMENTS, GSYNC_F32, peer,
                          (int)(reversed ? run->parts - 1 - i : i), NULL, request++));
        check(gsync_isend(run->group, part_of(run, run->buffers.values, i), MESSAGE_ELEMENTS, GSYNC_F32, peer,
                          (int)i, request++));
    }
    take_turn(run, 0);
    wait_for(run, 2 * run->parts);
}

static void pending_messages(struct run *run) { pass_messages(run, false); }
static void reversed_messages(struct run *run) { pass_messages(run, true); }

static void allocate_and_free(struct run *run) {
    void **buffers = (void **)run->buffers.spare;
    for (size_t i = 0; i < run->parts; i++)
        check(gsync_alloc(run->group, MESSAGE_ELEMENTS * sizeof(float), &buffers[i]));
    for (size_t i = 0; i < run->parts; i++) gsync_free(run->group, buffers[i]);
}

/* ---- The reducer. */

static void create_reducer(struct run *run) {
    gsync_reducer_config config = run->workload->config;
    config.size = sizeof config;
    check(gsync_reducer_create(run->group, &config, run->elements, &run->reducer));
}

/* The tensors lie in reverse, or the reducer would find them in one run and pack nothing. */
static void describe_tensors(struct run *run) {
    for (size_t i = 0; i < run->parts; i++)
        check(gsync_tensor_wrap(part_of(run, run->buffers.values, run->parts - 1 - i), GSYNC_F32, 1,
                                &run->part_elements, &run->buffers.tensors[i]));
}

static void register_tensors(struct run *run) {
    create_reducer(run);
    describe_tensors(run);
    check(gsync_reducer_register(run->reducer, run->buffers.tensors, run->parts));
}

static void sync_flat(struct run *run) {
    check(gsync_reducer_sync(run->reducer, run->buffers.values, run->elements, GSYNC_F32));
}

static void sync_and_drain(struct run *run) {
    sync_flat(run);
    check(gsync_reducer_drain(run->reducer));
}

static void sync_parts_backwards(struct run *run) {
    size_t count = (size_t)run->part_elements;
    for (size_t i = run->parts; i-- > 0;)
        check(gsync_reducer_sync_part(run->reducer, part_of(run, run->buffers.values, i), i * count, count,
                                      GSYNC_F32));
}

static void sync_tensors(struct run *run) {
    check(gsync_reducer_sync_tensors(run->reducer, run->buffers.tensors, run->parts));
}

static void mark_tensors(struct run *run) {
    for (size_t i = run->parts; i-- > 0;) check(gsync_reducer_mark_ready(run->reducer, i, NULL));
    check(gsync_reducer_synchronize_all(run->reducer));
}

static void first_step(struct run *run) {
    gsync_reducer_destroy(run->reducer);
    register_tensors(run);
    sync_tensors(run);
}

static void select_largest(struct run *run) {
    size_t k = run->elements / 100;
    float *spare = run->buffers.spare;
    check(gsync_topk(run->buffers.values, run->elements, GSYNC_F32, k, spare, (int32_t *)(spare + k)));
}

/* ---- The optimizer. */

static void accumulate(struct run *run) {
    check(gsync_optimizer_accumulate(run->optimizer, run->buffers.tensors, run->parts));
}

static void create_optimizer(struct run *run) {
    gsync_optimizer_backend backend = GSYNC_INIT(gsync_optimizer_backend);
    create_reducer(run);
    describe_tensors(run);
    check(gsync_optimizer_backend_from_reducer(run->reducer, &backend));
    check(gsync_optimizer_create(&backend, NULL, &run->optimizer));
    accumulate(run);
}

static void accumulate_and_sync(struct run *run) {
    accumulate(run);
    check(gsync_optimizer_sync(run->optimizer, run->buffers.tensors, run->parts, NULL));
}

static void save_and_load(struct run *run) {
    size_t bytes;
    check(gsync_optimizer_save(run->optimizer, run->buffers.spare, SPARE_BYTES, &bytes));
    check(gsync_optimizer_load(run->optimizer, run->buffers.spare, bytes));
}

/* ---- The coordinator. */

static void create_coordinator(struct run *run) {
    check(gsync_coordinator_create(NULL, &run->coordinator));
    check(gsync_coordinator_initialize(run->coordinator, "host"));
}

static void add_on_host(struct run *run) {
    gsync_argument in = {GSYNC_ARGUMENT_SPLIT, GSYNC_F32, .data = run->buffers.values};
    gsync_argument arguments[] = {{GSYNC_ARGUMENT_SPLIT, GSYNC_F32, .data = run->buffers.spare}, in, in};
    gsync_operation add = {sizeof add, GSYNC_OPERATION_ADD, run->elements, 3, .arguments = arguments};
    check(gsync_coordinator_execute(run->coordinator, &add, NULL));
}

#define FLAT .elements = ELEMENTS, .parts = 1, .same_parts = true
#define LONGER_TENSORS .elements = ELEMENTS, .parts = 160, .same_parts = true
#define MORE_TENSORS .elements = ELEMENTS, .parts = TENSORS
#define MORE_REQUESTS .elements = (size_t)REQUESTS * MESSAGE_ELEMENTS, .parts = REQUESTS

const struct workload WORKLOADS[] = {
    {"All-reduce, shared memory", FLAT, .step = allreduce},
    {"All-reduce, TCP", FLAT, .step = allreduce, .transport = GSYNC_TRANSPORT_TCP},
    {"Pending all-reduces", MORE_REQUESTS, .step = pending_allreduces},
    {"Pending messages", MORE_REQUESTS, .step = pending_messages},
    {"Pending messages, received in reverse", MORE_REQUESTS, .step = reversed_messages},
    {"Shared buffers, allocated and freed", .parts = SHARED_BUFFERS, .step = allocate_and_free},
    {"Reducer, flat", FLAT, .prepare = create_reducer, sync_flat},
    {"Reducer, asynchronous", FLAT, .prepare = create_reducer, sync_and_drain, .config.async_updates = true},
    {"Reducer, longer tensors", LONGER_TENSORS, .prepare = register_tensors, sync_tensors},
    {"Reducer, more tensors", MORE_TENSORS, .prepare = register_tensors, sync_tensors},
    {"Reducer, more marked tensors", MORE_TENSORS, .prepare = register_tensors, mark_tensors},
    {"Reducer, creation and first step", MORE_TENSORS, .step = first_step},
    {"Compression, bf16", FLAT, .prepare = create_reducer, sync_flat, .config.compression = "bf16"},
    {"Compression, int8", FLAT, .prepare = create_reducer, sync_flat, .config.compression = "int8"},
    {"Compression, topk:0.01", FLAT, .prepare = create_reducer, sync_flat, .config.compression = "topk:0.01"},
    {"Compression, int8 in more parts", .elements = ELEMENTS, .parts = 400, create_reducer,
     sync_parts_backwards, .config.compression = "int8"},
    {"Top-k of 1%", FLAT, .step = select_largest},
    {"Optimizer, accumulate and sync", MORE_TENSORS, .prepare = create_optimizer, accumulate_and_sync},
    {"Optimizer, save and load", MORE_TENSORS, .prepare = create_optimizer, save_and_load},
    {"Coordinator, add on the host", FLAT, .prepare = create_coordinator, add_on_host},
    {0},
};

struct run run_open(const struct workload *workload, struct buffers buffers, size_t factor) {
    struct run run = {workload, buffers, workload->elements * factor,
                      .parts = workload->parts * (workload->same_parts ? 1 : factor)};
    run.part_elements = (int64_t)(run.elements / run.parts);
    gsync_group_config config = {sizeof config, .transport = workload->transport};
    check(gsync_group_create(&config, &run.group));
    if (gsync_world_size(run.group) != 2) errx(2, "this needs two ranks: use gradsync run -n 2");
    return run;
}

void run_close(struct run *run) {
    gsync_coordinator_destroy(run->coordinator);
    gsync_optimizer_destroy(run->optimizer);
    gsync_reducer_destroy(run->reducer);
    gsync_group_destroy(run->group);
}
