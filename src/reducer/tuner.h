/* Adaptive choice of the algorithm. Each candidate carries a few real steps, so measuring costs no extra
 * traffic, and all keep the bits, so it changes no result. */
#ifndef REDUCER_TUNER_H
#define REDUCER_TUNER_H

#include <gradsync/group.h>

enum { CANDIDATES_MAX = 6 };

struct tuner {
    gsync_algorithm candidates[CANDIDATES_MAX];
    double cost[CANDIDATES_MAX]; /* the least nanoseconds a byte seen in this trial */
    int candidate_count, interval;
    int64_t step; /* since the trial began */
    int64_t step_ns;
    size_t step_bytes;
};

gsync_status tuner_init(struct tuner *tuner, const gsync_group *group, int interval);

/* Collective. Sets the group's algorithm for the step that begins. */
gsync_status tuner_begin_step(struct tuner *tuner, gsync_group *group);

static inline void tuner_observe(struct tuner *tuner, size_t bytes, int64_t ns) {
    tuner->step_bytes += bytes;
    tuner->step_ns += ns;
}

#endif
