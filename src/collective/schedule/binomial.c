/* Broadcast down a binomial tree over the hosts, and then down one within each host.
 *
 *     cost = log p (latency + overhead) + log hosts n per_byte */
#include "collective/schedule/schedule.h"

static int binomial_rounds(const struct topology *topology) {
    return log2_up(topology->hosts) + log2_up(topology->widest);
}

static struct shape binomial_shape(const struct problem *problem) {
    size_t piece = schedule_piece(problem->task, problem->chunk_bytes, 1);
    return (struct shape){.blocks = schedule_blocks(problem->task->count, piece),
                          .piece = piece,
                          .rounds = binomial_rounds(problem->topology)};
}

/* The rank `index` after the one where the data enters `host`. */
static int rank_on(const struct problem *problem, int host, int index) {
    const struct topology *topology = problem->topology;
    int root = problem->task->root,
        entry = host == topology->host[root] ? topology_local_rank(topology, root) : 0;
    return topology->order[topology->starts[host] + (entry + index) % topology_host_size(topology, host)];
}

/* In the round of `distance`, each of the first `distance` of `count` nodes passes the data that far on.
 * Returns whom node `index` meets, or -1. */
static int partner(int index, int count, int distance) {
    if (index < distance) return index + distance < count ? index + distance : -1;
    return index < 2 * distance ? index - distance : -1;
}

static void binomial_plan(const struct problem *problem, const struct shape *shape, size_t block,
                          struct plan *plan) {
    const struct topology *topology = problem->topology;
    struct span data = in_recv(plan, schedule_block(problem, shape, block));
    int hosts = topology->hosts, host = topology->host[problem->rank],
        first_host = topology->host[problem->task->root];
    int ranks = topology_host_size(topology, host), across = log2_up(hosts);
    int host_index = (host - first_host + hosts) % hosts;
    int index = (topology->place[problem->rank] - topology->place[rank_on(problem, host, 0)] + ranks) % ranks;

    for (int round = 0; index == 0 && round < across; round++) {
        int other = partner(host_index, hosts, 1 << round);
        plan_round(plan, round);
        if (other >= 0)
            plan_add(plan, other > host_index ? STEP_SEND : STEP_RECV,
                     rank_on(problem, (first_host + other) % hosts, 0), data);
    }
    for (int round = 0; round < log2_up(ranks); round++) {
        int other = partner(index, ranks, 1 << round);
        plan_round(plan, across + round);
        if (other >= 0)
            plan_add(plan, other > index ? STEP_SEND : STEP_RECV, rank_on(problem, host, other), data);
    }
}

static double binomial_cost(const struct problem *problem, const struct network *network) {
    return binomial_rounds(problem->topology) * (network->latency + network->overhead) +
           log2_up(topology_ends(problem->topology)) * schedule_bytes(problem) * network->per_byte;
}

const struct schedule BINOMIAL = {GSYNC_ALGORITHM_TREE, KIND(BROADCAST), binomial_shape, binomial_plan,
                                  binomial_cost};
