/* Catching up: copies the trainer's state to the ranks that lack it. The ranks allgather what they hold, and
 * the lowest rank with the current state sends each region to each of the others that need it, one after
 * another. At the start of a job no rank has that yet, and the lowest rank with its initial state broadcasts
 * it. A barrier ends the call. */
#include <gradsync/recovery.h>
#include <stdlib.h>

#include "base/hash.h"
#include "group/agree.h"
#include "group/state.h"
#include "membership/recovery.h"

enum { STATE_TAG = 0x7ffffffe };

struct replica_report {
    uint64_t replica, regions, bytes, digest;
};

bool gsync_group_rejoined(const gsync_group *group) {
    return group && atomic_load(&job_training_state(group_health(group)->job)->replica) == REPLICA_MISSING;
}

int gsync_launch_rank(const gsync_group *group, int rank) {
    return rank < 0 || rank >= gsync_world_size(group) ? -1 : health_launch_rank(group_health(group), rank);
}

static gsync_status describe_regions(const gsync_region *regions, size_t count,
                                     struct replica_report *report) {
    if (count && !regions) return FAIL(GSYNC_ERR_ARGUMENT, "gsync_group_catch_up: regions is NULL");
    report->regions = count;
    for (size_t i = 0; i < count; i++) {
        if (regions[i].bytes && !regions[i].data)
            return FAIL(GSYNC_ERR_ARGUMENT, "gsync_group_catch_up: regions[%zu].data is NULL", i);
        report->bytes += regions[i].bytes;
        report->digest = hash_add(report->digest, regions[i].bytes);
    }
    return GSYNC_OK;
}

static int first_with(const struct replica_report *reports, int size, enum replica_state replica) {
    for (int rank = 0; rank < size; rank++)
        if (reports[rank].replica == replica) return rank;
    return NO_RANK;
}

static gsync_status check_reports(struct health *health, const struct replica_report *reports, int source) {
    if (source == NO_RANK)
        return health_fail(health, FAIL(GSYNC_ERR_STATE, "catch_up: no rank of this group has the state"));
    int rank = agree_first_differing(&reports->digest, health->size, sizeof *reports, sizeof reports->digest,
                                     source);
    if (rank == NO_RANK) return GSYNC_OK;
    const struct replica_report *theirs = &reports[rank], *good = &reports[source];
    char who[RANK_TEXT_MAX];
    return health_fail(health, FAIL_RANK(GSYNC_ERR_MISMATCH, rank,
                                         "catch_up: %s passed regions of other sizes than rank %d: "
                                         "%zu with %zu bytes, against %zu with %zu",
                                         health_describe(health, rank, who), source, (size_t)theirs->regions,
                                         (size_t)theirs->bytes, (size_t)good->regions, (size_t)good->bytes));
}

/* This uses sends because a broadcast would overwrite the ranks that are up to date, and would corrupt them
 * if it failed. */
static gsync_status send_region(gsync_group *group, const struct replica_report *reports, int source,
                                const gsync_region *region) {
    int self = gsync_rank(group);
    if (reports[self].replica != REPLICA_CURRENT)
        return gsync_recv(group, region->data, region->bytes, GSYNC_U8, source, STATE_TAG, NULL);
    for (int rank = 0; self == source && rank < gsync_world_size(group); rank++)
        if (reports[rank].replica != REPLICA_CURRENT)
            TRY(gsync_send(group, region->data, region->bytes, GSYNC_U8, rank, STATE_TAG));
    return GSYNC_OK;
}

static gsync_status copy_state(gsync_group *group, const struct replica_report *own,
                               struct replica_report *reports, const gsync_region *regions) {
    struct health *health = group_health(group);
    TRY(gsync_allgather(group, own, reports, sizeof *own, GSYNC_U8));
    int source = first_with(reports, health->size, REPLICA_CURRENT);
    bool starting = source == NO_RANK;
    if (starting) source = first_with(reports, health->size, REPLICA_INITIAL);
    TRY(check_reports(health, reports, source));
    for (size_t i = 0; i < own->regions; i++)
        TRY(starting ? gsync_broadcast(group, regions[i].data, regions[i].bytes, GSYNC_U8, source)
                     : send_region(group, reports, source, &regions[i]));
    atomic_store(&job_training_state(health->job)->replica, REPLICA_CURRENT);
    return gsync_barrier(group);
}

gsync_status gsync_group_catch_up(gsync_group *group, const gsync_region *regions, size_t count) {
    TRY(group_check(group));
    struct health *health = group_health(group);
    struct replica_report own = {.replica = (uint64_t)atomic_load(&job_training_state(health->job)->replica)};
    TRY(describe_regions(regions, count, &own));
    struct replica_report *reports = malloc((size_t)health->size * sizeof *reports);
    gsync_status status =
        reports ? copy_state(group, &own, reports, regions) : health_fail(health, FAIL_MEMORY("catching up"));
    free(reports);
    return status;
}
