#include "collective/schedule/schedule.h"

size_t schedule_piece(const struct task *task, size_t bytes, size_t pieces) {
    size_t size = dtype_size(task_reduces(task) ? dtype_wide(task->dtype) : task->dtype);
    size_t piece = min_size(bytes, BLOCK_BYTES_MAX / pieces) / size;
    return piece > CACHE_LINE ? piece & -(size_t)CACHE_LINE : max_size(piece, 1);
}

struct range schedule_block(const struct problem *problem, const struct shape *shape, size_t block) {
    return range_clip((struct range){0, problem->task->count}, block * shape->piece, shape->piece);
}

struct range schedule_part(const struct problem *problem, const struct shape *shape, size_t block, int rank) {
    return range_clip(task_part(problem->task, problem->topology->size, rank), block * shape->piece,
                      shape->piece);
}

struct range schedule_own_part(const struct problem *problem, const struct shape *shape, size_t block) {
    struct range part = task_part(problem->task, problem->topology->size, problem->rank);
    return range_clip((struct range){0, part.count}, block * shape->piece, shape->piece);
}

struct shape schedule_climb_shape(const struct problem *problem, enum ladder_kind kind, size_t block_bytes) {
    const struct task *task = problem->task;
    size_t piece = schedule_piece(task, block_bytes, 1);
    return (struct shape){.blocks = schedule_blocks(task->count, piece),
                          .piece = piece,
                          .rounds = ladder_rounds(&problem->ladders[kind], task->kind),
                          .work_bytes = ladder_work_bytes(task, piece),
                          .inbox_bytes = ladder_inbox_bytes(task, piece),
                          .hears_from_all = task->kind == CALL_ALLREDUCE};
}

double schedule_bytes(const struct problem *problem) {
    const struct task *task = problem->task;
    return (double)task_whole_count(task, problem->topology->size) * (double)dtype_size(task->dtype);
}
