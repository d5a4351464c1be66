/* An autotuner chooses the fastest of a few candidates by timing them on real work. Each candidate in turn
 * gets TUNER_REPEATS trials, one all-reduce pools the ranks' times, and the winner serves the next `interval`
 * turns. Then the trials begin again. Compression "auto" and the reducer's config.adaptive both use it.
 *
 * A candidate's trials are consecutive and only its best one counts, because the first also pays for opening
 * connections, faulting in buffers or flushing a residual. */
#ifndef COMPRESS_TUNER_H
#define COMPRESS_TUNER_H

#include <gradsync/collectives.h>

enum { TUNER_REPEATS = 3, TUNER_CANDIDATES_MAX = 9 };

struct autotuner {
    /* The user sets these, alike on all ranks, and zeroes the rest. */
    int candidate_count, interval;
    gsync_op pooling; /* how the ranks' costs combine */
    double margin;    /* a later candidate wins only if it costs under this share of an earlier one */

    int64_t turn; /* since the trials began */
    int winner;
    double *trial;                      /* the cost that this turn measures, or NULL */
    double costs[TUNER_CANDIDATES_MAX]; /* the least of each candidate's trials */
};

/* Collective. Begins a turn, and gives the index of the candidate that serves it. */
gsync_status autotuner_next(struct autotuner *tuner, gsync_group *group, int *candidate);

/* Records what the turn has cost, if it was a trial. */
void autotuner_record(struct autotuner *tuner, double cost);

#endif
