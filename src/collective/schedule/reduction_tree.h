/* One rank's way up the sum tree, which recursive doubling, halving-doubling and the tree all climb.
 *
 * The partial sum of a subtree lies with a power of two of its ranks, its holders. Where two subtrees
 * with equally many holders merge, these swap in pairs, and all go on holding. Otherwise, or where that
 * would pass a limit, the side with fewer gives its sum to the other and drops out until the way down.
 * So any tree works, for any number of ranks on each host. */
#ifndef COLLECTIVE_SCHEDULE_REDUCTION_TREE_H
#define COLLECTIVE_SCHEDULE_REDUCTION_TREE_H

#include "collective/schedule/plan.h"
#include "transport/topology.h"

enum ladder_kind {
    LADDER_TREE,     /* one holder */
    LADDER_DOUBLING, /* each holder has the whole block */
    LADDER_HALVING,  /* holder i of n has the i-th n-th of it */
    LADDER_KINDS
};

struct rung {
    enum { RUNG_SWAP, RUNG_TAKE, RUNG_GIVE } kind;
    int round;
    bool left;          /* this rank's side is the left operand */
    bool theirs_is_raw; /* the other side is one rank, so what it sends is not a partial sum */
    int index, holders; /* of this rank among its side's holders, before the merge */
    int peer;           /* of a swap or a take */
    int fan;            /* takers for each giver */
};

/* 65,536 ranks need 16 within a host and 16 between hosts, at most. */
enum { RUNGS_MAX = 32 };

struct ladder {
    enum ladder_kind kind;
    int height;      /* rounds on the way up */
    int drop_height; /* rounds up to the last in which anybody drops out */
    int rung_count;
    struct rung rungs[RUNGS_MAX];
    int *takers;                /* to whom this rank gives */
    int *holders, holder_count; /* at the top */
};

gsync_status ladder_create(const struct topology *topology, int rank, enum ladder_kind kind,
                           struct ladder *ladder);
void ladder_destroy(struct ladder *ladder);

/* Rounds of an all-reduce, and of a reduce. */
int ladder_rounds(const struct ladder *ladder, enum call_kind kind);

/* Bytes of SPACE_WORK and of SPACE_INBOX for blocks of `count`. */
size_t ladder_work_bytes(const struct task *task, size_t count);
size_t ladder_inbox_bytes(const struct task *task, size_t count);

/* Plans `block` of an all-reduce or a reduce. */
void ladder_plan(const struct ladder *ladder, const struct task *task, int rank, struct range block,
                 struct plan *plan);

#endif
