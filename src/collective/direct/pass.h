/* The inside of a direct collective. */
#ifndef COLLECTIVE_DIRECT_PASS_H
#define COLLECTIVE_DIRECT_PASS_H

#include "collective/direct/direct.h"

/* A rank's buffers as this one reaches them; NULL for one that passes through that rank's slots. */
struct view {
    const char *send;
    char *recv;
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
    struct view *views;
    const void **inputs;
    void **outputs;
};

/* In a post's flags. exposures[0] is the first buffer that is exposed, and [1] a second. */
enum { SEND_EXPOSED = 1, RECV_EXPOSED = 2, RECV_IS_SEND = 4 };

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

/* Copies some of this rank's input to where its peers read it. */
void put_out(struct direct *direct, const struct task *task, void *to, const void *from, size_t bytes);

/* Stages the piece of every other rank's part, each in that rank's lane. */
void pass_stage_parts(const struct pass *pass, size_t round);

/* Whether `rank` is sent all of this kind's result, rather than none or only its part. */
static inline bool task_delivers_to(const struct task *task, int rank) {
    return task->kind == CALL_REDUCE || task->kind == CALL_GATHER ? rank == task->root
                                                                  : task->kind != CALL_REDUCE_SCATTER;
}

static inline struct post *post_of(const struct direct *direct, int rank) {
    return &desk_of(direct, rank, direct->turn)->posts[direct->size == 2 ? 0 : direct->turn & 1];
}

/* Starts the next turn, and returns this rank's post for the caller to fill in. */
static inline struct post *meet_prepare(struct direct *direct) {
    direct->turn++;
    return post_of(direct, direct->rank);
}

/* Publishes the post, and waits until all ranks have posted the same call. */
gsync_status meet(struct direct *direct, const struct call_id *call, uint32_t flags);

/* Publishes that this rank has finished `rounds` of this call, and waits until `peer` has. */
void meet_publish(struct direct *direct, size_t rounds);
gsync_status meet_await(struct direct *direct, const struct call_id *call, int peer, size_t rounds);

/* Fails if any rank has given up this call, and so may be using its buffers for something else. */
gsync_status meet_confirm(struct direct *direct, const struct call_id *call);

/* After a failure: returns once no peer can write to the buffers that this rank exposed in `pass`, which may
 * be NULL. */
void meet_retreat(struct direct *direct, const struct pass *pass);

#endif
