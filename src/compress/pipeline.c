#include "compress/pipeline.h"

#include <math.h>

#include "base/error.h"
#include "base/types.h"
#include "group/group.h"

struct chunk_in_flight {
    struct compression_chunk chunk;
    gsync_request *request; /* NULL if none is pending */
};

struct chunk_pipeline {
    const struct compressed_sync *sync;
    const struct chunk_layout *layout;
    char *buffers;
    struct chunk_in_flight in_flight[CHUNKS_IN_FLIGHT];
    bool finite;
};

struct chunk_layout split_in_chunks(size_t count, size_t most) {
    if (count == 0) return (struct chunk_layout){0};
    size_t chunk_count = min_size(count, round_up(divide_up(count, divide_up(count, most)), BLOCK_COUNT));
    return (struct chunk_layout){count, divide_up(count, chunk_count), chunk_count};
}

size_t compressed_size(const struct compressed_sync *sync, const struct chunk_layout *layout) {
    if (layout->count == 0) return 0;
    size_t whole = layout->chunks - 1, last = layout->count - whole * layout->chunk_count;
    return sync->ranks * (whole * sync->compressor->protocol->message_bytes(sync, layout->chunk_count) +
                          sync->compressor->protocol->message_bytes(sync, last));
}

static size_t buffer_bytes(const struct compressed_sync *sync, size_t chunk_count) {
    return round_up(sync->ranks * sync->compressor->protocol->message_bytes(sync, chunk_count), CACHE_LINE);
}

size_t chunk_buffer_bytes(const struct compressed_sync *sync, size_t chunk_count) {
    return 2 * CHUNKS_IN_FLIGHT * buffer_bytes(sync, chunk_count);
}

static gsync_status await(struct chunk_in_flight *in_flight) {
    gsync_request *request = in_flight->request;
    in_flight->request = NULL;
    return request ? gsync_request_wait(request) : GSYNC_OK;
}

/* A single chunk has nothing to overlap with, so it uses blocking calls and saves the hand-off to the
 * progress thread. */
static bool is_blocking(const struct chunk_pipeline *pipeline) { return pipeline->layout->chunks == 1; }

static gsync_status send_to_owners(struct chunk_pipeline *pipeline, size_t number) {
    const struct compressed_sync *sync = pipeline->sync;
    const struct chunk_layout *layout = pipeline->layout;
    struct chunk_in_flight *in_flight = &pipeline->in_flight[number % CHUNKS_IN_FLIGHT];
    struct compression_chunk *chunk = &in_flight->chunk;
    size_t bytes = buffer_bytes(sync, layout->chunk_count);
    chunk->first = number * layout->chunk_count;
    chunk->count = min_size(layout->chunk_count, layout->count - chunk->first);
    chunk->message_bytes = sync->compressor->protocol->message_bytes(sync, chunk->count);
    chunk->messages = pipeline->buffers + number % CHUNKS_IN_FLIGHT * 2 * bytes;
    chunk->received = chunk->messages + bytes;

    TRY(sync->compressor->protocol->compress(sync, chunk));
    if (is_blocking(pipeline))
        return gsync_alltoall(sync->group, chunk->messages, chunk->received, chunk->message_bytes, GSYNC_U8);
    return gsync_ialltoall(sync->group, chunk->messages, chunk->received, chunk->message_bytes, GSYNC_U8,
                           &in_flight->request);
}

static gsync_status reduce_and_gather(struct chunk_pipeline *pipeline, size_t number) {
    const struct compressed_sync *sync = pipeline->sync;
    struct chunk_in_flight *in_flight = &pipeline->in_flight[number % CHUNKS_IN_FLIGHT];
    struct compression_chunk *chunk = &in_flight->chunk;
    TRY(await(in_flight));
    TRY(sync->compressor->protocol->reduce(sync, chunk));
    if (is_blocking(pipeline))
        return gsync_allgather(sync->group, chunk->messages, chunk->messages, chunk->message_bytes, GSYNC_U8);
    return gsync_iallgather(sync->group, chunk->messages, chunk->messages, chunk->message_bytes, GSYNC_U8,
                            &in_flight->request);
}

static gsync_status write_result(struct chunk_pipeline *pipeline, size_t number) {
    const struct compressed_sync *sync = pipeline->sync;
    struct chunk_in_flight *in_flight = &pipeline->in_flight[number % CHUNKS_IN_FLIGHT];
    TRY(await(in_flight));
    float largest;
    TRY(sync->compressor->protocol->decompress(sync, &in_flight->chunk, &largest));
    /* The result may overflow a 16-bit type although it is finite in float32. */
    double rounded;
    kernel_convert(&largest, GSYNC_F32, 1, &rounded, sync->operand->dtype);
    kernel_convert(&rounded, sync->operand->dtype, 1, &largest, GSYNC_F32);
    if (!isfinite(largest)) pipeline->finite = false;
    return GSYNC_OK;
}

/* Requests run in the order of their calls. Whenever this thread waits for one, another is queued behind it,
 * so the link stays busy while this thread computes. */
static gsync_status run_chunks(struct chunk_pipeline *pipeline) {
    size_t chunks = pipeline->layout->chunks;
    for (size_t round = 0; round < chunks + 2; round++) {
        if (round < chunks) TRY(send_to_owners(pipeline, round));
        if (round >= 1 && round - 1 < chunks) TRY(reduce_and_gather(pipeline, round - 1));
        if (round >= 2) TRY(write_result(pipeline, round - 2));
    }
    return GSYNC_OK;
}

gsync_status run_chunk_pipeline(const struct compressed_sync *sync, const struct chunk_layout *layout,
                                char *buffers, bool *finite) {
    struct chunk_pipeline pipeline = {.sync = sync, .layout = layout, .buffers = buffers, .finite = true};
    gsync_status status = run_chunks(&pipeline);
    if (status == GSYNC_OK) {
        *finite = pipeline.finite;
        return GSYNC_OK;
    }
    health_fail(group_health(sync->group), status);
    for (int i = 0; i < CHUNKS_IN_FLIGHT; i++) await(&pipeline.in_flight[i]);
    return health_error(group_health(sync->group));
}
