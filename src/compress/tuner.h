/* The autotuner of compression "auto". Every `interval` buckets of one size, the next few try dense and then
 * each compressor that allows it, three buckets each. One all-reduce then pools the times, and all ranks take
 * the fastest. */
#ifndef COMPRESS_TUNER_H
#define COMPRESS_TUNER_H

#include <gradsync/group.h>

#include "compress/compression.h"

enum { TUNER_REPEATS = 3 };

/* The buckets whose size in bytes has the same highest bit. */
struct bucket_size_class {
    int64_t buckets;                  /* since the trials began */
    int choice;                       /* among the candidates */
    double best[COMPRESSORS_MAX + 1]; /* nanoseconds an element, for each candidate */
};

struct compression_tuner {
    gsync_group *group;
    int interval, candidate_count;
    const struct compressor *candidates[COMPRESSORS_MAX + 1]; /* the first is NULL, for dense */
    struct bucket_size_class classes[64];
    double *trial; /* the entry of `best` that the current bucket is timed for, or NULL */
    size_t trial_count;
    int64_t trial_start;
};

void compression_tuner_init(struct compression_tuner *tuner, gsync_group *group, int interval);

/* Collective. `count` is not 0, and `usable` says for each row of the table whether it would shrink the
 * bucket. */
gsync_status compression_tuner_choose(struct compression_tuner *tuner, size_t count, gsync_dtype dtype,
                                      const bool *usable, const struct compressor **compressor);
void compression_tuner_done(struct compression_tuner *tuner);

#endif
