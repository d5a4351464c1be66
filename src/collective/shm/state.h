/* The inside of a direct collective. */
#ifndef COLLECTIVE_SHM_STATE_H
#define COLLECTIVE_SHM_STATE_H

#include "collective/shm/shm.h"
#include "kernels/reduce.h"

/* A rank's buffers as this one reaches them; NULL for one that passes through that rank's slots. */
struct view {
    const char *send;
    char *recv;
};

/* Where a rank writes, by turn and by trays used; see desk_of. */
struct places {
    struct post *posts[2];
    char *trays[4];
};

struct direct {
    struct team *team;
    struct segment_memory *memory;
    int rank, size;
    uint32_t turn; /* of the last post */
    uint64_t tick; /* rounds before this call; like what follows, the same on all ranks */
    unsigned trays_used;
    unsigned slots_swapped; /* a bit for each slot; see desk_of */

    unsigned distance; /* for copy_bytes_away */

    /* By rank. */
    struct places *places;
    struct view *views;
    const void **inputs;
    void **outputs;
    const void **claims;
};

/* In a post's flags. exposures[0] is the first buffer that is exposed, and [1] a second. */
enum { SEND_EXPOSED = 1, RECV_EXPOSED = 2, RECV_IS_SEND = 4, TRAY_OFFERED = 8 };

/* One call that takes rounds. */
struct pass {
    struct direct *direct;
    const struct task *task;
    size_t element; /* bytes */
    size_t piece;   /* elements of each part in a round */
    size_t rounds;
    bool swaps; /* what is staged is only read, so its lines end up with the reader */
    uint32_t flags;
    struct exposure exposures[2];
};

/* What differs between reducing and copying. */
struct movement {
    /* Finishes a call whose inputs all lie in the posts. */
    void (*from_posts)(struct direct *direct, const struct task *task);
    /* Puts what others need in `round` into this rank's slot. */
    void (*stage)(const struct pass *pass, size_t round);
    /* Once all have staged it. */
    void (*work)(const struct pass *pass, size_t round);
    /* Once all have worked on it, takes results from this rank's slot. NULL if none come that way. */
    void (*collect)(const struct pass *pass, size_t round);
    /* In an all-reduce or all-gather of two ranks: stages round + 1, works on `round` and collects round - 1,
     * in one loop. All those pieces must be whole. */
    void (*fused)(const struct pass *pass, size_t round);
};

extern const struct movement REDUCING, COPYING;

/* Reading a line that another core has written takes it over, and writing there again would have to take it
 * back. So two ranks swap posts, trays and slots after each use, and each writes where it last read. */
static inline struct desk *desk_of(const struct direct *direct, int rank, size_t swaps) {
    return &direct->memory->desks[direct->size == 2 ? rank ^ (int)(swaps & 1) : rank];
}

/* Where `source` stages what `reader` needs in `round`; with reader == source, what all need. */
static inline char *pass_slot(const struct pass *pass, int source, size_t round, int reader) {
    const struct direct *direct = pass->direct;
    size_t slot = (direct->tick + round) % SLOTS,
           swaps = (direct->slots_swapped >> slot) + (pass->swaps ? round / SLOTS : 0);
    int lane = reader == source ? 0 : reader - (reader > source);
    return desk_of(direct, source, swaps)->slots[slot] + lane * pass->piece * pass->element;
}

static inline struct range pass_piece(const struct pass *pass, struct range part, size_t round) {
    return range_clip(part, round * pass->piece, pass->piece);
}

/* Of all the ranks' `inputs`, into the first `outputs`. */
static inline struct reduction reduction_of(const struct direct *direct, const struct task *task,
                                            int outputs) {
    return (struct reduction){.dtype = task->dtype,
                              .op = task->op,
                              .divisor = task_divisor(task, direct->size),
                              .input_count = direct->size,
                              .output_count = outputs,
                              .inputs = direct->inputs,
                              .outputs = direct->outputs};
}

/* Copies some of this rank's input to where its peers read it. */
void put_out(struct direct *direct, const struct task *task, void *to, const void *from, size_t bytes);

/* Copies what a peer has put out. */
void take_in(const struct direct *direct, const struct task *task, void *to, const void *from, size_t bytes);

/* Stages the piece of every other rank's part, each in that rank's lane. */
void pass_stage_parts(const struct pass *pass, size_t round);

/* Whether `rank` is sent all of this kind's result, rather than none or only its part. */
static inline bool task_delivers_to(const struct task *task, int rank) {
    return task->kind == CALL_REDUCE || task->kind == CALL_GATHER ? rank == task->root
                                                                  : task->kind != CALL_REDUCE_SCATTER;
}

/* Whether an input holds a part for each rank, rather than the same for all. */
static inline bool is_dealt_out(const struct task *task) {
    return task_reduces(task) || task->kind == CALL_SCATTER || task->kind == CALL_ALLTOALL;
}

static inline size_t longest_input(const struct task *task, int size) {
    return is_dealt_out(task) ? task_whole_count(task, size) : task->count;
}

/* Elements of the input of `rank` that others may need. */
static inline size_t input_count(const struct task *task, int size, int rank) {
    switch (task->kind) {
    case CALL_BROADCAST:
    case CALL_SCATTER: return rank == task->root ? longest_input(task, size) : 0;
    case CALL_GATHER: return rank == task->root ? 0 : task_part(task, size, rank).count;
    case CALL_ALLGATHER: return task_part(task, size, rank).count;
    default: return longest_input(task, size);
    }
}

/* Whether ranks only give or only take, so that no lines come back to a giver in exchange. */
static inline bool is_one_way(const struct task *task) {
    return task->kind == CALL_BROADCAST || task->kind == CALL_SCATTER || task->kind == CALL_GATHER;
}

static inline size_t within_chunk(const struct direct *direct, size_t bytes) {
    size_t chunk = direct->team->config.chunk_bytes;
    return chunk ? min_size(chunk, bytes) : bytes;
}

/* `longest_bytes` is the longest input of any rank. */
gsync_status run_in_posts(struct direct *direct, const struct task *task, const struct movement *movement,
                          size_t longest_bytes);
gsync_status run_in_rounds(struct direct *direct, const struct task *task, const struct movement *movement);

/* Posts an all-reduce of two ranks with the input in a tray, and finishes it if the peer did so too. If the
 * peer exposed a buffer instead, both go on to rounds, and post again. */
gsync_status offer_tray(struct direct *direct, const struct task *task, bool *finished);

#endif
