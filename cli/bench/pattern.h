/* Buffer contents that make a collective's result easy to foresee: element i of a rank's input is a small
 * whole number that depends on the rank, on i and on a shift that changes from call to call. */
#ifndef CLI_BENCH_PATTERN_H
#define CLI_BENCH_PATTERN_H

#include <gradsync/core.h>

enum { PATTERN_PERIOD = 101, PATTERN_SUM = -1 };

struct pattern {
    size_t element_size;
    /* Two periods each, so that one period can be read from any start. */
    _Alignas(double) char inputs[sizeof(double) * 2 * PATTERN_PERIOD];
    _Alignas(double) char sums[sizeof(double) * 2 * PATTERN_PERIOD];
};

void pattern_init(gsync_dtype dtype, int ranks, struct pattern *pattern);

/* Writes `count` elements of the input of `rank`, from element `first` on. */
void pattern_fill(const struct pattern *pattern, int rank, size_t first, size_t count, void *buffer);

/* Whether `buffer` holds just that. For the sum of all ranks' inputs, `rank` is PATTERN_SUM. */
bool pattern_matches(const struct pattern *pattern, int rank, size_t first, size_t count, const void *buffer);

#endif
