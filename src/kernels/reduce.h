/* Element-wise reduction and conversion on the host. Results are deterministic: every instruction set
 * gives the same bits as the scalar reference, whatever the rounding mode or flush-to-zero state of the
 * calling thread. */
#ifndef KERNELS_REDUCE_H
#define KERNELS_REDUCE_H

#include <gradsync/core.h>

#include "base/copy.h"

/* Combines `input_count` arrays along the sum tree (pairwise, split by sum_tree_split) and writes the
 * result to each of `output_count` arrays. Arrays are aligned to their element only. An output may be
 * exactly one of the inputs, if their elements have the same size. A NaN result is the type's positive
 * quiet NaN. "Wide" means dtype_wide(dtype), and so matters only for 16-bit floats. */
struct reduction {
    gsync_dtype dtype;
    gsync_op op; /* GSYNC_AVG sums */
    int divisor; /* if above 1, the result is divided by it before it is rounded; floats and 64 bits only */
    bool wide_output;
    int input_count, output_count; /* at least 1 each */
    const void *const *inputs;
    const bool *wide_inputs; /* one for each input, or NULL if none is */
    void *const *outputs;

    /* These arrays of `dtype` are prefetched for writing as the loop advances. It is only a hint; see
     * base/cache.h. */
    int claim_count;
    const void *const *claims;
};

void kernel_reduce(const struct reduction *reduction, size_t count);

/* Does the same, and in the same loop makes two copies of `count` elements each. */
void kernel_reduce_and_copy(const struct reduction *reduction, const struct copy_pair *copies, size_t count);

/* Converts between the float types, to nearest even. The arrays do not overlap. */
void kernel_convert(const void *from, gsync_dtype from_type, size_t count, void *to, gsync_dtype to_type);

/* Chooses the instruction set for the process, once: by GRADSYNC_ISA, or the best that the CPU has.
 * Fails if the CPU lacks the one named. Kernels work without this call, on the best. */
gsync_status kernels_init(void);

/* Returns "scalar", "avx2", "avx512" or "neon". */
const char *kernels_isa_name(void);

#endif
