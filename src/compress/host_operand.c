/* An operand in host memory. Each call works tile by tile, so that intermediate values stay cached. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/types.h"
#include "compress/operand.h"
#include "kernels/reduce.h"
#include "kernels/topk.h"

enum { TILE_COUNT = 4 * BLOCK_COUNT };

static float *floats_at(gsync_memory floats, size_t index) { return (float *)memory_pointer(floats) + index; }

static char *result_at(const struct compression_operand *operand, size_t index) {
    return (char *)memory_pointer(operand->result) + index * dtype_size(operand->dtype);
}

/* Writes values + floats to `sum`. `dtype` is the type of `values`, and is not f64. */
static void add_floats(const void *values, gsync_dtype dtype, const float *floats, size_t count, float *sum) {
    struct reduction reduction = {.dtype = dtype, .wide_output = true, .input_count = 2, .output_count = 1};
    reduction.inputs = (const void *[]){values, floats};
    reduction.wide_inputs = (const bool[]){false, true};
    reduction.outputs = (void *[]){sum};
    kernel_reduce(&reduction, count);
}

/* Writes the corrected gradient, gradient + residual, to `sum`. */
static void correct(const struct compression_operand *operand, size_t first, size_t count, float *sum) {
    const char *gradient =
        (const char *)memory_pointer(operand->gradient) + first * dtype_size(operand->dtype);
    const float *residual = floats_at(operand->old_residual, first);
    if (operand->dtype != GSYNC_F64) {
        add_floats(gradient, operand->dtype, residual, count, sum);
        return;
    }
    for (size_t at = 0; at < count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, count - at);
        _Alignas(CACHE_LINE) float tile[TILE_COUNT];
        kernel_convert(gradient + at * sizeof(double), GSYNC_F64, length, tile, GSYNC_F32);
        add_floats(tile, GSYNC_F32, residual + at, length, sum + at);
    }
}

static gsync_status encode(const struct compression_operand *operand, const struct compressor *compressor,
                           size_t first, size_t count, void *blocks) {
    const struct block_kernels *kernels = block_kernels(compressor->block.format);
    for (size_t at = 0; at < count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, count - at), padded = round_up(length, BLOCK_COUNT);
        _Alignas(CACHE_LINE) float tile[TILE_COUNT];
        correct(operand, first + at, length, tile);
        memset(tile + length, 0, (padded - length) * sizeof *tile);
        float *errors = floats_at(operand->new_residual, first + at);
        kernels->encode(tile, padded / BLOCK_COUNT, 1, (char *)blocks + encoded_bytes(compressor, at),
                        length == padded ? errors : tile);
        if (length != padded) memcpy(errors, tile, length * sizeof *tile);
    }
    return GSYNC_OK;
}

static gsync_status keep_dense(const struct compression_operand *operand, size_t first, size_t count,
                               const float *errors) {
    float *residual = floats_at(operand->new_residual, first);
    add_floats(residual, GSYNC_F32, errors, count, residual);
    return GSYNC_OK;
}

static gsync_status decode(const struct compression_operand *operand, const struct compressor *compressor,
                           size_t first, size_t count, const void *blocks) {
    const struct block_kernels *kernels = block_kernels(compressor->block.format);
    size_t at = operand->dtype == GSYNC_F32 ? count - count % BLOCK_COUNT : 0;
    if (at > 0) kernels->decode(blocks, at / BLOCK_COUNT, false, (float *)result_at(operand, first));
    for (; at < count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, count - at);
        _Alignas(CACHE_LINE) float tile[TILE_COUNT];
        kernels->decode((const char *)blocks + encoded_bytes(compressor, at), divide_up(length, BLOCK_COUNT),
                        false, tile);
        kernel_convert(tile, GSYNC_F32, length, result_at(operand, first + at), operand->dtype);
    }
    return GSYNC_OK;
}

static gsync_status select_largest(const struct compression_operand *operand, size_t first, size_t count,
                                   void *scratch, const struct sparse_vector *selected) {
    float *sum = floats_at(operand->new_residual, first);
    correct(operand, first, count, sum);
    kernel_topk(sum, count, GSYNC_F32, selected->count, scratch, selected->values, selected->indices);
    for (size_t i = 0; i < selected->count; i++) sum[selected->indices[i]] = 0;
    return GSYNC_OK;
}

static gsync_status keep_sparse(const struct compression_operand *operand, size_t first,
                                const struct sparse_vector *errors) {
    float *residual = floats_at(operand->new_residual, first);
    for (size_t i = 0; i < errors->count; i++) {
        float sum = residual[errors->indices[i]] + errors->values[i];
        residual[errors->indices[i]] = fabsf(sum) > FLT_MAX ? copysignf(FLT_MAX, sum) : sum;
    }
    return GSYNC_OK;
}

static gsync_status scatter(const struct compression_operand *operand, size_t first, size_t count,
                            const struct sparse_vector *result) {
    size_t size = dtype_size(operand->dtype);
    char *chunk = memset(result_at(operand, first), 0, count * size);
    for (size_t at = 0; at < result->count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, result->count - at);
        double tile[TILE_COUNT];
        kernel_convert(result->values + at, GSYNC_F32, length, tile, operand->dtype);
        for (size_t i = 0; i < length; i++) {
            char *to = chunk + result->indices[at + i] * size, *from = (char *)tile + i * size;
            if (size == sizeof(float)) memcpy(to, from, sizeof(float));
            else memcpy(to, from, size);
        }
    }
    return GSYNC_OK;
}

const struct operand_calls HOST_OPERAND_CALLS = {encode,         keep_dense,  decode,
                                                 select_largest, keep_sparse, scatter};
