/* The residual and the operand on a device. Only compressed data crosses to the host. A bucket is encoded
 * whole and uploads are only queued, so a block compressor waits for the device once for each bucket. */
#include "compress/device.h"

#include <stdlib.h>
#include <string.h>

#include "compress/residual.h"

#define LAUNCH(residual, name, elements, ...)                                   \
    builtin_launch((residual)->device, (residual)->queue, &COMPRESSION_KERNELS, \
                   (gsync_launch){.kernel = name, .count = elements, __VA_ARGS__})

static gsync_memory float_at(gsync_memory memory, size_t index) {
    return memory_at(memory, index * sizeof(float));
}

struct device_residual {
    struct residual calls;
    gsync_device *device;
    gsync_queue *queue;
    size_t count;
    gsync_memory committed, next;    /* a step writes to `next`, which starts as a copy of `kept` */
    struct device_selection staging; /* compressed data on its way to or from the host */
    bool is_open, is_zero; /* whether this step has made that copy, and whether `kept` is all zeros */
    bool can_revert;       /* `next` still holds what the last commit replaced */

    /* Pinned host memory. */
    char *encoded, *upload;
    size_t upload_bytes, upload_used;
    bool is_encoded; /* whether `encoded` holds the open operand */
};

static struct device_residual *self_of(struct residual *base) { return (struct device_residual *)base; }

static void destroy(struct residual *base) {
    struct device_residual *residual = self_of(base);
    gsync_device_free(residual->device, residual->committed.handle);
    gsync_device_free(residual->device, residual->next.handle);
    gsync_device_free(residual->device, residual->upload);
    device_selection_destroy(&residual->staging);
    free(residual);
}

/* Copying the whole residual takes a device little time beside the rest of a step, so it does not track pages
 * as the host does. */
static gsync_status open_step(struct device_residual *residual) {
    if (residual->is_open) return GSYNC_OK;
    TRY(gsync_device_copy(residual->device, residual->queue, residual->next, residual->device,
                          residual->committed, residual->count * sizeof(float)));
    residual->is_open = true;
    return GSYNC_OK;
}

static gsync_status flush(struct residual *base, const struct compression_operand *operand, bool *flushed) {
    struct device_residual *residual = self_of(base);
    *flushed = !residual->is_zero;
    if (!*flushed) return GSYNC_OK;
    TRY(open_step(residual));
    gsync_memory left = float_at(residual->next, operand->position);
    return LAUNCH(residual, "flush", operand->count,
                  ARGUMENTS(&left, &operand->gradient, &operand->dtype, &operand->result));
}

static void swap_copies(struct device_residual *residual) {
    gsync_memory old = residual->committed;
    residual->committed = residual->next;
    residual->next = old;
    residual->is_zero = false;
}

static void end_step(struct residual *base, bool commit) {
    struct device_residual *residual = self_of(base);
    residual->can_revert = residual->is_open && commit;
    if (residual->can_revert) swap_copies(residual);
    residual->is_open = false;
}

static void revert(struct residual *base) {
    struct device_residual *residual = self_of(base);
    if (residual->can_revert) swap_copies(residual);
    residual->can_revert = false;
}

static gsync_status read_values(struct residual *base, size_t first, size_t count, void *values) {
    struct device_residual *residual = self_of(base);
    return device_read_now(residual->device, residual->queue, values, float_at(residual->committed, first),
                           count * sizeof(float));
}

static gsync_status clear(struct residual *base) {
    struct device_residual *residual = self_of(base);
    residual->is_zero = true;
    residual->can_revert = false;
    return gsync_device_zero(residual->device, residual->queue, residual->committed,
                             residual->count * sizeof(float));
}

static gsync_status add(struct residual *base, size_t first, size_t count, const void *values) {
    struct device_residual *residual = self_of(base);
    gsync_memory committed = float_at(residual->committed, first);
    residual->is_zero = residual->can_revert = false;
    TRY(device_write_now(residual->device, residual->queue, residual->next, values, count * sizeof(float)));
    return LAUNCH(residual, "restore", count, ARGUMENTS(&committed, &residual->next));
}

static gsync_memory gradient_at(const struct compression_operand *operand, size_t first) {
    return memory_at(operand->gradient, first * dtype_size(operand->gradient_type));
}

static gsync_memory result_at(const struct compression_operand *operand, size_t first) {
    return memory_at(operand->result, first * dtype_size(operand->dtype));
}

/* Queues a copy to the device. The data waits in pinned memory, which is reused only once the queue has
 * drained. */
static gsync_status upload(struct device_residual *state, gsync_memory to, const void *from, size_t bytes) {
    if (bytes == 0) return GSYNC_OK;
    if (bytes > state->upload_bytes - state->upload_used) {
        TRY(gsync_queue_synchronize(state->device, state->queue));
        state->upload_used = 0;
    }
    void *pinned = memcpy(state->upload + state->upload_used, from, bytes);
    state->upload_used += bytes;
    return gsync_device_write(state->device, state->queue, to, pinned, bytes);
}

static gsync_status upload_sparse(struct device_residual *state, const struct sparse_vector *sparse) {
    TRY(upload(state, state->staging.values, sparse->values, sparse->count * sizeof *sparse->values));
    return upload(state, state->staging.indices, sparse->indices, sparse->count * sizeof *sparse->indices);
}

static gsync_status encode_bucket(const struct compression_operand *operand,
                                  const struct compressor *compressor) {
    struct device_residual *state = self_of(operand->residual);
    struct geometry grid;
    TRY(device_geometry(state->device, operand->count, 1, compressor->block.shared_per_thread, &grid));
    TRY(LAUNCH(state, compressor->block.device_encode, operand->count, .grid_size = grid.grid_size,
               .block_size = grid.block_size, .shared_bytes = grid.shared_bytes,
               ARGUMENTS(&operand->new_residual, &operand->gradient, &operand->gradient_type,
                         &state->staging.values)));
    TRY(device_read_now(state->device, state->queue, state->encoded, state->staging.values,
                        encoded_bytes(compressor, operand->count)));
    state->upload_used = 0;
    state->is_encoded = true;
    return GSYNC_OK;
}

static gsync_status encode(const struct compression_operand *operand, const struct compressor *compressor,
                           size_t first, size_t count, void *blocks) {
    const struct device_residual *state = self_of(operand->residual);
    if (!state->is_encoded) TRY(encode_bucket(operand, compressor));
    memcpy(blocks, state->encoded + encoded_bytes(compressor, first), encoded_bytes(compressor, count));
    return GSYNC_OK;
}

static gsync_status keep_dense(const struct compression_operand *operand, size_t first, size_t count,
                               const float *errors) {
    struct device_residual *state = self_of(operand->residual);
    gsync_memory to = float_at(operand->new_residual, first);
    TRY(upload(state, state->staging.values, errors, count * sizeof *errors));
    return LAUNCH(state, "keep", count,
                  ARGUMENTS(&to, &state->staging.values, &state->staging.indices, &(uint32_t){false}));
}

static gsync_status decode(const struct compression_operand *operand, const struct compressor *compressor,
                           size_t first, size_t count, const void *blocks) {
    struct device_residual *state = self_of(operand->residual);
    gsync_memory to = result_at(operand, first);
    TRY(upload(state, state->staging.values, blocks, encoded_bytes(compressor, count)));
    return LAUNCH(state, compressor->block.device_decode, count,
                  ARGUMENTS(&to, &operand->dtype, &state->staging.values));
}

static gsync_status select_largest(const struct compression_operand *operand, size_t first, size_t count,
                                   void *scratch, const struct sparse_vector *selected) {
    (void)scratch;
    struct device_residual *state = self_of(operand->residual);
    gsync_memory sum = float_at(operand->new_residual, first), gradient = gradient_at(operand, first);
    TRY(LAUNCH(state, "correct", count, ARGUMENTS(&sum, &gradient, &operand->gradient_type)));
    return device_topk(&state->staging, state->queue, sum, count, GSYNC_F32, selected->count, true,
                       selected->values, selected->indices);
}

static gsync_status keep_sparse(const struct compression_operand *operand, size_t first,
                                const struct sparse_vector *errors) {
    if (errors->count == 0) return GSYNC_OK;
    struct device_residual *state = self_of(operand->residual);
    gsync_memory to = float_at(operand->new_residual, first);
    TRY(upload_sparse(state, errors));
    return LAUNCH(state, "keep", errors->count,
                  ARGUMENTS(&to, &state->staging.values, &state->staging.indices, &(uint32_t){true}));
}

static gsync_status scatter(const struct compression_operand *operand, size_t first, size_t count,
                            const struct sparse_vector *result) {
    struct device_residual *state = self_of(operand->residual);
    gsync_memory to = result_at(operand, first);
    TRY(gsync_device_zero(state->device, state->queue, to, count * dtype_size(operand->dtype)));
    TRY(upload_sparse(state, result));
    return LAUNCH(state, "scatter", result->count,
                  ARGUMENTS(&to, &operand->dtype, &state->staging.values, &state->staging.indices));
}

static gsync_status open_operand(struct residual *base, struct compression_operand *operand) {
    static const struct operand_calls CALLS = {encode,         keep_dense,  decode,
                                               select_largest, keep_sparse, scatter};
    struct device_residual *residual = self_of(base);
    operand->calls = &CALLS;
    operand->residual = base;
    operand->old_residual = operand->new_residual = float_at(residual->next, operand->position);
    residual->is_encoded = false;
    TRY(device_check_dtype(residual->device, operand->gradient_type));
    return open_step(residual);
}

gsync_status residual_create_device(gsync_device *device, gsync_queue *queue, size_t count,
                                    size_t bucket_count, struct residual **residual) {
    struct device_residual *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("a reducer");
    *made =
        (struct device_residual){{open_operand, flush, end_step, revert, read_values, clear, add, destroy},
                                 device,
                                 queue,
                                 .count = count};
    *residual = &made->calls;
    TRY(gsync_device_alloc(device, count * sizeof(float), &made->committed));
    TRY(gsync_device_alloc(device, count * sizeof(float), &made->next));
    TRY(device_selection_create(device, round_up(bucket_count, BLOCK_COUNT), &made->staging));
    made->upload_bytes = round_up(bucket_count, BLOCK_COUNT) * sizeof(float);
    size_t most_encoded = 0;
    FOR_EACH_COMPRESSOR(row) most_encoded = max_size(most_encoded, encoded_bytes(row, bucket_count));
    void *pinned;
    TRY(gsync_device_alloc_pinned(device, made->upload_bytes + most_encoded, &pinned));
    made->upload = pinned;
    made->encoded = made->upload + made->upload_bytes;
    return clear(*residual);
}
