/* All-reduce, reduce and reduce-scatter in shared memory. */
#include "base/cache.h"
#include "base/copy.h"
#include "collective/shm/state.h"

static void reduce_eager(struct direct *direct, const struct collective_args *args) {
    struct range range = {0, args->count};
    if (args->kind == CALL_REDUCE_SCATTER) range = args_part(args, direct->size, direct->rank);
    else if (!args_delivers_to(args, direct->rank)) return;
    if (range.count == 0) return;
    for (int rank = 0; rank < direct->size; rank++)
        direct->inputs[rank] = direct->buffers[rank].send + range.start * dtype_size(args->dtype);
    direct->outputs[0] = args->recv;
    struct reduction reduction = shm_reduction(direct, args, 1);
    kernel_reduce(&reduction, range.count);
}

/* A result goes into the very lines that the input came from, which this core has just fetched. */
static void reduce_piece(const struct pipelined_call *call, size_t round) {
    const struct direct *direct = call->direct;
    const struct collective_args *args = call->args;
    struct range piece = pipelined_piece(call, args_part(args, direct->size, direct->rank), round);
    if (piece.count == 0) return;
    size_t offset = piece.start * call->element;
    int outputs = 0, claims = 0;
    for (int rank = 0; rank < direct->size; rank++) {
        const struct peer_buffers *buffers = &direct->buffers[rank];
        char *slot = pipelined_slot(call, rank, round, direct->rank);
        direct->inputs[rank] = buffers->send ? buffers->send + offset : slot;
        bool delivers = args_delivers_to(args, rank);
        if (delivers) direct->outputs[outputs++] = buffers->recv ? buffers->recv + offset : slot;
        if (delivers || !buffers->send)
            direct->claims[claims++] = delivers ? direct->outputs[outputs - 1] : slot;
    }
    if (args->kind == CALL_REDUCE_SCATTER)
        direct->claims[claims++] = direct->outputs[outputs++] =
            args->recv + round * call->piece * call->element;
    struct reduction reduction = shm_reduction(direct, args, outputs);
    reduction.claims = direct->claims;
    if (cache_kind == CACHE_SHARING) reduction.claim_count = claims;
    kernel_reduce(&reduction, piece.count);
}

static void collect_pieces(const struct pipelined_call *call, size_t round) {
    const struct direct *direct = call->direct;
    for (int owner = 0; owner < direct->size; owner++) {
        struct range piece = pipelined_piece(call, args_part(call->args, direct->size, owner), round);
        if (owner != direct->rank && piece.count > 0)
            copy_bytes_taken(call->args->recv + piece.start * call->element,
                             pipelined_slot(call, direct->rank, round, owner), piece.count * call->element);
    }
}

static void reduce_fused(const struct pipelined_call *call, size_t round) {
    const struct direct *direct = call->direct;
    const struct collective_args *args = call->args;
    int rank = direct->rank, peer = !rank;
    size_t piece_bytes = call->piece * call->element;
    size_t mine = args_part(args, 2, rank).start * call->element + round * piece_bytes;
    size_t theirs = args_part(args, 2, peer).start * call->element + round * piece_bytes;
    char *slot = pipelined_slot(call, peer, round, rank);
    const struct peer_buffers *buffers = &direct->buffers[peer];
    direct->inputs[rank] = args->send + mine;
    direct->inputs[peer] = buffers->send ? buffers->send + mine : slot;
    direct->outputs[0] = args->recv + mine;
    direct->outputs[1] = buffers->recv ? buffers->recv + mine : slot;
    struct copy_pair copies = {
        .from = {args->send + theirs + piece_bytes, pipelined_slot(call, rank, round - 1, peer)},
        .to = {pipelined_slot(call, rank, round + 1, peer), args->recv + theirs - piece_bytes}};
    struct reduction reduction = shm_reduction(direct, args, 2);
    kernel_reduce_and_copy(&reduction, &copies, call->piece);
}

const struct shm_ops SHM_REDUCE_OPS = {reduce_eager, pipelined_stage_parts, reduce_piece, collect_pieces,
                                       reduce_fused};
