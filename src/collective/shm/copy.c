/* Broadcast, gather, all-gather, scatter and all-to-all in shared memory. Each rank fetches what it needs. */
#include "base/copy.h"
#include "collective/shm/state.h"

/* What this rank takes from one source, in elements. */
struct fetch {
    struct range from; /* in the source's input */
    size_t to;         /* in this rank's output */
    int reader;        /* for pass_slot */
};

static struct fetch fetch_from(const struct direct *direct, const struct task *task, int source) {
    int rank = direct->rank, size = direct->size;
    switch (task->kind) {
    case CALL_BROADCAST: return (struct fetch){{0, source == task->root ? task->count : 0}, 0, source};
    case CALL_SCATTER:
        return (struct fetch){source == task->root ? task_part(task, size, rank) : (struct range){0, 0}, 0,
                              rank};
    case CALL_ALLTOALL:
        return (struct fetch){task_part(task, size, rank), task_part(task, size, source).start, rank};
    default: {
        struct range part = task_part(task, size, source);
        return (struct fetch){{0, task_delivers_to(task, rank) ? part.count : 0}, part.start, source};
    }
    }
}

static void copy(char *to, const char *from, size_t bytes) {
    if (to != from) copy_bytes(to, from, bytes);
}

static void copy_from_posts(struct direct *direct, const struct task *task) {
    size_t element = dtype_size(task->dtype);
    for (int source = 0; source < direct->size; source++) {
        struct fetch fetch = fetch_from(direct, task, source);
        if (fetch.from.count == 0) continue;
        char *to = task->recv + fetch.to * element;
        const char *from = direct->views[source].send + fetch.from.start * element;
        if (source == direct->rank) copy(to, from, fetch.from.count * element);
        else take_in(direct, task, to, from, fetch.from.count * element);
    }
}

static void stage_piece(const struct pass *pass, size_t round) {
    const struct direct *direct = pass->direct;
    const struct task *task = pass->task;
    if (task->kind == CALL_SCATTER || task->kind == CALL_ALLTOALL) {
        pass_stage_parts(pass, round);
        return;
    }
    size_t count =
        task->kind == CALL_BROADCAST ? task->count : task_part(task, direct->size, direct->rank).count;
    struct range piece = pass_piece(pass, (struct range){0, count}, round);
    put_out(pass->direct, task, pass_slot(pass, direct->rank, round, direct->rank),
            task->send + piece.start * pass->element, piece.count * pass->element);
}

/* Each rank starts with its own, so that they do not all read one source at once. */
static void copy_pieces(const struct pass *pass, size_t round) {
    const struct direct *direct = pass->direct;
    for (int distance = 0; distance < direct->size; distance++) {
        int source = (direct->rank + distance) % direct->size;
        struct fetch fetch = fetch_from(direct, pass->task, source);
        struct range piece = pass_piece(pass, fetch.from, round);
        if (piece.count == 0) continue;
        const char *input = direct->views[source].send;
        char *to = pass->task->recv + (fetch.to + round * pass->piece) * pass->element;
        size_t bytes = piece.count * pass->element;
        if (input) copy(to, input + piece.start * pass->element, bytes);
        else take_in(direct, pass->task, to, pass_slot(pass, source, round, fetch.reader), bytes);
    }
}

static void gather_fused(const struct pass *pass, size_t round) {
    const struct task *task = pass->task;
    int rank = pass->direct->rank, peer = !rank;
    size_t bytes = pass->piece * pass->element, at = round * bytes;
    const char *exposed = pass->direct->views[peer].send;
    copy(task->recv + task_part(task, 2, rank).start * pass->element + at, task->send + at, bytes);
    struct copy_pair copies = {
        .from = {task->send + at + bytes, exposed ? exposed + at : pass_slot(pass, peer, round, peer)},
        .to = {pass_slot(pass, rank, round + 1, rank),
               task->recv + task_part(task, 2, peer).start * pass->element + at}};
    copy_both(&copies, bytes);
}

const struct movement COPYING = {copy_from_posts, stage_piece, copy_pieces, NULL, gather_fused};
