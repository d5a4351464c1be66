/* Broadcast around the ring from the root, each rank passing one piece on while it receives the next.
 *
 *     cost = (p - 1) (latency + overhead) + (n + (p - 2) piece) per_byte
 *
 * A block here is one tick of that pipeline, so blocks depend on each other. They have one round, and so
 * the executor runs them one after the other. */
#include "collective/schedule/schedule.h"

static struct shape chain_shape(const struct problem *problem) {
    size_t piece = schedule_piece(problem->task, problem->chunk_bytes, 1);
    return (struct shape){.blocks =
                              schedule_blocks(problem->task->count, piece) + problem->topology->size - 2,
                          .piece = piece,
                          .rounds = 1};
}

static void chain_plan(const struct problem *problem, const struct shape *shape, size_t tick,
                       struct plan *plan) {
    const struct topology *topology = problem->topology;
    size_t size = topology->size, pieces = shape->blocks - (size - 2);
    size_t distance = (topology->place[problem->rank] + size - topology->place[problem->task->root]) % size;
    if (distance + 1 < size && tick >= distance && tick - distance < pieces)
        plan_send(plan, topology_neighbour(topology, problem->rank, 1),
                  in_recv(plan, schedule_block(problem, shape, tick - distance)));
    if (distance > 0 && tick + 1 >= distance && tick + 1 - distance < pieces)
        plan_recv(plan, topology_neighbour(topology, problem->rank, -1),
                  in_recv(plan, schedule_block(problem, shape, tick + 1 - distance)));
}

static double chain_cost(const struct problem *problem, const struct network *network) {
    int size = problem->topology->size;
    double bytes = schedule_bytes(problem),
           piece = bytes < (double)problem->chunk_bytes ? bytes : (double)problem->chunk_bytes;
    return (size - 1) * (network->latency + network->overhead) +
           (bytes + (size - 2) * piece) * network->per_byte;
}

const struct schedule CHAIN = {GSYNC_ALGORITHM_RING, KIND(BROADCAST), chain_shape, chain_plan, chain_cost};
