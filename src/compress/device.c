/* The residual of a gradient on a device, and the source that the compressor reaches both through. */
#include "compress/device.h"

#include <string.h>

#include "base/types.h"

#define LAUNCH(residual, name, elements, ...)                             \
    builtin_launch((residual)->device, (residual)->queue, &CODEC_KERNELS, \
                   (gsync_launch){.kernel = name, .count = elements, __VA_ARGS__})

static gsync_memory float_at(gsync_memory memory, size_t index) {
    return memory_at(memory, index * sizeof(float));
}

gsync_status device_residual_create(gsync_device *device, gsync_queue *queue, size_t count,
                                    size_t bucket_count, struct device_residual *residual) {
    *residual = (struct device_residual){.device = device, .queue = queue, .count = count};
    TRY(gsync_device_alloc(device, count * sizeof(float), &residual->kept));
    TRY(gsync_device_alloc(device, count * sizeof(float), &residual->next));
    TRY(device_selection_create(device, round_up(bucket_count, BLOCK_COUNT), &residual->wire));
    residual->outbox_bytes = round_up(bucket_count, BLOCK_COUNT) * sizeof(float);
    void *pinned;
    TRY(gsync_device_alloc_pinned(device, residual->outbox_bytes + encoded_bytes(CODEC_BF16, bucket_count),
                                  &pinned));
    residual->outbox = pinned;
    residual->encoded = residual->outbox + residual->outbox_bytes;
    return device_residual_clear(residual);
}

void device_residual_destroy(struct device_residual *residual) {
    gsync_device_free(residual->device, residual->kept.handle);
    gsync_device_free(residual->device, residual->next.handle);
    gsync_device_free(residual->device, residual->outbox);
    device_selection_destroy(&residual->wire);
}

/* A device copies the whole far faster than the rest of a step goes, so nothing finer is tracked. */
static gsync_status open_step(struct device_residual *residual) {
    if (residual->is_open) return GSYNC_OK;
    TRY(gsync_device_copy(residual->device, residual->queue, residual->next, residual->device, residual->kept,
                          residual->count * sizeof(float)));
    residual->is_open = true;
    return GSYNC_OK;
}

gsync_status device_residual_flush(struct device_residual *residual, size_t first, gsync_memory from,
                                   gsync_memory to, size_t count, gsync_dtype dtype) {
    TRY(open_step(residual));
    gsync_memory left = float_at(residual->next, first);
    return LAUNCH(residual, "flush", count, ARGUMENTS(&left, &from, &dtype, &to));
}

void device_residual_settle(struct device_residual *residual, bool commit) {
    if (residual->is_open && commit) {
        gsync_memory old = residual->kept;
        residual->kept = residual->next;
        residual->next = old;
        residual->is_zero = false;
    }
    residual->is_open = false;
}

gsync_status device_residual_read(struct device_residual *residual, size_t first, size_t count,
                                  void *values) {
    return device_read_now(residual->device, residual->queue, values, float_at(residual->kept, first),
                           count * sizeof(float));
}

gsync_status device_residual_clear(struct device_residual *residual) {
    residual->is_zero = true;
    return gsync_device_zero(residual->device, residual->queue, residual->kept,
                             residual->count * sizeof(float));
}

gsync_status device_residual_add(struct device_residual *residual, size_t first, size_t count,
                                 const void *values) {
    gsync_memory kept = float_at(residual->kept, first);
    residual->is_zero = false;
    TRY(device_write_now(residual->device, residual->queue, residual->next, values, count * sizeof(float)));
    return LAUNCH(residual, "restore", count, ARGUMENTS(&kept, &residual->next));
}

/* A chunk of a source, as its kernels take it. */
struct chunk {
    struct device_residual *state;
    gsync_memory residual, gradient, result;
    const gsync_memory *values, *indices;
    gsync_dtype gradient_type;
};

static struct chunk chunk_of(const struct source *source, size_t first) {
    const struct device_source *whole = (const struct device_source *)source;
    struct device_residual *state = whole->residual;
    return (struct chunk){state,
                          float_at(state->next, whole->position + first),
                          memory_at(whole->gradient, first * dtype_size(whole->gradient_type)),
                          memory_at(whole->result, first * dtype_size(source->dtype)),
                          &state->wire.values,
                          &state->wire.indices,
                          whole->gradient_type};
}

static gsync_status upload(const struct chunk *chunk, const gsync_memory *to, const void *from,
                           size_t bytes) {
    struct device_residual *state = chunk->state;
    if (bytes == 0) return GSYNC_OK;
    if (bytes > state->outbox_bytes - state->outbox_used) {
        TRY(gsync_queue_synchronize(state->device, state->queue));
        state->outbox_used = 0;
    }
    void *place = memcpy(state->outbox + state->outbox_used, from, bytes);
    state->outbox_used += bytes;
    return gsync_device_write(state->device, state->queue, *to, place, bytes);
}

static gsync_status upload_entries(const struct chunk *chunk, const struct entries *entries) {
    TRY(upload(chunk, chunk->values, entries->values, entries->count * sizeof *entries->values));
    return upload(chunk, chunk->indices, entries->indices, entries->count * sizeof *entries->indices);
}

static gsync_status encode_bucket(const struct source *source, enum codec codec) {
    struct chunk chunk = chunk_of(source, 0);
    size_t count = source->count;
    bool int8 = codec == CODEC_INT8;
    struct geometry shape;
    TRY(device_geometry(chunk.state->device, count, 1, int8 ? sizeof(double) : 0, &shape));
    TRY(LAUNCH(chunk.state, int8 ? "encode_int8" : "encode_bf16", count, .grid_size = shape.grid_size,
               .block_size = shape.block_size, .shared_bytes = shape.shared_bytes,
               ARGUMENTS(&chunk.residual, &chunk.gradient, &chunk.gradient_type, chunk.values)));
    TRY(device_read_now(chunk.state->device, chunk.state->queue, chunk.state->encoded, *chunk.values,
                        encoded_bytes(codec, count)));
    chunk.state->outbox_used = 0;
    chunk.state->is_encoded = true;
    return GSYNC_OK;
}

static gsync_status encode(const struct source *source, enum codec codec, size_t first, size_t count,
                           void *blocks) {
    const struct device_residual *state = chunk_of(source, first).state;
    if (!state->is_encoded) TRY(encode_bucket(source, codec));
    memcpy(blocks, state->encoded + encoded_bytes(codec, first), encoded_bytes(codec, count));
    return GSYNC_OK;
}

static gsync_status keep_dense(const struct source *source, size_t first, size_t count, const float *errors) {
    struct chunk chunk = chunk_of(source, first);
    TRY(upload(&chunk, chunk.values, errors, count * sizeof *errors));
    return LAUNCH(chunk.state, "keep", count,
                  ARGUMENTS(&chunk.residual, chunk.values, chunk.indices, &(uint32_t){false}));
}

static gsync_status decode(const struct source *source, enum codec codec, size_t first, size_t count,
                           const void *blocks) {
    struct chunk chunk = chunk_of(source, first);
    TRY(upload(&chunk, chunk.values, blocks, encoded_bytes(codec, count)));
    return LAUNCH(chunk.state, "decode", count,
                  ARGUMENTS(&chunk.result, &source->dtype, chunk.values, &(uint32_t){codec == CODEC_INT8}));
}

static gsync_status select_largest(const struct source *source, size_t first, size_t count, void *scratch,
                                   const struct entries *selected) {
    (void)scratch;
    struct chunk chunk = chunk_of(source, first);
    TRY(LAUNCH(chunk.state, "correct", count,
               ARGUMENTS(&chunk.residual, &chunk.gradient, &chunk.gradient_type)));
    return device_topk(&chunk.state->wire, chunk.state->queue, chunk.residual, count, GSYNC_F32,
                       selected->count, true, selected->values, selected->indices);
}

static gsync_status keep_sparse(const struct source *source, size_t first, const struct entries *errors) {
    if (errors->count == 0) return GSYNC_OK;
    struct chunk chunk = chunk_of(source, first);
    TRY(upload_entries(&chunk, errors));
    return LAUNCH(chunk.state, "keep", errors->count,
                  ARGUMENTS(&chunk.residual, chunk.values, chunk.indices, &(uint32_t){true}));
}

static gsync_status scatter(const struct source *source, size_t first, size_t count,
                            const struct entries *result) {
    struct chunk chunk = chunk_of(source, first);
    TRY(gsync_device_zero(chunk.state->device, chunk.state->queue, chunk.result,
                          count * dtype_size(source->dtype)));
    TRY(upload_entries(&chunk, result));
    return LAUNCH(chunk.state, "scatter", result->count,
                  ARGUMENTS(&chunk.result, &source->dtype, chunk.values, chunk.indices));
}

gsync_status device_source_open(struct device_source *source) {
    static const struct source_calls CALLS = {encode,         keep_dense,  decode,
                                              select_largest, keep_sparse, scatter};
    source->source.calls = &CALLS;
    source->residual->is_encoded = false;
    TRY(device_check_dtype(source->residual->device, source->gradient_type));
    return open_step(source->residual);
}
