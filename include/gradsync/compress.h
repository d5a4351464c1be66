/* Top-k selection. Compressed syncs are a setting of the reducer.
 *
 * Both calls are local and take the float types. Arrays are aligned to their element, may be NULL where
 * they hold none, and must not overlap. `count` is at most INT32_MAX, and `k` at most `count`. */
#ifndef GRADSYNC_COMPRESS_H
#define GRADSYNC_COMPRESS_H

#include "core.h"

/* Writes the `k` values of largest magnitude, bit for bit, and their indices, ascending by index. Ties go
 * to the lower index, and every NaN counts as larger than infinity. It is exact and takes linear time on any
 * input. It borrows about 24 bytes for each of the `k`, and fails with GSYNC_ERR_MEMORY without them. */
GSYNC_API gsync_status gsync_topk(const void *values, size_t count, gsync_dtype dtype, size_t k,
                                  void *out_values, int32_t *out_indices);

/* The inverse: writes `count` elements that are zero but for the `k` values at their indices. The indices
 * must ascend and lie below `count`; if not, the error names the first that is wrong. */
GSYNC_API gsync_status gsync_topk_expand(const void *values, const int32_t *indices, size_t k,
                                         gsync_dtype dtype, size_t count, void *out);

#endif
