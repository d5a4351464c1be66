/* Finds the straggler, the rank that the others wait for.
 *
 * Whom a rank waits on says little: in a ring or a tree it is a neighbour, which may itself be waiting. But
 * no rank leaves a collective before all have entered it, so a run of calls takes the same time on every
 * rank, and the rank that spends the least of it inside the calls spent the most on its own work. That holds
 * for any algorithm, and needs no common clock. A rank's lateness in a batch of calls is the median time that
 * the other ranks spent inside them, minus its own.
 *
 * The rule is a one-sided sign test of whether the lateness exceeds a margin, over the batches of one level
 * of the history. It assumes nothing about the distribution of the noise, so a few long pauses name nobody.
 * A batch must span at least a training step, whose number of calls is unknown, so each level is tested in
 * turn, with a Bonferroni correction for the levels and the ranks. */
#ifndef GROUP_PROFILE_STRAGGLER_H
#define GROUP_PROFILE_STRAGGLER_H

#include <gradsync/group.h>

#include "collective/timing.h"

/* Local. `histories` has one for each rank, all taken after the same number of `calls`. */
gsync_status straggler_find(const struct call_history *histories, int ranks, uint64_t calls,
                            gsync_straggler *straggler);

#endif
