/* The protocol of bf16 and int8. A chunk's blocks are cut into equal shards, one for each owner. */
#include <string.h>

#include "base/error.h"
#include "base/types.h"
#include "compress/protocol.h"

enum { TILE_COUNT = 8 * BLOCK_COUNT };

static size_t shard_count(const struct sync *sync, size_t count) {
    return round_up(divide_up(count, sync->ranks), BLOCK_COUNT);
}

static size_t message_bytes(const struct sync *sync, size_t count) {
    return encoded_bytes(sync->codec, shard_count(sync, count));
}

static size_t scratch_bytes(const struct sync *sync, size_t count) {
    return shard_count(sync, count) * sizeof(float);
}

static gsync_status send(const struct sync *sync, const struct chunk *chunk) {
    size_t filled = encoded_bytes(sync->codec, chunk->count);
    memset(chunk->messages + filled, 0, sync->ranks * chunk->message_bytes - filled);
    return sync->source->calls->encode(sync->source, sync->codec, chunk->first, chunk->count,
                                       chunk->messages);
}

static gsync_status own(const struct sync *sync, const struct chunk *chunk) {
    size_t shard = shard_count(sync, chunk->count), first = sync->rank * shard;
    float *errors = sync->scratch;
    for (size_t at = 0; at < shard; at += TILE_COUNT) {
        size_t blocks = min_size(TILE_COUNT, shard - at) / BLOCK_COUNT,
               offset = encoded_bytes(sync->codec, at);
        _Alignas(CACHE_LINE) float sum[TILE_COUNT];
        for (int rank = 0; rank < sync->ranks; rank++)
            kernel_decode(sync->codec, message_of(chunk, chunk->received, rank) + offset, blocks, rank > 0,
                          sum);
        divide_floats(sum, blocks * BLOCK_COUNT, sync->divisor);
        kernel_encode(sync->codec, sum, blocks, (float)sync->divisor,
                      message_of(chunk, chunk->messages, sync->rank) + offset, errors + at);
    }
    if (first >= chunk->count) return GSYNC_OK;
    return sync->source->calls->keep_dense(sync->source, chunk->first + first,
                                           min_size(shard, chunk->count - first), errors);
}

static gsync_status receive(const struct sync *sync, const struct chunk *chunk, float *largest) {
    *largest = kernel_largest(sync->codec, chunk->messages, divide_up(chunk->count, BLOCK_COUNT));
    return sync->source->calls->decode(sync->source, sync->codec, chunk->first, chunk->count,
                                       chunk->messages);
}

const struct protocol BLOCK_PROTOCOL = {
    .chunk_count = 1 << 18,
    .shard_count = 1 << 15,
    .message_bytes = message_bytes,
    .scratch_bytes = scratch_bytes,
    .send = send,
    .own = own,
    .receive = receive,
};
