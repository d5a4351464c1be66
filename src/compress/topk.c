/* The public top-k calls, which check their arguments and run the kernel of kernels/topk.h. */
#include <gradsync/compress.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"
#include "compress/compression.h"
#include "kernels/reduce.h"
#include "kernels/topk.h"

struct topk_array {
    const char *name;
    const void *start;
    size_t count, size;
};

enum { ARRAY_COUNT = 3 };

static gsync_status check_counts(size_t count, gsync_dtype dtype, size_t k) {
    if (!dtype_is_valid(dtype) || !dtype_is_float(dtype))
        return FAIL(GSYNC_ERR_ARGUMENT, "topk: dtype is %s: expected f16, bf16, f32 or f64",
                    gsync_dtype_name(dtype));
    if (count > INT32_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "topk: count is %zu, but int32 indices allow at most %d", count,
                    INT32_MAX);
    if (k > count) return FAIL(GSYNC_ERR_ARGUMENT, "topk: k is %zu, above the count of %zu", k, count);
    return GSYNC_OK;
}

static bool overlap(const struct topk_array *a, const struct topk_array *b) {
    uintptr_t a_start = (uintptr_t)a->start, b_start = (uintptr_t)b->start;
    return a->count && b->count && a_start < b_start + b->count * b->size &&
           b_start < a_start + a->count * a->size;
}

static gsync_status check_arrays(const struct topk_array arrays[ARRAY_COUNT]) {
    for (const struct topk_array *array = arrays; array < arrays + ARRAY_COUNT; array++) {
        if (array->count && !array->start) return FAIL(GSYNC_ERR_ARGUMENT, "topk: %s is NULL", array->name);
        if (array->count && (uintptr_t)array->start % array->size)
            return FAIL(GSYNC_ERR_ARGUMENT, "topk: %s is not aligned to %zu bytes", array->name, array->size);
        for (const struct topk_array *other = arrays; other < array; other++)
            if (overlap(array, other))
                return FAIL(GSYNC_ERR_ARGUMENT, "topk: %s overlaps %s", array->name, other->name);
    }
    return GSYNC_OK;
}

gsync_status topk_check(const void *values, size_t count, gsync_dtype dtype, size_t k, const void *out_values,
                        const int32_t *out_indices) {
    TRY(check_counts(count, dtype, k));
    return check_arrays((struct topk_array[]){{"values", values, count, dtype_size(dtype)},
                                              {"out_values", out_values, k, dtype_size(dtype)},
                                              {"out_indices", out_indices, k, sizeof(int32_t)}});
}

gsync_status gsync_topk(const void *values, size_t count, gsync_dtype dtype, size_t k, void *out_values,
                        int32_t *out_indices) {
    TRY(topk_check(values, count, dtype, k, out_values, out_indices));
    TRY(kernels_init());
    void *scratch = malloc(topk_scratch_bytes(count, k));
    if (!scratch) return FAIL_MEMORY("the candidates of top-k");
    kernel_topk(values, count, dtype, k, scratch, out_values, out_indices);
    free(scratch);
    return GSYNC_OK;
}

static gsync_status check_indices(const int32_t *indices, size_t k, size_t count) {
    for (size_t i = 0; i < k; i++) {
        if (indices[i] < 0 || (size_t)indices[i] >= count)
            return FAIL(GSYNC_ERR_ARGUMENT,
                        "topk: indices[%zu] is %" PRId32 ", out of range for a count of %zu", i, indices[i],
                        count);
        if (i > 0 && indices[i] <= indices[i - 1])
            return FAIL(GSYNC_ERR_ARGUMENT,
                        "topk: indices[%zu] is %" PRId32 ", after %" PRId32 ": they must ascend", i,
                        indices[i], indices[i - 1]);
    }
    return GSYNC_OK;
}

gsync_status gsync_topk_expand(const void *values, const int32_t *indices, size_t k, gsync_dtype dtype,
                               size_t count, void *out) {
    TRY(check_counts(count, dtype, k));
    size_t size = dtype_size(dtype);
    TRY(check_arrays((struct topk_array[]){
        {"values", values, k, size}, {"indices", indices, k, sizeof(int32_t)}, {"out", out, count, size}}));
    TRY(check_indices(indices, k, count));
    if (count > 0) memset(out, 0, count * size);
    for (size_t i = 0; i < k; i++)
        memcpy((char *)out + indices[i] * size, (const char *)values + i * size, size);
    return GSYNC_OK;
}
