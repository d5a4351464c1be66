/* The automatic mode. Every so often, buckets of each size try dense, bf16 and int8 in turn; the ranks then
 * pool their times and take the fastest. Top-k is never tried, since it changes how training converges. */
#ifndef COMPRESS_TUNER_H
#define COMPRESS_TUNER_H

#include <gradsync/group.h>

#include "kernels/codec.h"

enum { TUNER_CODECS = CODEC_INT8 + 1, TUNER_REPEATS = 3, TUNER_TRIALS = TUNER_REPEATS * TUNER_CODECS };

/* Buckets whose bytes have the same power of two. */
struct size_class {
    int turn; /* buckets since the trials began */
    enum codec choice;
    double best[TUNER_CODECS]; /* nanoseconds an element */
};

/* Starts zeroed, but for the first two fields. */
struct tuner {
    gsync_group *group;
    int interval; /* buckets between two rounds of trials */
    struct size_class classes[64];
    double *trial; /* where the time of the bucket under way counts, or NULL */
    size_t trial_count;
    int64_t trial_start;
};

/* Collective. `count` is not 0, and `usable` tells by codec which would shrink the bucket. */
gsync_status tuner_choose(struct tuner *tuner, size_t count, gsync_dtype dtype,
                          const bool usable[TUNER_CODECS], enum codec *codec);
void tuner_done(struct tuner *tuner);

#endif
