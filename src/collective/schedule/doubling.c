/* Recursive doubling: partners at distance 1, 2, 4... swap all they hold. The fewest rounds.
 *
 *     cost = log p (latency + overhead + n (per_byte + per_sum))
 *
 * If p is not a power of two, it takes one level more. */
#include "collective/schedule/schedule.h"

static struct shape doubling_shape(const struct problem *problem) {
    return schedule_climb_shape(problem, LADDER_DOUBLING, problem->chunk_bytes);
}

static void doubling_plan(const struct problem *problem, const struct shape *shape, size_t block,
                          struct plan *plan) {
    ladder_plan(&problem->ladders[LADDER_DOUBLING], problem->task, problem->rank,
                schedule_block(problem, shape, block), plan);
}

static double doubling_cost(const struct problem *problem, const struct network *network) {
    const struct ladder *ladder = &problem->ladders[LADDER_DOUBLING];
    int ends = topology_ends(problem->topology), rounds = ladder_rounds(ladder, CALL_ALLREDUCE);
    /* The last block of ranks, however small, sends to every holder. */
    int fan = ends & (ends - 1) ? ladder->holder_count / (ends & -ends) : 0;
    double crossings = (log2_up(ends) + fan) * schedule_widening(problem);
    /* Every rank adds up the whole buffer at each level, which the other algorithms share out. */
    return rounds * network->latency + (rounds + fan) * network->overhead +
           crossings * schedule_bytes(problem) * (network->per_byte + network->per_sum);
}

const struct schedule DOUBLING = {GSYNC_ALGORITHM_DOUBLING, KIND(ALLREDUCE), doubling_shape, doubling_plan,
                                  doubling_cost};
