#include "compress/pipeline.h"

#include <math.h>

#include "base/error.h"
#include "base/types.h"
#include "group/group.h"

struct slot {
    struct chunk chunk;
    gsync_request *transfer; /* NULL if none is pending */
};

struct pipeline {
    const struct sync *sync;
    const struct layout *layout;
    char *buffers;
    struct slot slots[PIPELINE_SLOTS];
    bool finite;
};

struct layout layout_of(size_t count, size_t most) {
    if (count == 0) return (struct layout){0};
    size_t chunk_count = min_size(count, round_up(divide_up(count, divide_up(count, most)), BLOCK_COUNT));
    return (struct layout){count, divide_up(count, chunk_count), chunk_count};
}

size_t layout_bytes(const struct sync *sync, const struct layout *layout) {
    if (layout->count == 0) return 0;
    size_t whole = layout->chunks - 1, last = layout->count - whole * layout->chunk_count;
    return sync->ranks * (whole * sync->protocol->message_bytes(sync, layout->chunk_count) +
                          sync->protocol->message_bytes(sync, last));
}

static size_t buffer_bytes(const struct sync *sync, size_t chunk_count) {
    return round_up(sync->ranks * sync->protocol->message_bytes(sync, chunk_count), CACHE_LINE);
}

size_t pipeline_bytes(const struct sync *sync, size_t chunk_count) {
    return 2 * PIPELINE_SLOTS * buffer_bytes(sync, chunk_count);
}

static gsync_status await(struct slot *slot) {
    gsync_request *transfer = slot->transfer;
    slot->transfer = NULL;
    return transfer ? gsync_request_wait(transfer) : GSYNC_OK;
}

/* A lone chunk has nothing to overlap with, and so saves the hand-off to the group's thread. */
static bool is_blocking(const struct pipeline *pipeline) { return pipeline->layout->chunks == 1; }

static gsync_status send_to_owners(struct pipeline *pipeline, size_t number) {
    const struct sync *sync = pipeline->sync;
    const struct layout *layout = pipeline->layout;
    struct slot *slot = &pipeline->slots[number % PIPELINE_SLOTS];
    struct chunk *chunk = &slot->chunk;
    size_t bytes = buffer_bytes(sync, layout->chunk_count);
    chunk->first = number * layout->chunk_count;
    chunk->count = min_size(layout->chunk_count, layout->count - chunk->first);
    chunk->message_bytes = sync->protocol->message_bytes(sync, chunk->count);
    chunk->messages = pipeline->buffers + number % PIPELINE_SLOTS * 2 * bytes;
    chunk->received = chunk->messages + bytes;

    TRY(sync->protocol->send(sync, chunk));
    if (is_blocking(pipeline))
        return gsync_alltoall(sync->group, chunk->messages, chunk->received, chunk->message_bytes, GSYNC_U8);
    return gsync_ialltoall(sync->group, chunk->messages, chunk->received, chunk->message_bytes, GSYNC_U8,
                           &slot->transfer);
}

static gsync_status sum_and_share(struct pipeline *pipeline, size_t number) {
    const struct sync *sync = pipeline->sync;
    struct slot *slot = &pipeline->slots[number % PIPELINE_SLOTS];
    struct chunk *chunk = &slot->chunk;
    TRY(await(slot));
    TRY(sync->protocol->own(sync, chunk));
    if (is_blocking(pipeline))
        return gsync_allgather(sync->group, chunk->messages, chunk->messages, chunk->message_bytes, GSYNC_U8);
    return gsync_iallgather(sync->group, chunk->messages, chunk->messages, chunk->message_bytes, GSYNC_U8,
                            &slot->transfer);
}

static gsync_status write_result(struct pipeline *pipeline, size_t number) {
    const struct sync *sync = pipeline->sync;
    struct slot *slot = &pipeline->slots[number % PIPELINE_SLOTS];
    TRY(await(slot));
    float largest;
    TRY(sync->protocol->receive(sync, &slot->chunk, &largest));
    /* A narrow type can overflow where float32 did not. */
    double rounded;
    kernel_convert(&largest, GSYNC_F32, 1, &rounded, sync->source->dtype);
    kernel_convert(&rounded, sync->source->dtype, 1, &largest, GSYNC_F32);
    if (!isfinite(largest)) pipeline->finite = false;
    return GSYNC_OK;
}

/* Transfers run in the order of their calls, so whenever this thread waits for one, another is queued
 * behind it, and the link stays busy while this thread computes. */
static gsync_status run_chunks(struct pipeline *pipeline) {
    size_t chunks = pipeline->layout->chunks;
    for (size_t turn = 0; turn < chunks + 2; turn++) {
        if (turn < chunks) TRY(send_to_owners(pipeline, turn));
        if (turn >= 1 && turn - 1 < chunks) TRY(sum_and_share(pipeline, turn - 1));
        if (turn >= 2) TRY(write_result(pipeline, turn - 2));
    }
    return GSYNC_OK;
}

gsync_status pipeline_run(const struct sync *sync, const struct layout *layout, char *buffers, bool *finite) {
    struct pipeline pipeline = {.sync = sync, .layout = layout, .buffers = buffers, .finite = true};
    gsync_status status = run_chunks(&pipeline);
    if (status == GSYNC_OK) {
        *finite = pipeline.finite;
        return GSYNC_OK;
    }
    health_fail(group_health(sync->group), status);
    for (int i = 0; i < PIPELINE_SLOTS; i++) await(&pipeline.slots[i]);
    return health_error(group_health(sync->group));
}
