/* The inside of a direct collective. */
#ifndef COLLECTIVE_SHM_STATE_H
#define COLLECTIVE_SHM_STATE_H

#include "collective/shm/shm.h"
#include "kernels/reduce.h"

/* A rank's buffers as this one reaches them; NULL for one that passes through that rank's slots. */
struct peer_buffers {
    const char *send;
    char *recv;
};

/* Where a rank writes, by turn and by trays used; see rank_block_of. */
struct eager_addresses {
    struct control_line *lines[2];
    char *eager_buffers[4];
};

struct direct {
    struct team *team;
    struct shm_area *memory;
    int rank, size;
    uint32_t sequence;    /* of the last post */
    uint64_t rounds_done; /* rounds before this call; like what follows, the same on all ranks */
    unsigned eager_uses;
    unsigned slots_swapped; /* a bit for each slot; see rank_block_of */

    unsigned distance; /* for copy_bytes_away */

    /* By rank. */
    struct eager_addresses *addresses;
    struct peer_buffers *buffers;
    const void **inputs;
    void **outputs;
    const void **claims;
};

/* In a post's flags. exposures[0] is the first buffer that is exposed, and [1] a second. */
enum { SHM_SEND_SHARED = 1, SHM_RECV_SHARED = 2, SHM_RECV_IS_SEND = 4, SHM_TRIED_EAGER = 8 };

/* One call that takes rounds. */
struct pipelined_call {
    struct direct *direct;
    const struct collective_args *args;
    size_t element; /* bytes */
    size_t piece;   /* elements of each part in a round */
    size_t rounds;
    bool swaps; /* what is staged is only read, so its lines end up with the reader */
    uint32_t flags;
    struct arena_location locations[2];
};

/* What differs between reducing and copying. */
struct shm_ops {
    /* Finishes a call whose inputs all lie in the posts. */
    void (*finish_eager)(struct direct *direct, const struct collective_args *args);
    /* Puts what others need in `round` into this rank's slot. */
    void (*stage)(const struct pipelined_call *call, size_t round);
    /* Once all have staged it. */
    void (*work)(const struct pipelined_call *call, size_t round);
    /* Once all have worked on it, takes results from this rank's slot. NULL if none come that way. */
    void (*collect)(const struct pipelined_call *call, size_t round);
    /* In an all-reduce or all-gather of two ranks: stages round + 1, works on `round` and collects round - 1,
     * in one loop. All those pieces must be whole. */
    void (*fused)(const struct pipelined_call *call, size_t round);
};

extern const struct shm_ops SHM_REDUCE_OPS, SHM_COPY_OPS;

/* Reading a line that another core has written takes it over, and writing there again would have to take it
 * back. So two ranks swap posts, trays and slots after each use, and each writes where it last read. */
static inline struct rank_block *rank_block_of(const struct direct *direct, int rank, size_t swaps) {
    return &direct->memory->blocks[direct->size == 2 ? rank ^ (int)(swaps & 1) : rank];
}

/* Where `source` stages what `reader` needs in `round`; with reader == source, what all need. */
static inline char *pipelined_slot(const struct pipelined_call *call, int source, size_t round, int reader) {
    const struct direct *direct = call->direct;
    size_t slot = (direct->rounds_done + round) % SHM_SLOTS,
           swaps = (direct->slots_swapped >> slot) + (call->swaps ? round / SHM_SLOTS : 0);
    int index = reader == source ? 0 : reader - (reader > source);
    return rank_block_of(direct, source, swaps)->slots[slot] + index * call->piece * call->element;
}

static inline struct range pipelined_piece(const struct pipelined_call *call, struct range part,
                                           size_t round) {
    return range_clip(part, round * call->piece, call->piece);
}

/* Of all the ranks' `inputs`, into the first `outputs`. */
static inline struct reduction shm_reduction(const struct direct *direct, const struct collective_args *args,
                                             int outputs) {
    return (struct reduction){.dtype = args->dtype,
                              .op = args->op,
                              .divisor = args_divisor(args, direct->size),
                              .input_count = direct->size,
                              .output_count = outputs,
                              .inputs = direct->inputs,
                              .outputs = direct->outputs};
}

/* Copies some of this rank's input to where its peers read it. */
void shm_copy_in(struct direct *direct, const struct collective_args *args, void *to, const void *from,
                 size_t bytes);

/* Copies what a peer has put out. */
void shm_copy_out(const struct direct *direct, const struct collective_args *args, void *to, const void *from,
                  size_t bytes);

/* Stages the piece of every other rank's part, each in that rank's lane. */
void pipelined_stage_parts(const struct pipelined_call *call, size_t round);

/* Whether `rank` is sent all of this kind's result, rather than none or only its part. */
static inline bool args_delivers_to(const struct collective_args *args, int rank) {
    return args->kind == CALL_REDUCE || args->kind == CALL_GATHER ? rank == args->root
                                                                  : args->kind != CALL_REDUCE_SCATTER;
}

/* Whether an input holds a part for each rank, rather than the same for all. */
static inline bool args_input_has_parts(const struct collective_args *args) {
    return args_reduces(args) || args->kind == CALL_SCATTER || args->kind == CALL_ALLTOALL;
}

static inline size_t args_longest_input(const struct collective_args *args, int size) {
    return args_input_has_parts(args) ? args_whole_count(args, size) : args->count;
}

/* Elements of the input of `rank` that others may need. */
static inline size_t args_input_count(const struct collective_args *args, int size, int rank) {
    switch (args->kind) {
    case CALL_BROADCAST:
    case CALL_SCATTER: return rank == args->root ? args_longest_input(args, size) : 0;
    case CALL_GATHER: return rank == args->root ? 0 : args_part(args, size, rank).count;
    case CALL_ALLGATHER: return args_part(args, size, rank).count;
    default: return args_longest_input(args, size);
    }
}

/* Whether ranks only give or only take, so that no lines come back to a giver in exchange. */
static inline bool args_is_one_way(const struct collective_args *args) {
    return args->kind == CALL_BROADCAST || args->kind == CALL_SCATTER || args->kind == CALL_GATHER;
}

static inline size_t shm_within_chunk(const struct direct *direct, size_t bytes) {
    size_t chunk = direct->team->config.chunk_bytes;
    return chunk ? min_size(chunk, bytes) : bytes;
}

/* `longest_bytes` is the longest input of any rank. */
gsync_status eager_run(struct direct *direct, const struct collective_args *args, const struct shm_ops *ops,
                       size_t longest_bytes);
gsync_status pipelined_run(struct direct *direct, const struct collective_args *args,
                           const struct shm_ops *ops);

/* Posts an all-reduce of two ranks with the input in a tray, and finishes it if the peer did so too. If the
 * peer exposed a buffer instead, both go on to rounds, and post again. */
gsync_status eager_try_allreduce(struct direct *direct, const struct collective_args *args, bool *finished);

#endif
