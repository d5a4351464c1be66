/* Every special case of the shared-memory collectives for a group of two ranks. None of them changes a
 * result. They are inline because several are on the small-message path.
 *
 * With two ranks, the cost of a call is mostly that of moving cache lines between two cores, and each line
 * has just one reader. That allows four things.
 *
 * 1. Swapped blocks. A core that reads a line which the other has written takes the line over, and the writer
 * would have to take it back to write there again. So the ranks swap control lines, eager buffers and slots
 * after each use, and each writes where it last read. rank_block_of does this when `swap_mask` is 1. The
 * reader also claims those lines, which means that it prefetches them for writing.
 *
 * 2. A higher eager limit. Up to TWO_RANKS_EAGER_BYTES, one synchronization saves more than splitting the
 * sums would, unless a buffer can be used zero-copy. A rank cannot know what its peer passed, so a rank with
 * private buffers tries the eager protocol and sets SHM_TRIED_EAGER. If the peer did not do the same, both
 * announce again and run the pipelined protocol.
 *
 * 3. Fused rounds. An all-reduce or all-gather stages the next piece, works on the current one and collects
 * the previous one in a single loop, which keeps more cache misses in flight than three loops do.
 *
 * 4. Skewed slots. A buffer from malloc starts within a cache line. A rank shifts what it stages by as much,
 * so that if both ranks' buffers are alike, the fused loop can align all its arrays at once. */
#ifndef COLLECTIVE_SHM_TWO_RANKS_H
#define COLLECTIVE_SHM_TWO_RANKS_H

#include "base/cache.h"
#include "collective/shm/state.h"

/* All the arrays of a fused round must stay in the second-level cache. No other piece from 8 to 64 KiB was
 * faster, so the size does not follow the cache's. */
enum { TWO_RANKS_PIECE_BYTES = 32 << 10, TWO_RANKS_EAGER_BYTES = 24 << 10 };

static inline bool two_ranks(const struct communicator *comm) { return comm->base.size == 2; }

/* The peer's control line will hold this rank's next announcement. On CPUs where a read leaves a line shared,
 * the peer's polling would undo the claim. */
static inline void two_ranks_claim_control_line(const struct communicator *comm,
                                                const struct control_line *line) {
    if (two_ranks(comm) && cache_kind != CACHE_SHARING) cache_claim_line(line);
}

/* Returns whether to claim the peer's eager buffer. On the other CPUs, reading it takes it over already. */
static inline bool two_ranks_claim_eager_buffers(const struct communicator *comm) {
    return two_ranks(comm) && cache_kind == CACHE_SHARING;
}

static inline const void **two_ranks_peer_input(const struct communicator *comm) {
    return &comm->shm.inputs[!comm->base.rank];
}

/* Returns whether this rank will next write to the lines that it copies out of. */
static inline bool two_ranks_reuse_lines(const struct communicator *comm,
                                         const struct collective_args *args) {
    return two_ranks(comm) && !args_is_one_way(args);
}

static inline bool two_ranks_try_eager(const struct pipelined_call *call) {
    return !call->flags && two_ranks(call->comm) && call->args->kind == CALL_ALLREDUCE &&
           call->args->count * call->element <= shm_within_chunk(call->comm, TWO_RANKS_EAGER_BYTES);
}

static inline bool two_ranks_peer_tried_eager(const struct communicator *comm) {
    return two_ranks(comm) && control_line_of(comm, !comm->base.rank)->flags & SHM_TRIED_EAGER;
}

static inline bool two_ranks_can_fuse(const struct pipelined_call *call) {
    return two_ranks(call->comm) &&
           (call->args->kind == CALL_ALLREDUCE || call->args->kind == CALL_ALLGATHER);
}

static inline size_t two_ranks_skew(const struct pipelined_call *call) {
    const struct collective_args *args = call->args;
    if (!two_ranks_can_fuse(call) || cache_kind == CACHE_SHARING) return 0;
    size_t staged = args->kind == CALL_ALLREDUCE ? args_part(args, 2, !call->comm->base.rank).start : 0;
    return ((uintptr_t)args->send + staged * call->element) % CACHE_LINE & -call->element;
}

/* The rounds from 1 to below the result are fused, since a fused round needs whole pieces before and after
 * it. On CPUs where a read leaves a line shared, separate loops are faster. */
static inline size_t two_ranks_fused_end(const struct pipelined_call *call) {
    if (!two_ranks_can_fuse(call) || cache_kind == CACHE_SHARING) return 0;
    size_t whole =
        min_size(args_part(call->args, 2, 0).count, args_part(call->args, 2, 1).count) / call->piece;
    return whole > 0 ? whole - 1 : 0;
}

static inline void two_ranks_allreduce_round(const struct pipelined_call *call, size_t round) {
    const struct communicator *comm = call->comm;
    const struct collective_args *args = call->args;
    int rank = comm->base.rank, peer = !rank;
    size_t piece_bytes = call->piece * call->element;
    size_t mine = args_part(args, 2, rank).start * call->element + round * piece_bytes;
    size_t theirs = args_part(args, 2, peer).start * call->element + round * piece_bytes;
    char *slot = pipelined_slot(call, peer, round, rank);
    const struct peer_buffers *buffers = &comm->shm.buffers[peer];
    comm->shm.inputs[rank] = args->send + mine;
    comm->shm.inputs[peer] = buffers->send ? buffers->send + mine : slot;
    comm->shm.outputs[0] = args->recv + mine;
    comm->shm.outputs[1] = buffers->recv ? buffers->recv + mine : slot;
    struct copy_pair copies = {
        .from = {args->send + theirs + piece_bytes, pipelined_slot(call, rank, round - 1, peer)},
        .to = {pipelined_slot(call, rank, round + 1, peer), args->recv + theirs - piece_bytes}};
    struct reduction reduction = shm_reduction(comm, args, 2);
    kernel_reduce_and_copy(&reduction, &copies, call->piece);
}

static inline void two_ranks_allgather_round(const struct pipelined_call *call, size_t round) {
    const struct collective_args *args = call->args;
    int rank = call->comm->base.rank, peer = !rank;
    size_t bytes = call->piece * call->element, at = round * bytes;
    const char *shared = call->comm->shm.buffers[peer].send;
    shm_copy(args->recv + args_part(args, 2, rank).start * call->element + at, args->send + at, bytes);
    struct copy_pair copies = {
        .from = {args->send + at + bytes, shared ? shared + at : pipelined_slot(call, peer, round, peer)},
        .to = {pipelined_slot(call, rank, round + 1, rank),
               args->recv + args_part(args, 2, peer).start * call->element + at}};
    copy_both(&copies, bytes);
}

/* Stages round + 1, works on `round`, and in an all-reduce collects round - 1. */
static inline void two_ranks_fused_round(const struct pipelined_call *call, size_t round) {
    (call->args->kind == CALL_ALLREDUCE ? two_ranks_allreduce_round : two_ranks_allgather_round)(call, round);
}

#endif
