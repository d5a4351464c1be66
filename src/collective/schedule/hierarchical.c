/* Within each host, then between hosts. Every rank owns a part, and has an agent for it on each host. The
 * agent sums the part over its host and sends that to the owner, who sums over the hosts; results return
 * the same way. So each host's data crosses the network once, for any number of hosts of any sizes, but
 * every rank talks to every host.
 *
 *     cost of each way = levels latency + (hosts + p / local + local) overhead + n per_byte (hosts - 1) /
 * hosts */
#include "collective/schedule/schedule.h"

struct layout {
    const struct problem *problem;
    const struct topology *topology;
    const struct shape *shape;
    size_t block;
    struct plan *plan;
    int host, locals; /* this rank's host, and its size */
    const int *local; /* its ranks */
    int first_served; /* this rank is the agent of every locals-th place from this one */
};

static bool has_local_level(const struct topology *topology) { return topology->widest > 1; }

static int levels(const struct topology *topology) {
    return has_local_level(topology) + (topology->hosts > 1);
}

static struct shape hierarchical_shape(const struct problem *problem) {
    const struct task *task = problem->task;
    const struct topology *topology = problem->topology;
    size_t piece = schedule_piece(task, problem->chunk_bytes, topology->size);
    size_t all_pieces = task_reduces(task) ? topology->size * piece * dtype_size(dtype_wide(task->dtype)) : 0;
    return (struct shape){.blocks = schedule_blocks(task_part_length(task, topology->size), piece),
                          .piece = piece,
                          .rounds = (task->kind == CALL_ALLREDUCE ? 2 : 1) * levels(topology),
                          .work_bytes = levels(topology) == 2 ? all_pieces : 0,
                          .inbox_bytes = levels(topology) == 2 ? 2 * all_pieces : all_pieces,
                          .hears_from_all = true};
}

/* On its own host, an owner is its own agent. */
static int agent(const struct topology *topology, int host, int owner) {
    int ranks = topology_host_size(topology, host),
        index = (topology->place[owner] - topology->starts[host]) % ranks;
    return topology->order[topology->starts[host] + (index < 0 ? index + ranks : index)];
}

static struct range part_of(const struct layout *layout, int owner) {
    return schedule_part(layout->problem, layout->shape, layout->block, owner);
}

/* This host's sum of the part at `place`, which this rank is the agent of. */
static struct span host_sum(const struct layout *layout, int place) {
    struct range part = part_of(layout, layout->topology->order[place]);
    if (layout->locals == 1) return in_send(layout->plan, part);
    return plan_span(layout->plan, SPACE_WORK,
                     (struct range){place / layout->locals * layout->shape->piece, part.count}, true);
}

static struct span own_result(const struct layout *layout) {
    const struct problem *problem = layout->problem;
    if (problem->task->kind == CALL_ALLREDUCE) return in_recv(layout->plan, part_of(layout, problem->rank));
    return in_recv(layout->plan, schedule_own_part(problem, layout->shape, layout->block));
}

static void sum_within_host(const struct layout *layout) {
    const struct topology *topology = layout->topology;
    struct plan *plan = layout->plan;
    int rank = layout->problem->rank;
    for (int place = 0; layout->locals > 1 && place < topology->size; place++) {
        int owner = topology->order[place], to = agent(topology, layout->host, owner);
        struct range part = part_of(layout, owner);
        if (to != rank) {
            plan_send(plan, to, in_send(plan, part));
            continue;
        }
        for (int i = 0; i < layout->locals; i++)
            plan_operand(plan, layout->local[i] == rank
                                   ? in_send(plan, part)
                                   : plan_receive(plan, layout->local[i], part.count, false));
        bool last = topology->hosts == 1;
        plan_reduce(plan, last ? own_result(layout) : host_sum(layout, place), last);
    }
}

static void sum_between_hosts(const struct layout *layout) {
    const struct topology *topology = layout->topology;
    struct plan *plan = layout->plan;
    int rank = layout->problem->rank;
    for (int place = layout->first_served; place < topology->size; place += layout->locals)
        if (topology->order[place] != rank) plan_send(plan, topology->order[place], host_sum(layout, place));
    size_t count = part_of(layout, rank).count;
    for (int host = 0; host < topology->hosts; host++) {
        if (host == layout->host) plan_operand(plan, host_sum(layout, topology->place[rank]));
        else
            plan_operand(plan, plan_receive(plan, agent(topology, host, rank), count,
                                            topology_host_size(topology, host) > 1));
    }
    plan_reduce(plan, own_result(layout), true);
}

/* A finished part: an all-gather's own is sent from the input, since its copy comes after the round. */
static struct span finished(const struct layout *layout, int owner) {
    const struct problem *problem = layout->problem;
    if (owner != problem->rank || problem->task->kind != CALL_ALLGATHER)
        return in_recv(layout->plan, part_of(layout, owner));
    return in_send(layout->plan, schedule_own_part(problem, layout->shape, layout->block));
}

static void spread_between_hosts(const struct layout *layout) {
    const struct topology *topology = layout->topology;
    int rank = layout->problem->rank;
    for (int host = 0; host < topology->hosts; host++)
        if (host != layout->host)
            plan_send(layout->plan, agent(topology, host, rank), finished(layout, rank));
    for (int place = layout->first_served; place < topology->size; place += layout->locals)
        if (topology->order[place] != rank)
            plan_recv(layout->plan, topology->order[place], finished(layout, topology->order[place]));
}

static void spread_within_host(const struct layout *layout) {
    const struct topology *topology = layout->topology;
    int rank = layout->problem->rank;
    for (int place = 0; place < topology->size; place++) {
        int owner = topology->order[place], from = agent(topology, layout->host, owner);
        if (from != rank) plan_recv(layout->plan, from, finished(layout, owner));
        for (int i = 0; from == rank && i < layout->locals; i++)
            if (layout->local[i] != rank) plan_send(layout->plan, layout->local[i], finished(layout, owner));
    }
}

static void run_level(const struct layout *layout, bool exists, void (*level)(const struct layout *),
                      int *round) {
    if (!exists) return;
    plan_round(layout->plan, (*round)++);
    level(layout);
}

static void hierarchical_plan(const struct problem *problem, const struct shape *shape, size_t block,
                              struct plan *plan) {
    const struct topology *topology = problem->topology;
    int host = topology->host[problem->rank], locals = topology_host_size(topology, host), round = 0;
    struct layout layout = {problem,
                            topology,
                            shape,
                            block,
                            plan,
                            host,
                            locals,
                            topology->order + topology->starts[host],
                            topology->place[problem->rank] % locals};
    bool sums = problem->task->kind != CALL_ALLGATHER, spreads = problem->task->kind != CALL_REDUCE_SCATTER;
    if (!sums)
        plan_copy(plan, finished(&layout, problem->rank), in_recv(plan, part_of(&layout, problem->rank)));
    run_level(&layout, sums && has_local_level(topology), sum_within_host, &round);
    run_level(&layout, sums && topology->hosts > 1, sum_between_hosts, &round);
    run_level(&layout, spreads && topology->hosts > 1, spread_between_hosts, &round);
    run_level(&layout, spreads && has_local_level(topology), spread_within_host, &round);
}

static double hierarchical_cost(const struct problem *problem, const struct network *network) {
    const struct topology *topology = problem->topology;
    enum call_kind kind = problem->task->kind;
    int ends = topology_ends(topology), ways = kind == CALL_ALLREDUCE ? 2 : 1;
    int messages = topology->hosts - 1 + topology->widest - 1;
    double widened = kind != CALL_ALLGATHER && levels(topology) == 2 ? schedule_widening(problem) - 1 : 0;
    /* Flows from several hosts into one port share it unevenly, and each round waits for the slowest. */
    double crowding = topology->hosts > 2 ? 1.08 : 1;
    return ways * (levels(topology) * network->latency + messages * network->overhead) +
           crowding * (ways + widened) * (ends - 1.0) / ends * schedule_bytes(problem) * network->per_byte;
}

const struct schedule HIERARCHICAL = {GSYNC_ALGORITHM_HIERARCHICAL,
                                      KIND(ALLREDUCE) | KIND(REDUCE_SCATTER) | KIND(ALLGATHER),
                                      hierarchical_shape, hierarchical_plan, hierarchical_cost};
