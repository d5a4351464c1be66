/* Gather, scatter and all-to-all: each part goes straight to where it belongs.
 *
 *     cost = latency + (p - 1) overhead + n per_byte (p - 1) / p */
#include "collective/schedule/schedule.h"

static bool is_all_to_all(const struct task *task) {
    return task->kind != CALL_GATHER && task->kind != CALL_SCATTER;
}

static struct shape pairwise_shape(const struct problem *problem) {
    const struct task *task = problem->task;
    size_t size = problem->topology->size, piece = schedule_piece(task, problem->chunk_bytes, size);
    return (struct shape){.blocks = schedule_blocks(task->count, piece),
                          .piece = piece,
                          .rounds = 1,
                          .inbox_bytes =
                              is_all_to_all(task) ? size * piece * dtype_size(dtype_wide(task->dtype)) : 0,
                          .hears_from_all = is_all_to_all(task)};
}

/* Past the first block, a pair of ranks whose part has ended exchanges nothing. */
static bool travels(struct range piece, size_t block) { return block == 0 || piece.count > 0; }

static void plan_all_to_all(const struct problem *problem, const struct shape *shape, size_t block,
                            struct plan *plan) {
    const struct task *task = problem->task;
    int size = problem->topology->size;
    for (int distance = 0; distance < size; distance++) {
        int peer = (problem->rank + distance) % size;
        struct range out = schedule_part(problem, shape, block, peer);
        struct range in =
            range_clip(part_in(task->recv_starts, task->count, peer), block * shape->piece, shape->piece);
        if (distance == 0) {
            plan_copy(plan, in_send(plan, out), in_recv(plan, in));
            continue;
        }
        if (travels(out, block)) plan_send(plan, peer, in_send(plan, out));
        if (!travels(in, block)) continue;
        if (task->send == task->recv)
            plan_copy(plan, plan_receive(plan, peer, in.count, false), in_recv(plan, in));
        else plan_recv(plan, peer, in_recv(plan, in));
    }
}

static void plan_rooted(const struct problem *problem, const struct shape *shape, size_t block,
                        struct plan *plan) {
    int root = problem->task->root;
    bool gathers = problem->task->kind == CALL_GATHER;
    struct range own = schedule_own_part(problem, shape, block);
    if (problem->rank != root) {
        if (own.count > 0 && gathers) plan_send(plan, root, in_send(plan, own));
        if (own.count > 0 && !gathers) plan_recv(plan, root, in_recv(plan, own));
        return;
    }
    for (int peer = 0; peer < problem->topology->size; peer++) {
        struct range part = schedule_part(problem, shape, block, peer);
        if (part.count == 0) continue;
        if (peer == root)
            plan_copy(plan, in_send(plan, gathers ? own : part), in_recv(plan, gathers ? part : own));
        else if (gathers) plan_recv(plan, peer, in_recv(plan, part));
        else plan_send(plan, peer, in_send(plan, part));
    }
}

static void pairwise_plan(const struct problem *problem, const struct shape *shape, size_t block,
                          struct plan *plan) {
    (is_all_to_all(problem->task) ? plan_all_to_all : plan_rooted)(problem, shape, block, plan);
}

static double pairwise_cost(const struct problem *problem, const struct network *network) {
    int size = problem->topology->size;
    return network->latency +
           (size - 1) * (network->overhead + schedule_bytes(problem) / size * network->per_byte);
}

const struct schedule PAIRWISE = {GSYNC_ALGORITHM_DIRECT,
                                  KIND(GATHER) | KIND(SCATTER) | KIND(ALLTOALL) | KIND(ALLTOALLV),
                                  pairwise_shape, pairwise_plan, pairwise_cost};
