/* Exact selection of the largest magnitudes, without allocating. */
#ifndef KERNELS_TOPK_H
#define KERNELS_TOPK_H

#include <gradsync/core.h>

/* Never falls as `count` or `k` grows. */
size_t topk_scratch_bytes(size_t count, size_t k);

/* gsync_topk on checked arguments. `scratch` is aligned to 8 bytes. */
void kernel_topk(const void *values, size_t count, gsync_dtype dtype, size_t k, void *scratch,
                 void *out_values, int32_t *out_indices);

#endif
