/* Software pipelining of a schedule's blocks. Time advances in ticks: block b starts at tick b * stride and
 * runs one round in each tick. So every rank computes the same messages for the same tick, and ranks need no
 * flow control to agree on what is in flight. */
#ifndef COLLECTIVE_SCHEDULE_PIPELINE_H
#define COLLECTIVE_SCHEDULE_PIPELINE_H

#include "collective/schedule/schedule.h"

enum { PIPELINE_DEPTH_MAX = 16, PIPELINE_SCRATCH_BYTES = 12 << 20 };

/* A stage is the steps of one block that fall in the current tick. */
struct block_stage {
    const struct plan_step *steps;
    size_t count;
    size_t work, inbox; /* offsets of the block's scratch, within PIPELINE_SCRATCH_BYTES */
};

struct block_pipeline {
    /* These are the current tick's stages, oldest block first. */
    struct block_stage stages[PIPELINE_DEPTH_MAX + 1];
    int stage_count;
    bool out_of_memory; /* steps are missing */

    const struct schedule *schedule;
    const struct schedule_args *params;
    struct schedule_shape shape;
    size_t depth, stride, tick, ticks;
    size_t oldest, started; /* the blocks in flight */
    bool with_barrier;
    /* There is a plan for each block in flight, and a last one for the barrier. They must start zeroed. */
    struct block_plan plans[PIPELINE_DEPTH_MAX + 1];
    size_t cursors[PIPELINE_DEPTH_MAX + 1];
};

/* A `depth` of 0 chooses the number of blocks in flight automatically. No rank may succeed before it knows
 * that all made the same call. So unless the call is `checked` already, a schedule that does not synchronize
 * runs beside a barrier. */
void block_pipeline_start(struct block_pipeline *pipeline, const struct schedule *schedule,
                          const struct schedule_args *params, int depth, bool checked);

/* Moves to the next tick. Returns false after the last one, or if memory ran out. */
bool block_pipeline_next(struct block_pipeline *pipeline);

void block_pipeline_destroy(struct block_pipeline *pipeline);

#endif
