/* Going on after a failure: survivors form a smaller group, and a restarted rank comes back.
 *
 *     gsync_group_join(NULL, &group);
 *     gsync_group_catch_up(group, state, regions);
 *     while (training) {
 *         gsync_group *next = NULL;
 *         gsync_status status = train_one_step(group, &step);
 *         if (status == GSYNC_OK) status = gsync_group_admit(group, step, &next);
 *         while (status != GSYNC_OK || next) {
 *             if (!next && gsync_group_shrink(group, &next) != GSYNC_OK) give_up();
 *             gsync_group_destroy(group);
 *             group = next, next = NULL;
 *             status = gsync_group_catch_up(group, state, regions);
 *         }
 *     }
 *
 * A program that only ever shrinks needs nothing here but gsync_group_shrink. */
#ifndef GRADSYNC_RECOVERY_H
#define GRADSYNC_RECOVERY_H

#include "group.h"

/* Collective among the ranks of `failed` that still run. Gives them a new group with the same settings,
 * ranks in their old order. Nobody has to know who was lost, and more may be lost meanwhile; a rank that
 * dies late in the call may still be in the new group, which then fails in its turn. The caller still
 * destroys `failed`, which can be shrunk once. A group that has not failed is aborted first.
 *
 * Ranks that are proven dead, or have destroyed `failed`, leave the count. The survivors must be more than
 * half of the rest, or half with the lowest rank among them; if not, the call fails with GSYNC_ERR_PEER.
 * So when the network splits, at most one side goes on. */
GSYNC_API gsync_status gsync_group_shrink(gsync_group *failed, gsync_group **survivors);

/* gsync_group_create for a rank that may have been restarted. If its job is already running without it,
 * it waits until the survivors call gsync_group_admit, and gets the same group as they do. */
GSYNC_API gsync_status gsync_group_join(const gsync_group_config *config, gsync_group **group);

/* Collective; call it between steps. If restarted ranks are waiting in gsync_group_join, *grown is a new
 * group that includes them, ordered by launch rank, and the caller destroys `group`. Otherwise *grown is
 * NULL. It costs nothing while no rank is missing, and one small broadcast while one is.
 * Should a rank be lost during the call, *grown may have failed already, or be the survivors' group.
 *
 * `step` numbers this place in the training, and grows. A failure can leave survivors a step apart, so
 * after a shrink the call does nothing for the steps that any of them had reached.
 * `group` must hold the whole job, less the ranks that were lost: a part from gsync_group_split is refused.
 */
GSYNC_API gsync_status gsync_group_admit(gsync_group *group, uint64_t step, gsync_group **grown);

typedef struct gsync_region {
    void *data;
    size_t bytes;
} gsync_region;

/* Collective. Registers the host memory that makes up the trainer's state (weights, moments, step), and
 * fills it in on ranks that have rejoined, from the lowest rank that has the state. In a job that has just
 * started it copies rank 0's to all. When every rank is up to date it copies nothing, so call it after
 * each change of group. Ranks must pass regions of the same sizes. */
GSYNC_API gsync_status gsync_group_catch_up(gsync_group *group, const gsync_region *regions, size_t count);

/* Whether this rank came into a running job and has yet to catch up. */
GSYNC_API bool gsync_group_rejoined(const gsync_group *group);

/* The rank that `rank` of this group had when the job was launched, or -1 if there is no such rank.
 * It stays the same through splits, shrinks and restarts. */
GSYNC_API int gsync_launch_rank(const gsync_group *group, int rank);

#endif
