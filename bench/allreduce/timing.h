/* Times a piece of work at each size on the command line:  PROGRAM [--shared] [--work NAME] BYTES...
 *
 * Before every call each rank rewrites its buffer, as a backward pass does, and the ranks meet at a
 * barrier; neither is timed. Prints "BYTES MICROSECONDS", the slowest rank's median. Every element of the
 * first and last result is checked. --shared takes buffers from the library's allocator, not malloc. */
#ifndef ALLREDUCE_TIMING_H
#define ALLREDUCE_TIMING_H

#include <stdbool.h>
#include <stddef.h>

struct trial {
    int rank, world;
    int call;
    float *values; /* `count` of them */
    float *part;   /* `part_count`, if the work is divided */
    size_t count, part_count;
};

struct work {
    const char *name;
    void (*run)(const struct trial *trial);
    void (*verify)(const struct trial *trial); /* may be NULL */
    bool divided;                              /* the count must be a multiple of the ranks */
    int repeats;                               /* how often `run` does what is to be timed */
};

/* What `rank` holds at `index` before the call: a small integer, so that sums are exact in any order. */
static inline int input_value(const struct trial *trial, int rank, size_t index) {
    return rank + trial->call % 7 + (int)(index & 1023);
}

/* The first of `works`, which ends in one without a name, is the default. Returns the exit status. */
int time_works(const struct work *works, int argc, char **argv);

#endif
