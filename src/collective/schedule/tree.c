/* The sum tree itself: up to its first rank and down again. The fewest messages.
 *
 *     cost = 2 log p (latency + overhead) + 2 log p n per_byte, half of it hidden when blocks overlap */
#include "collective/schedule/schedule.h"

static struct shape tree_shape(const struct problem *problem) {
    return schedule_climb_shape(problem, LADDER_TREE, problem->chunk_bytes);
}

static void tree_plan(const struct problem *problem, const struct shape *shape, size_t block,
                      struct plan *plan) {
    ladder_plan(&problem->ladders[LADDER_TREE], problem->task, problem->rank,
                schedule_block(problem, shape, block), plan);
}

static double tree_cost(const struct problem *problem, const struct network *network) {
    int rounds = ladder_rounds(&problem->ladders[LADDER_TREE], problem->task->kind);
    double crossings = log2_up(topology_ends(problem->topology)) * (schedule_widening(problem) + 1);
    return rounds * (network->latency + network->overhead) +
           crossings * schedule_bytes(problem) * network->per_byte;
}

const struct schedule TREE = {GSYNC_ALGORITHM_TREE, KIND(ALLREDUCE) | KIND(REDUCE), tree_shape, tree_plan,
                              tree_cost};
