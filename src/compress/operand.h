/* The operand of a compressed all-reduce: a bucket's gradient, its residual and the place for its result. A
 * protocol reaches them only through the calls below, so they can stay on a device while only their
 * compressed form crosses to the host.
 *
 * The protocol works in chunks. A chunk is the `count` elements from `first` on, where `first` is a multiple
 * of BLOCK_COUNT. For each chunk the protocol calls encode (or select), later keep, and last decode (or
 * scatter), and the calls for neighbouring chunks interleave. All arrays are host memory that is valid only
 * during the call, and indices count from `first`. Below, x is the corrected gradient: the gradient as
 * float32 plus the residual. */
#ifndef COMPRESS_OPERAND_H
#define COMPRESS_OPERAND_H

#include "compress/compression.h"
#include "device/device.h"

/* A sparse vector in coordinate form. */
struct sparse_vector {
    size_t count;
    int32_t *indices; /* ascending */
    float *values;
};

struct compression_operand;

struct operand_calls {
    /* Encodes x. The new residual is x minus what the blocks decode to. */
    gsync_status (*encode)(const struct compression_operand *operand, const struct compressor *compressor,
                           size_t first, size_t count, void *blocks);
    /* Adds `errors` to the new residual. The range lies within one chunk. */
    gsync_status (*keep_dense)(const struct compression_operand *operand, size_t first, size_t count,
                               const float *errors);
    /* Writes the result, rounded to the gradient's type. */
    gsync_status (*decode)(const struct compression_operand *operand, const struct compressor *compressor,
                           size_t first, size_t count, const void *blocks);

    /* Fills `selected`, whose count is set, with the top-k of x; the new residual is x with those zeroed.
     * `scratch` is what kernel_topk needs. */
    gsync_status (*select)(const struct compression_operand *operand, size_t first, size_t count,
                           void *scratch, const struct sparse_vector *selected);
    /* Adds to the new residual, saturating at the largest finite float. A chunk may get several calls. */
    gsync_status (*keep_sparse)(const struct compression_operand *operand, size_t first,
                                const struct sparse_vector *errors);
    /* Writes a result that is zero except for `result`, whose indices are distinct but in no order. */
    gsync_status (*scatter)(const struct compression_operand *operand, size_t first, size_t count,
                            const struct sparse_vector *result);
};

struct compression_operand {
    gsync_memory gradient, result;    /* contiguous; they may be the same */
    size_t count, position;           /* `position` is the index of the first element in the residual */
    gsync_dtype dtype, gradient_type; /* of the result and of the gradient, which on a device may be wider */

    /* The residual's `open` sets the rest. */
    const struct operand_calls *calls;
    struct residual *residual;
    gsync_memory old_residual, new_residual;
};

extern const struct operand_calls HOST_OPERAND_CALLS;

#endif
