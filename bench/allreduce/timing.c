#include "timing.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "library.h"

enum { WARMUP = 3, MIN_CALLS = 9, MAX_CALLS = 4000 };
static const double BUDGET_US = 250e3;

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double timed_call(const struct work *work, struct trial trial, int call, bool verify) {
    trial.call = call;
    for (size_t i = 0; i < trial.count; i++) trial.values[i] = (float)input_value(&trial, trial.rank, i);
    library_barrier();
    double begin = now_us();
    work->run(&trial);
    double spent = now_us() - begin;
    if (verify && work->verify) work->verify(&trial);
    return spent;
}

static double median_us(const struct work *work, struct trial trial) {
    static double times[MAX_CALLS];
    double cost = 0;
    for (int call = 0; call < WARMUP; call++) cost = timed_call(work, trial, call, call == 0);
    double fit = BUDGET_US / library_largest(cost);
    int calls = fit < MIN_CALLS ? MIN_CALLS : fit > MAX_CALLS ? MAX_CALLS : (int)fit;
    for (int call = 0; call < calls; call++) times[call] = timed_call(work, trial, call, call == calls - 1);
    qsort(times, (size_t)calls, sizeof *times, ascending);
    return library_largest(times[calls / 2]) / work->repeats;
}

static float *allocate(size_t count, bool shared) {
    size_t bytes = (count ? count : 1) * sizeof(float);
    float *values = shared ? library_alloc(bytes) : malloc(bytes);
    if (!values) errx(1, "out of memory for %zu bytes", bytes);
    return values;
}

static double time_size(const struct work *work, struct trial trial, size_t bytes, bool shared) {
    trial.count = bytes / sizeof(float);
    if (work->divided) {
        trial.part_count = (trial.count + trial.world - 1) / trial.world;
        trial.count = trial.part_count * trial.world;
    }
    trial.values = allocate(trial.count, shared);
    trial.part = allocate(trial.part_count, shared);
    double us = median_us(work, trial);
    void (*release)(void *) = shared ? library_free : free;
    release(trial.part);
    release(trial.values);
    return us;
}

static const struct work *find_work(const struct work *works, const char *name) {
    for (; works->name; works++)
        if (strcmp(works->name, name) == 0) return works;
    errx(2, "there is no work called %s", name);
}

int time_works(const struct work *works, int argc, char **argv) {
    const struct work *work = works;
    bool shared = false;
    struct trial trial = {0};
    library_start(&trial.rank, &trial.world);
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--shared") == 0) {
            shared = true;
        } else if (strcmp(argv[i], "--work") == 0 && i + 1 < argc) {
            work = find_work(works, argv[++i]);
        } else {
            char *end;
            size_t bytes = strtoull(argv[i], &end, 10);
            if (*end) errx(2, "expected [--shared] [--work NAME] BYTES..., not %s", argv[i]);
            double us = time_size(work, trial, bytes, shared);
            if (trial.rank == 0) printf("%zu %.3f\n", bytes, us);
        }
    }
    fflush(stdout);
    library_stop();
    return 0;
}
