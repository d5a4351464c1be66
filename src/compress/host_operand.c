/* A gradient in host memory. Work goes by tiles, so that the steps of one pass meet in the cache. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/types.h"
#include "compress/source.h"
#include "kernels/reduce.h"
#include "kernels/topk.h"

enum { TILE_COUNT = 4 * BLOCK_COUNT };

static const struct host_source *host_of(const struct source *source) {
    return (const struct host_source *)source;
}

static char *result_at(const struct source *source, size_t index) {
    return (char *)host_of(source)->result + index * dtype_size(source->dtype);
}

/* `dtype` is that of `values`, and not f64. */
static void add_floats(const void *values, gsync_dtype dtype, const float *floats, size_t count, float *sum) {
    struct reduction reduction = {.dtype = dtype, .wide_output = true, .input_count = 2, .output_count = 1};
    reduction.inputs = (const void *[]){values, floats};
    reduction.wide_inputs = (const bool[]){false, true};
    reduction.outputs = (void *[]){sum};
    kernel_reduce(&reduction, count);
}

/* sum = gradient + residual. */
static void correct(const struct source *source, size_t first, size_t count, float *sum) {
    const char *gradient = (const char *)host_of(source)->gradient + first * dtype_size(source->dtype);
    const float *residual = host_of(source)->residual + first;
    if (source->dtype != GSYNC_F64) {
        add_floats(gradient, source->dtype, residual, count, sum);
        return;
    }
    for (size_t at = 0; at < count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, count - at);
        _Alignas(CACHE_LINE) float tile[TILE_COUNT];
        kernel_convert(gradient + at * sizeof(double), GSYNC_F64, length, tile, GSYNC_F32);
        add_floats(tile, GSYNC_F32, residual + at, length, sum + at);
    }
}

static gsync_status encode(const struct source *source, enum codec codec, size_t first, size_t count,
                           void *blocks) {
    for (size_t at = 0; at < count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, count - at), padded = round_up(length, BLOCK_COUNT);
        _Alignas(CACHE_LINE) float tile[TILE_COUNT];
        correct(source, first + at, length, tile);
        memset(tile + length, 0, (padded - length) * sizeof *tile);
        float *errors = host_of(source)->new_residual + first + at;
        kernel_encode(codec, tile, padded / BLOCK_COUNT, 1, (char *)blocks + encoded_bytes(codec, at),
                      length == padded ? errors : tile);
        if (length != padded) memcpy(errors, tile, length * sizeof *tile);
    }
    return GSYNC_OK;
}

static gsync_status keep_dense(const struct source *source, size_t first, size_t count, const float *errors) {
    float *residual = host_of(source)->new_residual + first;
    add_floats(residual, GSYNC_F32, errors, count, residual);
    return GSYNC_OK;
}

static gsync_status decode(const struct source *source, enum codec codec, size_t first, size_t count,
                           const void *blocks) {
    size_t at = source->dtype == GSYNC_F32 ? count - count % BLOCK_COUNT : 0;
    if (at > 0) kernel_decode(codec, blocks, at / BLOCK_COUNT, false, (float *)result_at(source, first));
    for (; at < count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, count - at);
        _Alignas(CACHE_LINE) float tile[TILE_COUNT];
        kernel_decode(codec, (const char *)blocks + encoded_bytes(codec, at), divide_up(length, BLOCK_COUNT),
                      false, tile);
        kernel_convert(tile, GSYNC_F32, length, result_at(source, first + at), source->dtype);
    }
    return GSYNC_OK;
}

static gsync_status select_largest(const struct source *source, size_t first, size_t count, void *scratch,
                                   const struct entries *selected) {
    float *sum = host_of(source)->new_residual + first;
    correct(source, first, count, sum);
    kernel_topk(sum, count, GSYNC_F32, selected->count, scratch, selected->values, selected->indices);
    for (size_t i = 0; i < selected->count; i++) sum[selected->indices[i]] = 0;
    return GSYNC_OK;
}

static gsync_status keep_sparse(const struct source *source, size_t first, const struct entries *errors) {
    float *residual = host_of(source)->new_residual + first;
    for (size_t i = 0; i < errors->count; i++) {
        float sum = residual[errors->indices[i]] + errors->values[i];
        residual[errors->indices[i]] = fabsf(sum) > FLT_MAX ? copysignf(FLT_MAX, sum) : sum;
    }
    return GSYNC_OK;
}

static gsync_status scatter(const struct source *source, size_t first, size_t count,
                            const struct entries *result) {
    size_t size = dtype_size(source->dtype);
    char *chunk = memset(result_at(source, first), 0, count * size);
    for (size_t at = 0; at < result->count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, result->count - at);
        double tile[TILE_COUNT];
        kernel_convert(result->values + at, GSYNC_F32, length, tile, source->dtype);
        for (size_t i = 0; i < length; i++) {
            char *to = chunk + result->indices[at + i] * size, *from = (char *)tile + i * size;
            if (size == sizeof(float)) memcpy(to, from, sizeof(float));
            else memcpy(to, from, size);
        }
    }
    return GSYNC_OK;
}

struct host_source host_source(const void *gradient, void *result, size_t count, gsync_dtype dtype,
                               const float *residual, float *new_residual) {
    static const struct source_calls CALLS = {encode,         keep_dense,  decode,
                                              select_largest, keep_sparse, scatter};
    return (struct host_source){{&CALLS, count, dtype}, gradient, result, residual, new_residual};
}
