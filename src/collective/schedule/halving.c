/* Halving-doubling: partners at distance 1, 2, 4... swap half of what they hold, and the results retrace
 * those steps. The least data, over log p connections.
 *
 *     cost = 2 log p (latency + overhead) + 2 n per_byte (p - 1) / p
 *
 * If p is not a power of two, the smaller blocks of ranks add up to n per_byte more. */
#include "collective/schedule/schedule.h"

static struct shape halving_shape(const struct problem *problem) {
    return schedule_climb_shape(problem, LADDER_HALVING,
                                problem->chunk_bytes * problem->ladders[LADDER_HALVING].holder_count);
}

static void halving_plan(const struct problem *problem, const struct shape *shape, size_t block,
                         struct plan *plan) {
    ladder_plan(&problem->ladders[LADDER_HALVING], problem->task, problem->rank,
                schedule_block(problem, shape, block), plan);
}

static double halving_cost(const struct problem *problem, const struct network *network) {
    const struct topology *topology = problem->topology;
    const struct ladder *ladder = &problem->ladders[LADDER_HALVING];
    int ends = topology_ends(topology), rounds = ladder_rounds(ladder, problem->task->kind);
    bool even = (ends & (ends - 1)) == 0;
    double one_way = even ? (ends - 1.0) / ends : 1;
    /* Only the first swap of single ranks carries narrow values. */
    double narrow = ends == topology->size ? 0.5 : 0;
    double crossings = narrow + (one_way - narrow) * schedule_widening(problem) + one_way;
    int fan = even ? 0 : 2 * ladder->holder_count / (ends & -ends);
    return rounds * network->latency + (rounds + fan) * network->overhead +
           crossings * schedule_bytes(problem) * network->per_byte;
}

const struct schedule HALVING = {GSYNC_ALGORITHM_HALVING, KIND(ALLREDUCE) | KIND(REDUCE), halving_shape,
                                 halving_plan, halving_cost};
