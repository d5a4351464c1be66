/* Broadcast, gather, all-gather, scatter and all-to-all in shared memory. Each rank fetches what it needs. */
#include "base/copy.h"
#include "collective/shm/state.h"

/* What this rank takes from one source, in elements. */
struct shm_copy {
    struct range from; /* in the source's input */
    size_t to;         /* in this rank's output */
    int reader;        /* for pipelined_slot */
};

static struct shm_copy fetch_from(const struct direct *direct, const struct collective_args *args,
                                  int source) {
    int rank = direct->rank, size = direct->size;
    switch (args->kind) {
    case CALL_BROADCAST: return (struct shm_copy){{0, source == args->root ? args->count : 0}, 0, source};
    case CALL_SCATTER:
        return (struct shm_copy){source == args->root ? args_part(args, size, rank) : (struct range){0, 0}, 0,
                                 rank};
    case CALL_ALLTOALL:
        return (struct shm_copy){args_part(args, size, rank), args_part(args, size, source).start, rank};
    default: {
        struct range part = args_part(args, size, source);
        return (struct shm_copy){{0, args_delivers_to(args, rank) ? part.count : 0}, part.start, source};
    }
    }
}

static void copy(char *to, const char *from, size_t bytes) {
    if (to != from) copy_bytes(to, from, bytes);
}

static void copy_eager(struct direct *direct, const struct collective_args *args) {
    size_t element = dtype_size(args->dtype);
    for (int source = 0; source < direct->size; source++) {
        struct shm_copy fetch = fetch_from(direct, args, source);
        if (fetch.from.count == 0) continue;
        char *to = args->recv + fetch.to * element;
        const char *from = direct->buffers[source].send + fetch.from.start * element;
        if (source == direct->rank) copy(to, from, fetch.from.count * element);
        else shm_copy_out(direct, args, to, from, fetch.from.count * element);
    }
}

static void stage_piece(const struct pipelined_call *call, size_t round) {
    const struct direct *direct = call->direct;
    const struct collective_args *args = call->args;
    if (args->kind == CALL_SCATTER || args->kind == CALL_ALLTOALL) {
        pipelined_stage_parts(call, round);
        return;
    }
    size_t count =
        args->kind == CALL_BROADCAST ? args->count : args_part(args, direct->size, direct->rank).count;
    struct range piece = pipelined_piece(call, (struct range){0, count}, round);
    shm_copy_in(call->direct, args, pipelined_slot(call, direct->rank, round, direct->rank),
                args->send + piece.start * call->element, piece.count * call->element);
}

/* Each rank starts with its own, so that they do not all read one source at once. */
static void copy_pieces(const struct pipelined_call *call, size_t round) {
    const struct direct *direct = call->direct;
    for (int distance = 0; distance < direct->size; distance++) {
        int source = (direct->rank + distance) % direct->size;
        struct shm_copy fetch = fetch_from(direct, call->args, source);
        struct range piece = pipelined_piece(call, fetch.from, round);
        if (piece.count == 0) continue;
        const char *input = direct->buffers[source].send;
        char *to = call->args->recv + (fetch.to + round * call->piece) * call->element;
        size_t bytes = piece.count * call->element;
        if (input) copy(to, input + piece.start * call->element, bytes);
        else shm_copy_out(direct, call->args, to, pipelined_slot(call, source, round, fetch.reader), bytes);
    }
}

static void gather_fused(const struct pipelined_call *call, size_t round) {
    const struct collective_args *args = call->args;
    int rank = call->direct->rank, peer = !rank;
    size_t bytes = call->piece * call->element, at = round * bytes;
    const char *shared = call->direct->buffers[peer].send;
    copy(args->recv + args_part(args, 2, rank).start * call->element + at, args->send + at, bytes);
    struct copy_pair copies = {
        .from = {args->send + at + bytes, shared ? shared + at : pipelined_slot(call, peer, round, peer)},
        .to = {pipelined_slot(call, rank, round + 1, rank),
               args->recv + args_part(args, 2, peer).start * call->element + at}};
    copy_both(&copies, bytes);
}

const struct shm_ops SHM_COPY_OPS = {copy_eager, stage_piece, copy_pieces, NULL, gather_fused};
