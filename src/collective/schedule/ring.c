/* The ring: each part travels once around it being summed, and once more being copied. Every part is summed
 * in another order, so the reducing forms leave the sum tree and run only by name.
 *
 *     cost of each way round = (p - 1) (latency + overhead) + n per_byte (p - 1) / p */
#include "collective/schedule/schedule.h"

static struct shape ring_shape(const struct problem *problem) {
    const struct task *task = problem->task;
    int size = problem->topology->size;
    size_t piece = schedule_piece(task, problem->chunk_bytes, 1);
    size_t scratch = task_reduces(task) ? piece * dtype_size(dtype_wide(task->dtype)) : 0;
    return (struct shape){.blocks = schedule_blocks(task_part_length(task, size), piece),
                          .piece = piece,
                          .rounds = (task->kind == CALL_ALLREDUCE ? 2 : 1) * (size - 1),
                          .work_bytes = scratch,
                          .inbox_bytes = scratch,
                          .hears_from_all = true};
}

static int neighbour(const struct problem *problem, int distance) {
    return topology_neighbour(problem->topology, problem->rank, distance);
}

static void plan_summing(const struct problem *problem, const struct shape *shape, size_t block,
                         struct plan *plan) {
    int rounds = problem->topology->size - 1;
    struct span held = in_send(plan, schedule_part(problem, shape, block, neighbour(problem, -1)));
    for (int round = 0; round < rounds; round++) {
        struct range part = schedule_part(problem, shape, block, neighbour(problem, -2 - round));
        bool last = round == rounds - 1;
        plan_round(plan, round);
        plan_send(plan, neighbour(problem, 1), held);
        plan_operand(plan, plan_receive(plan, neighbour(problem, -1), part.count, round > 0));
        plan_operand(plan, in_send(plan, part));
        if (!last) held = plan_span(plan, SPACE_WORK, (struct range){0, part.count}, true);
        else
            held = in_recv(plan, problem->task->kind == CALL_ALLREDUCE
                                     ? part
                                     : schedule_own_part(problem, shape, block));
        plan_reduce(plan, held, last);
    }
}

static void plan_copying(const struct problem *problem, const struct shape *shape, size_t block,
                         struct plan *plan) {
    int rounds = problem->topology->size - 1;
    struct span held = in_recv(plan, schedule_part(problem, shape, block, problem->rank));
    if (problem->task->kind == CALL_ALLGATHER) {
        struct span own = in_send(plan, schedule_own_part(problem, shape, block));
        plan_copy(plan, own, held);
        held = own;
    }
    for (int round = 0; round < rounds; round++) {
        plan_round(plan, shape->rounds - rounds + round);
        plan_send(plan, neighbour(problem, 1), held);
        held = in_recv(plan, schedule_part(problem, shape, block, neighbour(problem, -1 - round)));
        plan_recv(plan, neighbour(problem, -1), held);
    }
}

static void ring_plan(const struct problem *problem, const struct shape *shape, size_t block,
                      struct plan *plan) {
    if (problem->task->kind != CALL_ALLGATHER) plan_summing(problem, shape, block, plan);
    if (problem->task->kind != CALL_REDUCE_SCATTER) plan_copying(problem, shape, block, plan);
}

static double ring_cost(const struct problem *problem, const struct network *network) {
    int size = problem->topology->size, ways = problem->task->kind == CALL_ALLREDUCE ? 2 : 1;
    return ways * (size - 1) *
           (network->latency + network->overhead + schedule_bytes(problem) / size * network->per_byte);
}

const struct schedule RING = {GSYNC_ALGORITHM_RING, KIND(ALLREDUCE) | KIND(REDUCE_SCATTER) | KIND(ALLGATHER),
                              ring_shape, ring_plan, ring_cost};
