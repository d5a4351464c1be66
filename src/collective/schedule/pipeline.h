/* Overlaps the blocks of a schedule. Block b starts at tick b * stride and takes one round a tick, so
 * every rank finds the same messages in the same tick, and none needs to be told of the others' pace. */
#ifndef COLLECTIVE_SCHEDULE_PIPELINE_H
#define COLLECTIVE_SCHEDULE_PIPELINE_H

#include "collective/schedule/schedule.h"

enum { PIPELINE_DEPTH_MAX = 16, PIPELINE_SCRATCH_BYTES = 12 << 20 };

/* The steps of one block that fall in the present tick. */
struct block_stage {
    const struct plan_step *steps;
    size_t count;
    size_t work, inbox; /* where the block's scratch lies, within PIPELINE_SCRATCH_BYTES */
};

struct block_pipeline {
    /* This tick's, oldest block first. */
    struct block_stage stages[PIPELINE_DEPTH_MAX + 1];
    int stage_count;
    bool out_of_memory; /* memory ran out */

    const struct schedule *schedule;
    const struct schedule_args *params;
    struct schedule_shape shape;
    size_t depth, stride, tick, ticks;
    size_t oldest, started; /* the blocks in flight */
    bool with_barrier;
    /* One for each block in flight, and a last for the barrier. Zeroed before the first use. */
    struct block_plan plans[PIPELINE_DEPTH_MAX + 1];
    size_t cursors[PIPELINE_DEPTH_MAX + 1];
};

/* `depth` may be 0, for automatic. Unless the call is `checked` already, a schedule in which a rank could
 * finish without hearing from all runs beside a barrier. */
void block_pipeline_start(struct block_pipeline *pipeline, const struct schedule *schedule,
                          const struct schedule_args *params, int depth, bool checked);

/* Moves to the next tick. False once there is none, or if memory ran out. */
bool block_pipeline_next(struct block_pipeline *pipeline);

void block_pipeline_destroy(struct block_pipeline *pipeline);

#endif
