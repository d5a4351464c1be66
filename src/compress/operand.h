/* The compressor reaches a gradient and its residual only through this table, so both can stay on a device
 * while only their encoded form leaves it.
 *
 * A sync works in chunks, each the `count` elements from `first` on, where `first` is a multiple of
 * BLOCK_COUNT. For each it calls encode (or select), later keep, and last decode (or scatter); calls for
 * neighbouring chunks interleave. All arrays are host memory, and valid only during the call. Indices count
 * from `first`. Below, x is the gradient as float32 plus the residual. */
#ifndef COMPRESS_SOURCE_H
#define COMPRESS_SOURCE_H

#include "kernels/codec.h"

struct entries {
    size_t count;
    int32_t *indices; /* ascending */
    float *values;
};

struct source;

struct source_calls {
    /* Writes the blocks of x; the new residual is x less what they decode to. */
    gsync_status (*encode)(const struct source *source, enum codec codec, size_t first, size_t count,
                           void *blocks);
    /* Adds to the new residual. The range is a part of a chunk. */
    gsync_status (*keep_dense)(const struct source *source, size_t first, size_t count, const float *errors);
    /* Writes the result, rounded to the gradient's type. */
    gsync_status (*decode)(const struct source *source, enum codec codec, size_t first, size_t count,
                           const void *blocks);

    /* Fills `selected`, whose count is set, with the top-k of x; the new residual is x with those zeroed.
     * `scratch` is what kernel_topk needs. */
    gsync_status (*select)(const struct source *source, size_t first, size_t count, void *scratch,
                           const struct entries *selected);
    /* Adds to the new residual, saturating at the largest finite float. A chunk may get several calls. */
    gsync_status (*keep_sparse)(const struct source *source, size_t first, const struct entries *errors);
    /* Writes the result: zero, but for the entries, which here are distinct but in no order. */
    gsync_status (*scatter)(const struct source *source, size_t first, size_t count,
                            const struct entries *result);
};

/* The first member of a larger struct. */
struct source {
    const struct source_calls *calls;
    size_t count;
    gsync_dtype dtype; /* of the gradient; a float type */
};

/* Contiguous host memory. `result` may be `gradient`, and `new_residual` may be `residual`. */
struct host_source {
    struct source source;
    const void *gradient;
    void *result;
    const float *residual;
    float *new_residual;
};

struct host_source host_source(const void *gradient, void *result, size_t count, gsync_dtype dtype,
                               const float *residual, float *new_residual);

#endif
