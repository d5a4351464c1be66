/* The protocol of the compressors that quantize fixed blocks. A chunk's blocks are cut into N equal shards.
 * The owner of a shard decodes the N copies, sums them in float32 in the order of the ranks, and encodes the
 * sum. The error of that second encoding goes into the owner's residual. Each rank sends 2 (N - 1) / N times
 * the encoded size. */
#include <string.h>

#include "base/types.h"
#include "compress/protocol.h"

enum { TILE_COUNT = 8 * BLOCK_COUNT };

static size_t shard_count(const struct compressed_sync *sync, size_t count) {
    return round_up(divide_up(count, sync->ranks), BLOCK_COUNT);
}

static size_t message_bytes(const struct compressed_sync *sync, size_t count) {
    return encoded_bytes(sync->compressor, shard_count(sync, count));
}

static size_t scratch_bytes(const struct compressed_sync *sync, size_t count) {
    return shard_count(sync, count) * sizeof(float);
}

static gsync_status compress(const struct compression_chunk *chunk) {
    const struct compressed_sync *sync = chunk->sync;
    size_t filled = encoded_bytes(sync->compressor, chunk->count);
    memset(chunk->messages + filled, 0, sync->ranks * chunk->message_bytes - filled);
    return sync->operand->calls->encode(sync->operand, sync->compressor, chunk->first, chunk->count,
                                        chunk->messages);
}

static gsync_status reduce(const struct compression_chunk *chunk) {
    const struct compressed_sync *sync = chunk->sync;
    size_t shard = shard_count(sync, chunk->count), first = sync->rank * shard;
    const struct block_kernels *kernels = block_kernels(sync->compressor->block.format);
    float *errors = sync->scratch;
    for (size_t at = 0; at < shard; at += TILE_COUNT) {
        size_t blocks = min_size(TILE_COUNT, shard - at) / BLOCK_COUNT,
               offset = encoded_bytes(sync->compressor, at);
        _Alignas(CACHE_LINE) float sum[TILE_COUNT];
        for (int rank = 0; rank < sync->ranks; rank++)
            kernels->decode(message_of(chunk, chunk->received, rank) + offset, blocks, rank > 0, sum);
        divide_floats(sum, blocks * BLOCK_COUNT, sync->divisor);
        kernels->encode(sum, blocks, (float)sync->divisor,
                        message_of(chunk, chunk->messages, sync->rank) + offset, errors + at);
    }
    if (first >= chunk->count) return GSYNC_OK;
    return sync->operand->calls->keep_dense(sync->operand, chunk->first + first,
                                            min_size(shard, chunk->count - first), errors);
}

static gsync_status decompress(const struct compression_chunk *chunk, float *largest) {
    const struct compressed_sync *sync = chunk->sync;
    size_t blocks = divide_up(chunk->count, BLOCK_COUNT);
    *largest = block_kernels(sync->compressor->block.format)->largest(chunk->messages, blocks);
    return sync->operand->calls->decode(sync->operand, sync->compressor, chunk->first, chunk->count,
                                        chunk->messages);
}

const struct compression_protocol BLOCK_PROTOCOL = {
    .chunk_count = 1 << 18,
    .shard_count = 1 << 15,
    .message_bytes = message_bytes,
    .scratch_bytes = scratch_bytes,
    .compress = compress,
    .reduce = reduce,
    .decompress = decompress,
};
