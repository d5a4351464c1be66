/* Runs a group's collectives, one at a time: directly in shared memory, or by a schedule. */
#ifndef COLLECTIVE_COMMUNICATOR_H
#define COLLECTIVE_COMMUNICATOR_H

#include "collective/executor.h"
#include "collective/shm/shm.h"

struct communicator {
    struct team team;
    struct direct *direct;     /* if all ranks share memory */
    size_t small_below;        /* bytes that communicator_small_allreduce cannot take; 0 without `direct` */
    struct executor *executor; /* if there are several ranks */
    struct reduction_tree trees[TREE_KINDS];
    struct topology local_groups; /* if config.local_group_size is set */
    _Atomic gsync_algorithm last_algorithm;
};

/* Collective. The communicator starts zeroed, and must be destroyed even on failure. */
gsync_status communicator_create(struct health *health, const gsync_group_config *config,
                                 struct communicator *comm);
void communicator_destroy(struct communicator *comm);

gsync_status communicator_check_algorithm(const struct communicator *comm, gsync_algorithm algorithm);

/* By the algorithm in the task's id. A failure fails the group. */
gsync_status communicator_run(struct communicator *comm, const struct collective_args *args);

/* The same for a small all-reduce that names no algorithm, and is no narrow mean. */
static inline gsync_status communicator_small_allreduce(struct communicator *comm,
                                                        const struct collective_args *args) {
    atomic_store_explicit(&comm->last_algorithm, GSYNC_ALGORITHM_DIRECT, memory_order_relaxed);
    return shm_small_allreduce(comm->direct, args);
}

#endif
