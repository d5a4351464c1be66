/* All-reduce, reduce and reduce-scatter in shared memory. */
#include "base/cache.h"
#include "base/copy.h"
#include "collective/shm/state.h"

static void reduce_from_posts(struct direct *direct, const struct task *task) {
    struct range range = {0, task->count};
    if (task->kind == CALL_REDUCE_SCATTER) range = task_part(task, direct->size, direct->rank);
    else if (!task_delivers_to(task, direct->rank)) return;
    if (range.count == 0) return;
    for (int rank = 0; rank < direct->size; rank++)
        direct->inputs[rank] = direct->views[rank].send + range.start * dtype_size(task->dtype);
    direct->outputs[0] = task->recv;
    struct reduction reduction = reduction_of(direct, task, 1);
    kernel_reduce(&reduction, range.count);
}

/* A result goes into the very lines that the input came from, which this core has just fetched. */
static void reduce_piece(const struct pass *pass, size_t round) {
    const struct direct *direct = pass->direct;
    const struct task *task = pass->task;
    struct range piece = pass_piece(pass, task_part(task, direct->size, direct->rank), round);
    if (piece.count == 0) return;
    size_t offset = piece.start * pass->element;
    int outputs = 0, claims = 0;
    for (int rank = 0; rank < direct->size; rank++) {
        const struct view *view = &direct->views[rank];
        char *slot = pass_slot(pass, rank, round, direct->rank);
        direct->inputs[rank] = view->send ? view->send + offset : slot;
        bool delivers = task_delivers_to(task, rank);
        if (delivers) direct->outputs[outputs++] = view->recv ? view->recv + offset : slot;
        if (delivers || !view->send)
            direct->claims[claims++] = delivers ? direct->outputs[outputs - 1] : slot;
    }
    if (task->kind == CALL_REDUCE_SCATTER)
        direct->claims[claims++] = direct->outputs[outputs++] =
            task->recv + round * pass->piece * pass->element;
    struct reduction reduction = reduction_of(direct, task, outputs);
    reduction.claims = direct->claims;
    if (cache_kind == CACHE_SHARING) reduction.claim_count = claims;
    kernel_reduce(&reduction, piece.count);
}

static void collect_pieces(const struct pass *pass, size_t round) {
    const struct direct *direct = pass->direct;
    for (int owner = 0; owner < direct->size; owner++) {
        struct range piece = pass_piece(pass, task_part(pass->task, direct->size, owner), round);
        if (owner != direct->rank && piece.count > 0)
            copy_bytes_taken(pass->task->recv + piece.start * pass->element,
                             pass_slot(pass, direct->rank, round, owner), piece.count * pass->element);
    }
}

static void reduce_fused(const struct pass *pass, size_t round) {
    const struct direct *direct = pass->direct;
    const struct task *task = pass->task;
    int rank = direct->rank, peer = !rank;
    size_t piece_bytes = pass->piece * pass->element;
    size_t mine = task_part(task, 2, rank).start * pass->element + round * piece_bytes;
    size_t theirs = task_part(task, 2, peer).start * pass->element + round * piece_bytes;
    char *slot = pass_slot(pass, peer, round, rank);
    const struct view *view = &direct->views[peer];
    direct->inputs[rank] = task->send + mine;
    direct->inputs[peer] = view->send ? view->send + mine : slot;
    direct->outputs[0] = task->recv + mine;
    direct->outputs[1] = view->recv ? view->recv + mine : slot;
    struct copy_pair copies = {
        .from = {task->send + theirs + piece_bytes, pass_slot(pass, rank, round - 1, peer)},
        .to = {pass_slot(pass, rank, round + 1, peer), task->recv + theirs - piece_bytes}};
    struct reduction reduction = reduction_of(direct, task, 2);
    kernel_reduce_and_copy(&reduction, &copies, pass->piece);
}

const struct movement REDUCING = {reduce_from_posts, pass_stage_parts, reduce_piece, collect_pieces,
                                  reduce_fused};
