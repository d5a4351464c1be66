#include "bench/pattern.h"

#include <string.h>

#include "base/types.h"
#include "kernels/reduce.h"

enum { RANK_STRIDE = 31 };

/* Integers wrap around, as sums do: on a little-endian machine that is keeping their first bytes. */
static void store(int64_t value, gsync_dtype dtype, char *element) {
    double real = (double)value;
    if (dtype_is_float(dtype)) kernel_convert(&real, GSYNC_F64, 1, element, dtype);
    else memcpy(element, &value, dtype_size(dtype));
}

void pattern_init(gsync_dtype dtype, int ranks, struct pattern *pattern) {
    pattern->element_size = dtype_size(dtype);
    for (int i = 0; i < 2 * PATTERN_PERIOD; i++) {
        int64_t sum = 0;
        for (int rank = 0; rank < ranks; rank++) sum += (i + rank * RANK_STRIDE) % PATTERN_PERIOD;
        store(i % PATTERN_PERIOD, dtype, pattern->inputs + i * pattern->element_size);
        store(sum, dtype, pattern->sums + i * pattern->element_size);
    }
}

static const char *period_from(const struct pattern *pattern, int rank, size_t first) {
    if (rank == PATTERN_SUM) return pattern->sums + first % PATTERN_PERIOD * pattern->element_size;
    return pattern->inputs + (first + rank * RANK_STRIDE) % PATTERN_PERIOD * pattern->element_size;
}

void pattern_fill(const struct pattern *pattern, int rank, size_t first, size_t count, void *buffer) {
    const char *period = period_from(pattern, rank, first);
    size_t bytes = count * pattern->element_size, step = PATTERN_PERIOD * pattern->element_size;
    for (size_t at = 0; at < bytes; at += step)
        memcpy((char *)buffer + at, period, min_size(step, bytes - at));
}

bool pattern_matches(const struct pattern *pattern, int rank, size_t first, size_t count,
                     const void *buffer) {
    const char *period = period_from(pattern, rank, first);
    size_t bytes = count * pattern->element_size, step = PATTERN_PERIOD * pattern->element_size;
    for (size_t at = 0; at < bytes; at += step)
        if (memcmp((const char *)buffer + at, period, min_size(step, bytes - at)) != 0) return false;
    return true;
}
