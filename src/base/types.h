/* Element types, operations and small arithmetic that every layer needs. */
#ifndef BASE_TYPES_H
#define BASE_TYPES_H

#include <gradsync/core.h>

#define COUNT_OF(array) (sizeof(array) / sizeof(array)[0])

enum { DTYPE_COUNT = GSYNC_U64 + 1, OP_COUNT = GSYNC_BXOR + 1, CACHE_LINE = 64 };

static inline bool dtype_is_valid(gsync_dtype dtype) { return (unsigned)dtype < DTYPE_COUNT; }
static inline bool dtype_is_float(gsync_dtype dtype) { return dtype <= GSYNC_BF16; }
static inline bool dtype_is_half(gsync_dtype dtype) { return dtype == GSYNC_F16 || dtype == GSYNC_BF16; }

/* `dtype` must be valid. */
static inline size_t dtype_size(gsync_dtype dtype) {
    static const uint8_t sizes[DTYPE_COUNT] = {4, 8, 2, 2, 1, 1, 2, 2, 4, 4, 8, 8};
    return sizes[dtype];
}

/* The type that partial sums are kept in. */
static inline gsync_dtype dtype_wide(gsync_dtype dtype) { return dtype_is_half(dtype) ? GSYNC_F32 : dtype; }

/* Returns whether this is a mean of integers that must be widened first, since their sum may not fit their
 * type. */
static inline bool is_narrow_mean(gsync_dtype dtype, gsync_op op) {
    return op == GSYNC_AVG && !dtype_is_float(dtype) && dtype_size(dtype) < sizeof(int64_t);
}

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t divide_up(size_t value, size_t unit) { return value / unit + (value % unit != 0); }
static inline size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }

/* A run of elements. */
struct range {
    size_t start, count;
};

/* The at most `length` elements of `range` that begin `offset` into it. */
static inline struct range range_clip(struct range range, size_t offset, size_t length) {
    size_t skipped = min_size(offset, range.count);
    return (struct range){range.start + skipped, min_size(length, range.count - skipped)};
}

/* The sum tree splits `count` > 1 operands at the largest power of two below `count`. Five operands are thus
 * summed as ((0 + 1) + (2 + 3)) + 4. This fixed order is what makes every reduction deterministic. */
static inline int sum_tree_split(int count) { return 1 << (31 - __builtin_clz((unsigned)count - 1)); }

#endif
