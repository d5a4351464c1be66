/* All-reduce, reduce and reduce-scatter in shared memory. Streaming stores in place, and software prefetch
 * outside the fused loop, were no faster here. */
#include "base/cache.h"
#include "collective/shm/state.h"

static void reduce_eager(struct communicator *comm, const struct collective_args *args) {
    struct range range = {0, args->count};
    if (args->kind == CALL_REDUCE_SCATTER) range = args_part(args, comm->base.size, comm->base.rank);
    else if (!args_delivers_to(args, comm->base.rank)) return;
    if (range.count == 0) return;
    for (int rank = 0; rank < comm->base.size; rank++)
        comm->shm.inputs[rank] = comm->shm.buffers[rank].send + range.start * dtype_size(args->dtype);
    comm->shm.outputs[0] = args->recv;
    struct reduction reduction = shm_reduction(comm, args, 1);
    kernel_reduce(&reduction, range.count);
}

/* Outputs that are not also inputs are in no cache, and a plain store would first read each of their lines.
 * So a large call sums one tile at a time, and streams that to all outputs. */
static bool streams_results(const struct pipelined_call *call) {
    return cache_kind == CACHE_MOVING && call->flags & SHM_RECV_SHARED &&
           call->args->count * call->element >= UNCACHED_BYTES;
}

static void reduce_and_stream(const struct pipelined_call *call, struct reduction reduction, size_t count) {
    enum { TILE_BYTES = 16 << 10 };
    const struct communicator *comm = call->comm;
    alignas(CACHE_LINE) char tile[TILE_BYTES];
    int outputs = reduction.output_count;
    reduction.outputs = &(void *){tile};
    reduction.output_count = 1;
    for (size_t done = 0, bytes = count * call->element; done < bytes; done += TILE_BYTES) {
        size_t part = min_size(TILE_BYTES, bytes - done);
        kernel_reduce(&reduction, part / call->element);
        for (int i = 0; i < outputs; i++)
            copy_bytes_uncached((char *)comm->shm.outputs[i] + done, tile, part);
        for (int i = 0; i < reduction.input_count; i++)
            comm->shm.inputs[i] = (const char *)comm->shm.inputs[i] + part;
    }
}

/* A staged result overwrites the slot that the input came from, because this core has just fetched those
 * lines. A separate slot for results took over twice as long between distant cores. */
static void reduce_piece(const struct pipelined_call *call, size_t round) {
    const struct communicator *comm = call->comm;
    const struct collective_args *args = call->args;
    struct range piece = pipelined_piece(call, args_part(args, comm->base.size, comm->base.rank), round);
    if (piece.count == 0) return;
    size_t offset = piece.start * call->element;
    int outputs = 0, claims = 0;
    for (int rank = 0; rank < comm->base.size; rank++) {
        const struct peer_buffers *buffers = &comm->shm.buffers[rank];
        char *slot = pipelined_slot(call, rank, round, comm->base.rank);
        comm->shm.inputs[rank] = buffers->send ? buffers->send + offset : slot;
        bool delivers = args_delivers_to(args, rank);
        if (delivers) comm->shm.outputs[outputs++] = buffers->recv ? buffers->recv + offset : slot;
        if (delivers || !buffers->send)
            comm->shm.claims[claims++] = delivers ? comm->shm.outputs[outputs - 1] : slot;
    }
    if (args->kind == CALL_REDUCE_SCATTER)
        comm->shm.claims[claims++] = comm->shm.outputs[outputs++] =
            args->recv + round * call->piece * call->element;
    struct reduction reduction = shm_reduction(comm, args, outputs);
    reduction.claims = comm->shm.claims;
    if (cache_kind == CACHE_SHARING) reduction.claim_count = claims;
    if (streams_results(call)) reduce_and_stream(call, reduction, piece.count);
    else kernel_reduce(&reduction, piece.count);
}

static void collect_pieces(const struct pipelined_call *call, size_t round) {
    const struct communicator *comm = call->comm;
    for (int owner = 0; owner < comm->base.size; owner++) {
        struct range piece = pipelined_piece(call, args_part(call->args, comm->base.size, owner), round);
        if (owner != comm->base.rank && piece.count > 0)
            copy_bytes_taken(call->args->recv + piece.start * call->element,
                             pipelined_slot(call, comm->base.rank, round, owner),
                             piece.count * call->element);
    }
}

const struct shm_ops SHM_REDUCE_OPS = {reduce_eager, pipelined_stage_parts, reduce_piece, collect_pieces};
