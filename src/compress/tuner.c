#include "compress/tuner.h"

#include <gradsync/collectives.h>
#include <math.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/types.h"

/* A coarser codec must take less than this share of the time, so that noise does not cost precision. */
static const double CLEAR_WIN = 0.85;

/* The barrier keeps the wait for late ranks out of the time. */
static gsync_status start_trial(struct tuner *tuner, double *best, size_t count) {
    TRY(gsync_barrier(tuner->group));
    tuner->trial = best;
    tuner->trial_count = count;
    tuner->trial_start = clock_ns();
    return GSYNC_OK;
}

static gsync_status decide(struct tuner *tuner, struct size_class *class) {
    TRY(gsync_allreduce(tuner->group, class->best, class->best, TUNER_CODECS, GSYNC_F64, GSYNC_MAX));
    class->choice = CODEC_NONE;
    for (enum codec codec = CODEC_BF16; codec <= CODEC_INT8; codec++)
        if (class->best[codec] < CLEAR_WIN * class->best[class->choice]) class->choice = codec;
    return GSYNC_OK;
}

gsync_status tuner_choose(struct tuner *tuner, size_t count, gsync_dtype dtype,
                          const bool usable[TUNER_CODECS], enum codec *codec) {
    struct size_class *class = &tuner->classes[63 - __builtin_clzll(count * dtype_size(dtype))];
    if (class->turn - TUNER_TRIALS >= tuner->interval) class->turn = 0;
    if (class->turn == 0)
        for (int i = 0; i < TUNER_CODECS; i++) class->best[i] = INFINITY;
    if (class->turn == TUNER_TRIALS) TRY(decide(tuner, class));

    /* A codec's trials are consecutive, since the first pays for cold buffers or for flushing a residual. */
    bool on_trial = class->turn < TUNER_TRIALS;
    enum codec choice = on_trial ? (enum codec)(class->turn / TUNER_REPEATS) : class->choice;
    if (!usable[choice]) choice = CODEC_NONE;
    class->turn++;
    tuner->trial = NULL;
    if (on_trial) TRY(start_trial(tuner, &class->best[choice], count));
    *codec = choice;
    return GSYNC_OK;
}

void tuner_done(struct tuner *tuner) {
    if (!tuner->trial) return;
    *tuner->trial =
        fmin(*tuner->trial, (double)(clock_ns() - tuner->trial_start) / (double)tuner->trial_count);
    tuner->trial = NULL;
}
