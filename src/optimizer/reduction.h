/* The first phase of a sync: sums what the ranks have accumulated into the optimizer's result, and measures
 * it.
 *
 * Two all-gathers of summaries may go with it. The closing gives the total weight and the norm. The opening
 * gives the total weight beforehand, which compression needs, and compares the calls of an asynchronous
 * optimizer. A step in flight makes both in the background if the backend is the reducer's own, so that the
 * caller waits for neither. */
#ifndef OPTIMIZER_REDUCTION_H
#define OPTIMIZER_REDUCTION_H

#include "optimizer/numbered.h"

/* What each rank contributes to optimizer_combine, and the total that all ranks get back. */
struct rank_summary {
    uint64_t digest;  /* of what must be equal on all ranks; the first member */
    uint64_t highest; /* any number, of which the total has the maximum */
    struct batch_totals reduced;
    struct sum_of_squares squares[NORM_PARTS]; /* of this rank's share of the result */
    struct share_summary share;
    double next_weight; /* of the sums that are reduced next */
};

/* A call that commits a step, as all ranks must make it. */
struct sync_call {
    uint64_t step;          /* that it commits */
    uint64_t first_weights; /* with local steps, their digest */
    bool drains;
    bool ends; /* it is the last outer step */
};

/* While the total weight stays the same, compression assumes it and saves the opening. A wrong guess costs a
 * second reduction, so each makes the next wait for more repeats. */
struct weight_guess {
    double weight;
    uint64_t repeats, patience;
    bool in_use;
};

struct sync_reduction {
    struct sync_call call;
    struct rank_summary opening, closing; /* this rank's, and then the total */
    bool opens;                           /* the opening has yet to be made */
    bool closes; /* the closing has begun in the background, so the result is whole */
    bool closed; /* and it has succeeded */
    struct weight_guess guess;
};

/* The sums that a sync reduces, or NULL in an asynchronous sync with no step in flight. */
struct gradient_buffer *reduction_input(gsync_optimizer *optimizer);

/* Whether the sync follows the tree of numbered micro-batches. Compressed ones are reduced like any others.
 */
bool reduction_sums_subtrees(const gsync_optimizer *optimizer);

/* Starts the step in flight. The sync that has just committed has set the opening. */
gsync_status reduction_start_in_background(gsync_optimizer *optimizer);

/* Waits for the reduction, or runs it. The state is then SYNC_REDUCED if the result is whole, which it can be
 * after a failure too. */
gsync_status reduction_finish(gsync_optimizer *optimizer);

/* Collective. Compares the ranks' calls, and replaces `summary` with the total. */
gsync_status reduction_combine(gsync_optimizer *optimizer, struct rank_summary *summary);

/* Collective, unless it has been made in the background. `summary` comes with the next weight. */
gsync_status reduction_close(gsync_optimizer *optimizer, struct rank_summary *summary);

#endif
