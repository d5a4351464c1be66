#include "compress/tuner.h"

#include <math.h>

#include "base/error.h"

static gsync_status decide(struct autotuner *tuner, gsync_group *group) {
    TRY(gsync_allreduce(group, tuner->costs, tuner->costs, tuner->candidate_count, GSYNC_F64,
                        tuner->pooling));
    tuner->winner = 0;
    for (int i = 1; i < tuner->candidate_count; i++)
        if (tuner->costs[i] < tuner->margin * tuner->costs[tuner->winner]) tuner->winner = i;
    return GSYNC_OK;
}

gsync_status autotuner_next(struct autotuner *tuner, gsync_group *group, int *candidate) {
    int trials = TUNER_REPEATS * tuner->candidate_count;
    if (tuner->turn - trials >= tuner->interval) tuner->turn = 0;
    if (tuner->turn == 0)
        for (int i = 0; i < tuner->candidate_count; i++) tuner->costs[i] = INFINITY;
    if (tuner->turn == trials) TRY(decide(tuner, group));
    *candidate = tuner->turn < trials ? (int)(tuner->turn / TUNER_REPEATS) : tuner->winner;
    tuner->trial = tuner->turn++ < trials ? &tuner->costs[*candidate] : NULL;
    return GSYNC_OK;
}

void autotuner_record(struct autotuner *tuner, double cost) {
    if (tuner->trial) *tuner->trial = fmin(*tuner->trial, cost);
}
