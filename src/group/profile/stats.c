/* A group's statistics: this rank's own, and the straggler that all ranks agree on. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/sized.h"
#include "group/profile/straggler.h"
#include "group/state.h"

static double seconds_in(const _Atomic uint64_t *ns) { return (double)atomic_load(ns) / NS_PER_S; }

static void fill_in_times(const struct communicator *comm, gsync_group_stats *stats) {
    stats->most_awaited_rank = NO_RANK;
    for (int rank = 0; rank < comm->base.size; rank++) {
        double waited = seconds_in(&comm->timing->wait_ns_by_rank[rank]);
        if (rank == comm->base.rank || waited <= stats->most_awaited_seconds) continue;
        stats->most_awaited_rank = rank;
        stats->most_awaited_seconds = waited;
    }
    stats->wait_seconds = seconds_in(&comm->timing->wait_ns);
    stats->transfer_seconds = seconds_in(&comm->timing->transfer_ns);
}

gsync_status gsync_group_get_stats(const gsync_group *group, gsync_group_stats *stats) {
    TRY(group_check(group));
    const struct transport_context *base = &group->comm.base;
    gsync_group_stats ours = {.calls = atomic_load(&group->health->finished),
                              .sent_bytes =
                                  atomic_load(&group->comm.sent_bytes) + atomic_load(&group->message_bytes),
                              .algorithm = atomic_load(&group->comm.last_algorithm),
                              .transport = base->config.transport ? base->config.transport : base->slowest,
                              .hosts = base->topology.hosts};
    fill_in_times(&group->comm, &ours);
    return sized_write("gsync_group_stats", &ours, sizeof ours, stats);
}

void group_begin_step(gsync_group *group) {
    timing_begin_step(group->comm.timing, atomic_load(&group->health->finished));
}

/* Rank 0 alone applies the rule, so ranks whose arithmetic differs still agree. */
static gsync_status agree_on_straggler(gsync_group *group, struct call_history *histories,
                                       gsync_straggler *straggler) {
    /* After this barrier no earlier non-blocking call is running, so this thread may read the history. */
    TRY(gsync_barrier(group));
    uint64_t calls = atomic_load(&group->health->finished);
    timing_get_history(group->comm.timing, calls, histories);
    TRY(gsync_gather(group, histories, histories, sizeof *histories, GSYNC_U8, 0));
    gsync_status status = gsync_rank(group) == 0
                              ? straggler_find(histories, gsync_world_size(group), calls, straggler)
                              : GSYNC_OK;
    if (status != GSYNC_OK) return health_fail(group->health, status);
    return gsync_broadcast(group, straggler, sizeof *straggler, GSYNC_U8, 0);
}

gsync_status gsync_group_find_straggler(gsync_group *group, gsync_straggler *straggler) {
    TRY(group_check_healthy(group));
    /* This write only checks the caller's struct, since a bad argument must be refused before any call. */
    gsync_straggler found = {.rank = NO_RANK};
    TRY(sized_write("gsync_straggler", &found, sizeof found, straggler));
    struct call_history *histories =
        calloc(gsync_rank(group) == 0 ? (size_t)gsync_world_size(group) : 1, sizeof *histories);
    if (!histories) return health_fail(group->health, FAIL_MEMORY("the search for a straggler"));
    gsync_status status = agree_on_straggler(group, histories, &found);
    free(histories);
    TRY(status);
    return sized_write("gsync_straggler", &found, sizeof found, straggler);
}
