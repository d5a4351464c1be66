/* Collectives among ranks that all share memory, with no messages: each posts its call, checks everybody's,
 * and then reads what it needs where it lies.
 *
 * A small input is copied into the post. A larger one is used in place if it came from gsync_alloc, and
 * else passes through its rank's slots, a piece of each part in every round. A reduction's owner sums its
 * piece from all ranks and writes the result back to all in the same pass. Two ranks copy in, sum and copy
 * out in one loop.
 *
 *     cost = one cache-line hand-off when small; else one pass over 1/p of every buffer, plus a copy in and
 *            out of the other (p - 1)/p for a buffer that is not shared */
#ifndef COLLECTIVE_SHM_SHM_H
#define COLLECTIVE_SHM_SHM_H

#include "collective/args.h"
#include "collective/team.h"

struct direct;

gsync_status shm_collectives_create(struct team *team, struct direct **direct);
void shm_collectives_destroy(struct direct *direct);

/* Any kind but an uneven all-to-all. */
gsync_status shm_run(struct direct *direct, const struct collective_args *args);

/* What shm_run does for an all-reduce of at most shm_small_bytes. */
size_t shm_small_bytes(const struct direct *direct);
gsync_status shm_small_allreduce(struct direct *direct, const struct collective_args *args);

/* Returns once all ranks are known to have made `call`. */
gsync_status shm_barrier(struct direct *direct, const struct call_signature *call);

#endif
