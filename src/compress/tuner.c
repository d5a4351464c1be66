#include "compress/tuner.h"

#include <gradsync/collectives.h>
#include <math.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/types.h"

/* A less precise candidate must take under this share of the time, so that noise costs no precision. */
static const double CLEAR_WIN = 0.85;

void compression_tuner_init(struct compression_tuner *tuner, gsync_group *group, int interval) {
    *tuner = (struct compression_tuner){group, interval, .candidate_count = 1};
    FOR_EACH_COMPRESSOR(row) if (row->automatic) tuner->candidates[tuner->candidate_count++] = row;
}

/* The barrier keeps the wait for late ranks out of the measured time. */
static gsync_status start_trial(struct compression_tuner *tuner, double *best, size_t count) {
    TRY(gsync_barrier(tuner->group));
    tuner->trial = best;
    tuner->trial_count = count;
    tuner->trial_start = clock_ns();
    return GSYNC_OK;
}

static gsync_status decide(struct compression_tuner *tuner, struct bucket_size_class *class) {
    TRY(gsync_allreduce(tuner->group, class->best, class->best, tuner->candidate_count, GSYNC_F64,
                        GSYNC_MAX));
    class->choice = 0;
    for (int i = 1; i < tuner->candidate_count; i++)
        if (class->best[i] < CLEAR_WIN * class->best[class->choice]) class->choice = i;
    return GSYNC_OK;
}

gsync_status compression_tuner_choose(struct compression_tuner *tuner, size_t count, gsync_dtype dtype,
                                      const bool *usable, const struct compressor **compressor) {
    struct bucket_size_class *class = &tuner->classes[63 - __builtin_clzll(count * dtype_size(dtype))];
    int trials = TUNER_REPEATS * tuner->candidate_count;
    if (class->buckets - trials >= tuner->interval) class->buckets = 0;
    if (class->buckets == 0)
        for (int i = 0; i < tuner->candidate_count; i++) class->best[i] = INFINITY;
    if (class->buckets == trials) TRY(decide(tuner, class));

    /* A candidate's trials are consecutive, because the first one pays for cold buffers or for flushing a
     * residual. */
    bool on_trial = class->buckets < trials;
    int choice = on_trial ? (int)(class->buckets / TUNER_REPEATS) : class->choice;
    if (choice && !usable[tuner->candidates[choice] - COMPRESSORS]) choice = 0;
    class->buckets++;
    tuner->trial = NULL;
    if (on_trial) TRY(start_trial(tuner, &class->best[choice], count));
    *compressor = tuner->candidates[choice];
    return GSYNC_OK;
}

void compression_tuner_done(struct compression_tuner *tuner) {
    if (!tuner->trial) return;
    *tuner->trial =
        fmin(*tuner->trial, (double)(clock_ns() - tuner->trial_start) / (double)tuner->trial_count);
    tuner->trial = NULL;
}
