/* What the device benchmarks share. */
#ifndef BENCH_DEVICES_MEASURE_H
#define BENCH_DEVICES_MEASURE_H

#include <gradsync.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* A compute-bound step for one element, as text for every compiler. */
#define ITERATE "float v = x[i]; for (int r = 0; r < rounds; r++) v = v * v * 0.5f + 0.25f; x[i] = v;"
#define ITERATE_KERNEL "KERNEL(iterate, GLOBAL f32 *x, i32 rounds) { FOR_EACH(i) { " ITERATE " } }"

static inline void must(gsync_status status) {
    if (status == GSYNC_OK) return;
    fprintf(stderr, "%s\n", gsync_last_error());
    exit(1);
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static inline int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, by_value);
    return values[count / 2];
}

/* Returns the seconds that the whole call took. `result` may be NULL. */
static inline double iterate(gsync_coordinator *coordinator, gsync_argument x, size_t count, int rounds,
                             const gsync_assignment *assignments, gsync_operation_result *result) {
    gsync_argument arguments[] = {x, {GSYNC_ARGUMENT_SCALAR, GSYNC_I32, .data = &rounds}};
    gsync_operation operation = {
        sizeof operation,         .count = count,      .argument_count = 2,      .arguments = arguments,
        .source = ITERATE_KERNEL, .kernel = "iterate", .complexity = 3 * rounds, .assignments = assignments};
    double start = now();
    must(gsync_coordinator_execute(coordinator, &operation, result));
    return now() - start;
}

#endif
