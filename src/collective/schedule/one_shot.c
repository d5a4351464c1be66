/* One-shot all-reduce. Every rank sends its whole buffer to every other, and each sums them all. It takes a
 * single trip between hosts, so it suits short messages over a long link. It follows the sum tree, so it is
 * deterministic.
 *
 *     cost    = latency + (p - 1) (overhead + n (local per_byte + per_sum))
 *     scratch = a block from each rank, and one of sums for each host */
#include "collective/schedule/schedule.h"

static struct schedule_shape one_shot_shape(const struct schedule_args *params) {
    const struct collective_args *args = params->args;
    const struct topology *topology = params->topology;
    size_t piece = schedule_piece(args, params->chunk_bytes, topology->size),
           piece_bytes = piece * dtype_size(dtype_wide(args->dtype));
    return (struct schedule_shape){.blocks = schedule_blocks(args->count, piece),
                                   .piece = piece,
                                   .rounds = 1,
                                   .work_bytes = topology->hosts * piece_bytes,
                                   .inbox_bytes = topology->size * piece_bytes,
                                   .synchronizes = true};
}

static struct plan_span host_sum(const struct block_plan *plan, int host, size_t count) {
    return plan_span(plan, SPAN_IN_WORK, (struct range){host * count, count}, true);
}

static void add_input(const struct schedule_args *params, struct range range, int rank,
                      struct block_plan *plan) {
    plan_operand(plan,
                 rank == params->rank ? in_send(plan, range) : plan_receive(plan, rank, range.count, false));
}

static void one_shot_plan(const struct schedule_args *params, const struct schedule_shape *shape,
                          size_t block, struct block_plan *plan) {
    const struct topology *topology = params->topology;
    struct range range = schedule_block(params, shape, block);
    for (int distance = 1; distance < topology->size; distance++)
        plan_send(plan, topology_neighbour(topology, params->rank, distance), in_send(plan, range));
    for (int host = 0; host < topology->hosts; host++) {
        if (topology_host_size(topology, host) == 1) continue;
        for (int position = topology->starts[host]; position < topology->starts[host + 1]; position++)
            add_input(params, range, topology->order[position], plan);
        plan_reduce(plan, host_sum(plan, host, range.count), false);
    }
    for (int host = 0; host < topology->hosts; host++) {
        if (topology_host_size(topology, host) > 1) plan_operand(plan, host_sum(plan, host, range.count));
        else add_input(params, range, topology->order[topology->starts[host]], plan);
    }
    plan_reduce(plan, in_recv(plan, range), true);
}

static double one_shot_cost(const struct schedule_args *params, const struct network_model *network) {
    const struct topology *topology = params->topology;
    double per_byte = topology->max_local_size * network->per_byte + network->per_sum;
    return network->latency + network->delay +
           (topology->size - 1) * (network->overhead + schedule_bytes(params) * per_byte);
}

const struct schedule ONE_SHOT = {GSYNC_ALGORITHM_DIRECT, KIND_BIT(ALLREDUCE), one_shot_shape, one_shot_plan,
                                  one_shot_cost};
