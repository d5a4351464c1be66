/* The autotuner of config.adaptive, which chooses the all-reduce algorithm. Its turns are whole steps. All
 * candidates give the same bits, so the choice changes no result. */
#ifndef REDUCER_TUNER_H
#define REDUCER_TUNER_H

#include "compress/tuner.h"

struct algorithm_tuner {
    struct autotuner trials; /* its costs are nanoseconds a byte */
    gsync_algorithm candidates[TUNER_CANDIDATES_MAX];
    int64_t step_ns;
    size_t step_bytes;
};

gsync_status algorithm_tuner_init(struct algorithm_tuner *tuner, const gsync_group *group, int interval);

/* Collective. Sets the group's algorithm for the step that begins. */
gsync_status algorithm_tuner_begin_step(struct algorithm_tuner *tuner, gsync_group *group);

static inline void algorithm_tuner_observe(struct algorithm_tuner *tuner, size_t bytes, int64_t ns) {
    tuner->step_bytes += bytes;
    tuner->step_ns += ns;
}

#endif
