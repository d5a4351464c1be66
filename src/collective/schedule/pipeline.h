/* Overlaps the blocks of a schedule. Block b starts at tick b * stride and takes one round a tick, so
 * every rank finds the same messages in the same tick, and none needs to be told of the others' pace. */
#ifndef COLLECTIVE_SCHEDULE_PIPELINE_H
#define COLLECTIVE_SCHEDULE_PIPELINE_H

#include "collective/schedule/schedule.h"

enum { PIPELINE_DEPTH_MAX = 16, PIPELINE_SCRATCH_BYTES = 12 << 20 };

/* The steps of one block that fall in the present tick. */
struct stage {
    const struct step *steps;
    size_t count;
    size_t work, inbox; /* where the block's scratch lies, within PIPELINE_SCRATCH_BYTES */
};

struct pipeline {
    /* This tick's, oldest block first. */
    struct stage stages[PIPELINE_DEPTH_MAX + 1];
    int stage_count;
    bool overflowed; /* memory ran out */

    const struct schedule *schedule;
    const struct problem *problem;
    struct shape shape;
    size_t depth, stride, tick, ticks;
    size_t oldest, started; /* the blocks in flight */
    bool with_barrier;
    /* One for each block in flight, and a last for the barrier. Zeroed before the first use. */
    struct plan plans[PIPELINE_DEPTH_MAX + 1];
    size_t cursors[PIPELINE_DEPTH_MAX + 1];
};

/* `depth` may be 0, for automatic. Unless the call is `checked` already, a schedule in which a rank could
 * finish without hearing from all runs beside a barrier. */
void pipeline_start(struct pipeline *pipeline, const struct schedule *schedule, const struct problem *problem,
                    int depth, bool checked);

/* Moves to the next tick. False once there is none, or if memory ran out. */
bool pipeline_next(struct pipeline *pipeline);

void pipeline_destroy(struct pipeline *pipeline);

#endif
