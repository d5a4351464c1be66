/* Local steps: DiLoCo (Douillard et al., arXiv 2311.08105), with the fragments and the overlap of Streaming
 * DiLoCo (arXiv 2501.18512).
 *
 * An outer step is a sync whose gradient is the shared weights less this rank's parameters, over one
 * fragment. Its commit applies the mean g to the shared weights, so that a move does so too on a rank that is
 * behind:
 *
 *     m = momentum m + g;    weights -= rate (g + momentum m)
 *
 * The parameters then become the shared weights. With overlap they have moved on meanwhile. Where the paper
 * averages the two, we keep that progress whole: the parameters lose only the change that they sent, and gain
 * the update.
 *
 * What compression has not sent leaves the parameters too, and waits in the residual. The rank then learns
 * the same change again, and sends it twice. With local_residual, a share of the residual moves back into the
 * parameters, so the next change holds it instead. */
#ifndef OPTIMIZER_LOCAL_STEPS_H
#define OPTIMIZER_LOCAL_STEPS_H

#include <gradsync/optimizer.h>

#include "optimizer/shares.h"
#include "reducer/checkpoint/format.h"

struct local_steps {
    struct outer_state outer;
    struct range applied; /* the fragment of the last commit */
    double weight_share;  /* this rank's part of that commit's weight */

    struct pace_meter meter;
    int64_t started_ns, stepped_ns; /* of this round's steps: when the first began, and when the last ended */
    int timed_steps;
    /* A speed is the complement of a pace, so that the highest of all ranks is the fastest; 0 is unknown. */
    uint64_t speed, highest_speed;
    int quota; /* steps of this round */
};

/* local_steps.c */
gsync_status local_read_config(gsync_optimizer_config *config);
gsync_status local_create(gsync_optimizer *optimizer);
gsync_status local_reserve(gsync_optimizer *optimizer);
void local_destroy(gsync_optimizer *optimizer);

/* A round is the steps between two outer steps. */
void local_start_round(gsync_optimizer *optimizer);
int local_steps_left(const gsync_optimizer *optimizer);

/* The parts of a sync. The first puts this rank's change where the sync reduces it, and the second gives its
 * weight. */
gsync_status local_collect(gsync_optimizer *optimizer, const gsync_tensor *parameters);
double local_next_weight(const gsync_optimizer *optimizer);
void local_commit(gsync_optimizer *optimizer);
gsync_status local_write(gsync_optimizer *optimizer, const gsync_tensor *parameters);

/* local_join.c. Collective, at the end of a move or a creation. Gives the outer state to the ranks that have
 * none. */
gsync_status local_join(gsync_optimizer *optimizer);

#endif
