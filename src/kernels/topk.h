/* Exact selection of the largest magnitudes, without allocating. */
#ifndef KERNELS_TOPK_H
#define KERNELS_TOPK_H

#include <gradsync/core.h>

/* The result never decreases as `count` or `k` grows, so scratch for the largest call serves all. */
size_t topk_scratch_bytes(size_t count, size_t k);

/* This is gsync_topk for arguments that have been checked. `scratch` is aligned to 8 bytes. */
void kernel_topk(const void *values, size_t count, gsync_dtype dtype, size_t k, void *scratch,
                 void *out_values, int32_t *out_indices);

#endif
