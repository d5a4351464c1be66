#include "collective/schedule/pipeline.h"

/* Four blocks keep both directions of the network busy while a host sums. More only spill the cache. */
enum { AUTOMATIC_DEPTH = 4, BARRIER = PIPELINE_DEPTH_MAX };

static size_t work_room(const struct schedule_shape *shape) {
    return round_up(shape->work_bytes, CACHE_LINE);
}

static size_t block_room(const struct schedule_shape *shape) {
    return work_room(shape) + round_up(shape->inbox_bytes, CACHE_LINE);
}

static void plan_barrier(struct block_pipeline *pipeline) {
    struct schedule_args params = *pipeline->params;
    params.args = &(struct collective_args){.kind = CALL_BARRIER};
    struct schedule_shape shape = DISSEMINATION.shape(&params);
    plan_reset(&pipeline->plans[BARRIER], params.args->dtype);
    DISSEMINATION.plan(&params, &shape, 0, &pipeline->plans[BARRIER]);
    pipeline->cursors[BARRIER] = 0;
    pipeline->ticks = max_size(pipeline->ticks, shape.rounds);
}

void block_pipeline_start(struct block_pipeline *pipeline, const struct schedule *schedule,
                          const struct schedule_args *params, int depth, bool checked) {
    struct schedule_shape shape = schedule->shape(params);
    pipeline->schedule = schedule;
    pipeline->params = params;
    pipeline->shape = shape;
    pipeline->depth = min_size(depth ? depth : AUTOMATIC_DEPTH, min_size(shape.rounds, shape.blocks));
    while (pipeline->depth * block_room(&shape) > PIPELINE_SCRATCH_BYTES) pipeline->depth--;
    pipeline->stride = divide_up(shape.rounds, max_size(pipeline->depth, 1));
    pipeline->ticks = (shape.blocks - 1) * pipeline->stride + shape.rounds;
    pipeline->tick = pipeline->oldest = pipeline->started = 0;
    pipeline->out_of_memory = false;
    pipeline->with_barrier = !checked && !shape.synchronizes;
    if (pipeline->with_barrier) plan_barrier(pipeline);
}

static void add_stage(struct block_pipeline *pipeline, size_t slot, size_t round) {
    const struct block_plan *plan = &pipeline->plans[slot];
    size_t first = pipeline->cursors[slot], end = first;
    while (end < plan->count && (size_t)plan->steps[end].round == round) end++;
    pipeline->cursors[slot] = end;
    pipeline->out_of_memory |= plan->out_of_memory;
    if (end == first) return;
    size_t work = slot == BARRIER ? 0 : slot * block_room(&pipeline->shape);
    pipeline->stages[pipeline->stage_count++] =
        (struct block_stage){plan->steps + first, end - first, work, work + work_room(&pipeline->shape)};
}

static void start_block(struct block_pipeline *pipeline) {
    size_t block = pipeline->started++, slot = block % pipeline->depth;
    plan_reset(&pipeline->plans[slot], pipeline->params->args->dtype);
    pipeline->schedule->plan(pipeline->params, &pipeline->shape, block, &pipeline->plans[slot]);
    pipeline->cursors[slot] = 0;
}

bool block_pipeline_next(struct block_pipeline *pipeline) {
    if (pipeline->tick == pipeline->ticks) return false;
    size_t tick = pipeline->tick++, stride = pipeline->stride;
    if (pipeline->oldest < pipeline->started && tick == pipeline->oldest * stride + pipeline->shape.rounds)
        pipeline->oldest++;
    if (pipeline->started < pipeline->shape.blocks && tick == pipeline->started * stride)
        start_block(pipeline);
    pipeline->stage_count = 0;
    for (size_t block = pipeline->oldest; block < pipeline->started; block++)
        add_stage(pipeline, block % pipeline->depth, tick - block * stride);
    if (pipeline->with_barrier) add_stage(pipeline, BARRIER, tick);
    return !pipeline->out_of_memory;
}

void block_pipeline_destroy(struct block_pipeline *pipeline) {
    for (size_t i = 0; i < COUNT_OF(pipeline->plans); i++) plan_destroy(&pipeline->plans[i]);
}
