/* The layout of the shared area, and what the files of this folder share. */
#ifndef COLLECTIVE_SHM_STATE_H
#define COLLECTIVE_SHM_STATE_H

#include "base/copy.h"
#include "collective/communicator.h"
#include "kernels/reduce.h"
#include "transport/shm/segment.h"

enum {
    SHM_INLINE_BYTES = CACHE_LINE / 2,
    SHM_EAGER_BUFFER_BYTES = 32 << 10,
    SHM_SLOTS = 3,
    SHM_SLOT_BYTES = 1 << 20,
    /* In huge pages, slots that lay a power of two apart would all use the same sets of the caches. */
    SHM_SLOT_PADDING = 45 << 10
};

/* A rank announces each call in a control line. A payload of up to SHM_INLINE_BYTES travels inline, in the
 * same cache line as the flag that peers poll. */
struct control_line {
    alignas(LINE_PAIR_BYTES) _Atomic uint32_t sequence; /* the flag, stored last */
    uint32_t flags;
    char signature[sizeof(struct call_signature) - sizeof(uint64_t)]; /* without the call's number */
    union {
        struct arena_location locations[2];
        char payload[SHM_INLINE_BYTES];
    };
};

/* Each rank has a block, and only that rank writes its first two fields. Control lines and eager buffers are
 * double-buffered, which is enough because no rank can get two announcements ahead of another. */
struct rank_block {
    alignas(LINE_PAIR_BYTES) _Atomic uint32_t rounds_done; /* over all pipelined calls */
    _Atomic bool aborted; /* the rank has failed, and no longer touches any peer's buffers */
    struct control_line lines[2];
    /* Those who wait for this rank sleep here, so that its progress wakes no other sleeper. */
    alignas(LINE_PAIR_BYTES) struct event_count event_count;
    alignas(4096) char eager_buffers[2][SHM_EAGER_BUFFER_BYTES];
    char slots[SHM_SLOTS][SHM_SLOT_BYTES + SHM_SLOT_PADDING]; /* for staging in the pipelined protocol */
};

/* The layout of the area that the shm transport reserves at the start of its segment. The abort flag is
 * indexed by the parity of the sequence number, so that a slow rank can still finish the previous call. */
struct shm_area {
    alignas(LINE_PAIR_BYTES) _Atomic bool failed[2];
    struct rank_block blocks[];
};

/* These are a rank's buffers as mapped in this process. One that is staged through that rank's slots is
 * NULL. */
struct peer_buffers {
    const char *send;
    char *recv;
    size_t skew; /* bytes by which its pieces are shifted in its slots */
};

/* These are where a rank writes, indexed by `sequence` and by `eager_uses`. They are computed once, to keep
 * rank_block_of off the small-message path. */
struct eager_addresses {
    struct control_line *lines[2];
    char *eager_buffers[4];
};

/* The flags of a control line. locations[0] describes the first buffer that is shared, and [1] the second. */
enum {
    SHM_SEND_SHARED = 1,
    SHM_RECV_SHARED = 2,
    SHM_RECV_IS_SEND = 4,
    SHM_TRIED_EAGER = 8,
    SHM_HOST_BUSY = 16,
    SHM_SKEW_SHIFT = 8 /* the bits from here on hold the skew; see two_ranks.h */
};

/* The state of one call in the pipelined protocol. */
struct pipelined_call {
    struct communicator *comm;
    const struct collective_args *args;
    size_t element; /* bytes */
    size_t piece;   /* elements of each part in a round */
    size_t rounds;
    bool swaps;      /* what is staged is only read, so its lines end up with the reader */
    bool finds_busy; /* this rank does; all follow that in the next call, since this one is already cut up */
    uint32_t flags;
    struct arena_location locations[2];
};

/* These are the steps in which reducing and copying collectives differ. */
struct shm_ops {
    /* Computes this rank's result once all inputs have arrived eagerly. */
    void (*finish_eager)(struct communicator *comm, const struct collective_args *args);
    /* Puts what others need in `round` into this rank's slot. */
    void (*stage)(const struct pipelined_call *call, size_t round);
    /* Reduces or copies this rank's share of `round`, once all ranks have staged it. */
    void (*work)(const struct pipelined_call *call, size_t round);
    /* Copies the results of `round` out of this rank's slot, once all ranks have worked on it. It is NULL if
     * results never pass through slots. */
    void (*collect)(const struct pipelined_call *call, size_t round);
};

extern const struct shm_ops SHM_REDUCE_OPS, SHM_COPY_OPS;

/* Returns the block that `rank` writes after `swaps` swaps. Only two ranks swap; see two_ranks.h. */
static inline struct rank_block *rank_block_of(const struct communicator *comm, int rank, size_t swaps) {
    return &comm->shm.area->blocks[rank ^ (swaps & comm->shm.swap_mask)];
}

static inline struct control_line *control_line_of(const struct communicator *comm, int rank) {
    return comm->shm.addresses[rank].lines[comm->shm.sequence & 1];
}

/* Returns where `source` stages what `reader` needs in `round`. With reader == source, that is the place for
 * what all ranks need. */
static inline char *pipelined_slot(const struct pipelined_call *call, int source, size_t round, int reader) {
    const struct communicator *comm = call->comm;
    size_t slot = (comm->shm.rounds_done + round) % SHM_SLOTS,
           swaps = (comm->shm.slots_swapped >> slot) + (call->swaps ? round / SHM_SLOTS : 0);
    int index = reader == source ? 0 : reader - (reader > source);
    return rank_block_of(comm, source, swaps)->slots[slot] + comm->shm.buffers[source].skew +
           index * call->piece * call->element;
}

static inline struct range pipelined_piece(const struct pipelined_call *call, struct range part,
                                           size_t round) {
    return range_clip(part, round * call->piece, call->piece);
}

/* Describes the reduction of all ranks' shm.inputs into the first `outputs` of shm.outputs. */
static inline struct reduction shm_reduction(const struct communicator *comm,
                                             const struct collective_args *args, int outputs) {
    return (struct reduction){.dtype = args->dtype,
                              .op = args->op,
                              .divisor = args_divisor(args, comm->base.size),
                              .input_count = comm->base.size,
                              .output_count = outputs,
                              .inputs = comm->shm.inputs,
                              .outputs = comm->shm.outputs};
}

/* Stages this round's piece of every other rank's part. */
void pipelined_stage_parts(const struct pipelined_call *call, size_t round);

/* Returns whether `rank` receives the whole result, rather than none of it or only its own part. */
static inline bool args_delivers_to(const struct collective_args *args, int rank) {
    return args->kind == CALL_REDUCE || args->kind == CALL_GATHER ? rank == args->root
                                                                  : args->kind != CALL_REDUCE_SCATTER;
}

/* Returns whether an input holds a part for each rank, rather than the same data for all. */
static inline bool args_input_has_parts(const struct collective_args *args) {
    return args_reduces(args) || args->kind == CALL_SCATTER || args->kind == CALL_ALLTOALL;
}

static inline size_t args_longest_input(const struct collective_args *args, int size) {
    return args_input_has_parts(args) ? args_whole_count(args, size) : args->count;
}

/* Returns the elements of the input of `rank` that other ranks may need. */
static inline size_t args_input_count(const struct collective_args *args, int size, int rank) {
    switch (args->kind) {
    case CALL_BROADCAST:
    case CALL_SCATTER: return rank == args->root ? args_longest_input(args, size) : 0;
    case CALL_GATHER: return rank == args->root ? 0 : args_part(args, size, rank).count;
    case CALL_ALLGATHER: return args_part(args, size, rank).count;
    default: return args_longest_input(args, size);
    }
}

/* Returns whether each rank only sends or only receives, so that no cache lines come back to a sender. */
static inline bool args_is_one_way(const struct collective_args *args) {
    return args->kind == CALL_BROADCAST || args->kind == CALL_SCATTER || args->kind == CALL_GATHER;
}

static inline void shm_copy(char *to, const char *from, size_t bytes) {
    if (to != from) copy_bytes(to, from, bytes);
}

/* Copies some of this rank's input into the shared memory where its peers read it. */
static inline void shm_copy_in(struct communicator *comm, const struct collective_args *args, void *to,
                               const void *from, size_t bytes) {
    if (args_is_one_way(args) && bytes > SHM_INLINE_BYTES)
        copy_bytes_away(to, from, bytes, &comm->shm.distance);
    else copy_bytes(to, from, bytes);
}

static inline size_t shm_within_chunk(const struct communicator *comm, size_t bytes) {
    size_t chunk = comm->base.config.chunk_bytes;
    return chunk ? min_size(chunk, bytes) : bytes;
}

/* `longest_bytes` is the longest input of any rank. */
gsync_status eager_run(struct communicator *comm, const struct collective_args *args,
                       const struct shm_ops *ops, size_t longest_bytes);
gsync_status pipelined_run(struct communicator *comm, const struct collective_args *args,
                           const struct shm_ops *ops);

/* Tries an all-reduce eagerly, and sets *finished if the peer did the same; see two_ranks.h. */
gsync_status eager_try_allreduce(struct communicator *comm, const struct collective_args *args,
                                 bool *finished);

#endif
