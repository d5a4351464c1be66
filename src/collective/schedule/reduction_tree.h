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

enum reduction_tree_kind {
    TREE_ONE_HOLDER, /* one holder */
    TREE_DOUBLING,   /* each holder has the whole block */
    TREE_HALVING,    /* holder i of n has the i-th n-th of it */
    TREE_KINDS
};

struct tree_level {
    enum { LEVEL_EXCHANGE, LEVEL_RECEIVE, LEVEL_SEND } kind;
    int round;
    bool left;             /* this rank's side is the left operand */
    bool peer_sends_input; /* the other side is one rank, so what it sends is not a partial sum */
    int index, holders;    /* of this rank among its side's holders, before the merge */
    int peer;              /* of a swap or a take */
    int fan;               /* takers for each giver */
};

/* 65,536 ranks need 16 within a host and 16 between hosts, at most. */
enum { TREE_LEVELS_MAX = 32 };

struct reduction_tree {
    enum reduction_tree_kind kind;
    int height;      /* rounds on the way up */
    int drop_height; /* rounds up to the last in which anybody drops out */
    int level_count;
    struct tree_level levels[TREE_LEVELS_MAX];
    int *receivers;             /* to whom this rank gives */
    int *holders, holder_count; /* at the top */
};

gsync_status reduction_tree_create(const struct topology *topology, int rank, enum reduction_tree_kind kind,
                                   struct reduction_tree *tree);
void reduction_tree_destroy(struct reduction_tree *tree);

/* Rounds of an all-reduce, and of a reduce. */
int tree_schedule_rounds(const struct reduction_tree *tree, enum call_kind kind);

/* Bytes of SPAN_IN_WORK and of SPAN_IN_INBOX for blocks of `count`. */
size_t tree_schedule_work_bytes(const struct collective_args *args, size_t count);
size_t tree_schedule_inbox_bytes(const struct collective_args *args, size_t count);

/* Plans `block` of an all-reduce or a reduce. */
void tree_schedule_plan(const struct reduction_tree *tree, const struct collective_args *args, int rank,
                        struct range block, struct block_plan *plan);

#endif
