/* Broadcast, gather, all-gather, scatter and all-to-all in shared memory. Each rank pulls what it needs. */
#include "collective/shm/two_ranks.h"

/* This is what one rank copies from one source, in elements. */
struct shm_fetch {
    struct range from; /* in the source's input */
    size_t to;         /* in this rank's output */
    int reader;        /* for pipelined_slot */
};

static struct shm_fetch fetch_from(const struct communicator *comm, const struct collective_args *args,
                                   int source) {
    int rank = comm->base.rank, size = comm->base.size;
    switch (args->kind) {
    case CALL_BROADCAST: return (struct shm_fetch){{0, source == args->root ? args->count : 0}, 0, source};
    case CALL_SCATTER:
        return (struct shm_fetch){source == args->root ? args_part(args, size, rank) : (struct range){0, 0},
                                  0, rank};
    case CALL_ALLTOALL:
        return (struct shm_fetch){args_part(args, size, rank), args_part(args, size, source).start, rank};
    default: {
        struct range part = args_part(args, size, source);
        return (struct shm_fetch){{0, args_delivers_to(args, rank) ? part.count : 0}, part.start, source};
    }
    }
}

/* Copies what a peer has put into shared memory. A large output is in no cache, so it is streamed. */
static void copy_out(const struct communicator *comm, const struct collective_args *args, void *to,
                     const void *from, size_t bytes) {
    if (two_ranks_reuse_lines(comm, args)) copy_bytes_taken(to, from, bytes);
    else if (args->count * dtype_size(args->dtype) >= UNCACHED_BYTES) copy_bytes_uncached(to, from, bytes);
    else copy_bytes(to, from, bytes);
}

static void copy_eager(struct communicator *comm, const struct collective_args *args) {
    size_t element = dtype_size(args->dtype);
    for (int source = 0; source < comm->base.size; source++) {
        struct shm_fetch fetch = fetch_from(comm, args, source);
        if (fetch.from.count == 0) continue;
        char *to = args->recv + fetch.to * element;
        const char *from = comm->shm.buffers[source].send + fetch.from.start * element;
        if (source == comm->base.rank) shm_copy(to, from, fetch.from.count * element);
        else copy_out(comm, args, to, from, fetch.from.count * element);
    }
}

static void stage_piece(const struct pipelined_call *call, size_t round) {
    const struct communicator *comm = call->comm;
    const struct collective_args *args = call->args;
    if (args->kind == CALL_SCATTER || args->kind == CALL_ALLTOALL) {
        pipelined_stage_parts(call, round);
        return;
    }
    size_t count =
        args->kind == CALL_BROADCAST ? args->count : args_part(args, comm->base.size, comm->base.rank).count;
    struct range piece = pipelined_piece(call, (struct range){0, count}, round);
    shm_copy_in(call->comm, args, pipelined_slot(call, comm->base.rank, round, comm->base.rank),
                args->send + piece.start * call->element, piece.count * call->element);
}

/* Each rank starts with its own data, so that the ranks do not all read one source at once. */
static void copy_pieces(const struct pipelined_call *call, size_t round) {
    const struct communicator *comm = call->comm;
    for (int distance = 0; distance < comm->base.size; distance++) {
        int source = (comm->base.rank + distance) % comm->base.size;
        struct shm_fetch fetch = fetch_from(comm, call->args, source);
        struct range piece = pipelined_piece(call, fetch.from, round);
        if (piece.count == 0) continue;
        const char *input = comm->shm.buffers[source].send;
        char *to = call->args->recv + (fetch.to + round * call->piece) * call->element;
        size_t bytes = piece.count * call->element;
        if (input) shm_copy(to, input + piece.start * call->element, bytes);
        else copy_out(comm, call->args, to, pipelined_slot(call, source, round, fetch.reader), bytes);
    }
}

const struct shm_ops SHM_COPY_OPS = {copy_eager, stage_piece, copy_pieces, NULL};
