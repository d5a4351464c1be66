/* The filter pass of top-k, which reads every element and sets a mask bit for each that may reach the
 * bound. */
#ifndef KERNELS_TEMPLATE_MARK_H
#define KERNELS_TEMPLATE_MARK_H

#include "kernels/template/vector.h"

/* Prefetching this far ahead keeps the memory busy while the caller works through the masks. */
enum { MARK_PREFETCH_BYTES = 2048 };

INLINE ints load_magnitudes(const char *address, bool half) {
    if (half) {
        halves narrow;
        LOAD(narrow, address);
        return (ints)widen_words(narrow) & INT16_MAX;
    }
    ints wide;
    LOAD(wide, address);
    return wide & INT32_MAX;
}

INLINE void mark_words(const char *array, bool half, size_t mark_count, int32_t bound, uint64_t *marks) {
    size_t size = half ? sizeof(uint16_t) : sizeof(uint32_t);
    for (size_t m = 0; m < mark_count; m++, array += MARK_COUNT * size) {
        for (size_t line = 0; line < MARK_COUNT * size; line += CACHE_LINE)
            __builtin_prefetch(array + line + MARK_PREFETCH_BYTES);
        uint64_t bits = 0;
#pragma GCC unroll 8
        for (size_t i = 0; i < MARK_COUNT; i += LANES)
            bits |= (uint64_t)lanes_above(load_magnitudes(array + i * size, half), bound) << i;
        marks[m] = bits;
    }
}

static void mark(const void *array, bool half, size_t mark_count, uint32_t least, uint64_t *marks) {
    if (half) mark_words(array, true, mark_count, (int32_t)least - 1, marks);
    else mark_words(array, false, mark_count, (int32_t)least - 1, marks);
}

#endif
