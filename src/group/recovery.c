/* The public calls that replace a group: shrinking it to its survivors, and growing it again by restarted
 * ranks. The protocols are in membership/consensus.c and membership/rejoin.c. */
#include <gradsync/recovery.h>
#include <stdlib.h>

#include "base/log.h"
#include "group/state.h"
#include "membership/recovery.h"

/* Opening the survivors' group is retried for as long as more ranks are lost, and this often if none is. */
enum { RETRIES_MAX = 3 };

static gsync_status check_arguments(const char *function, const gsync_group *group, const void *result) {
    TRY(group_check(group));
    return result ? GSYNC_OK : FAIL(GSYNC_ERR_ARGUMENT, "%s: the place for the new group is NULL", function);
}

/* Finds the furthest step that any survivor reached, and whether any holds the trainer's state. Survivors can
 * be a step apart, so all skip admissions up to that step, which some have already passed. As the first call
 * on the new group, this also shows that it works. */
static gsync_status compare_progress(gsync_group *group, bool *state_survives) {
    struct health *health = group_health(group);
    struct training_state *progress = job_training_state(health->job);
    uint64_t most[] = {atomic_load(&progress->reached), atomic_load(&progress->replica) != REPLICA_MISSING};
    TRY(gsync_allreduce(group, most, most, 2, GSYNC_U64, GSYNC_MAX));
    if (health_is_whole(health)) atomic_store(&progress->skipped, most[0]);
    *state_survives = most[1];
    return GSYNC_OK;
}

static gsync_status open_survivors(struct health *agreed, const gsync_group_config *config,
                                   gsync_group **survivors) {
    gsync_group *group;
    bool state_survives;
    TRY(group_open(agreed->job, agreed->id, agreed->members, agreed->size, config, NULL, &group));
    gsync_status status = compare_progress(group, &state_survives);
    if (status == GSYNC_OK && !state_survives)
        status = FAIL(GSYNC_ERR_PEER,
                      "shrink: only ranks that had yet to catch up are left, so the state is lost");
    if (status == GSYNC_OK) *survivors = group;
    else gsync_group_destroy(group);
    return status;
}

/* Opens the group that was agreed on, and shrinks it again if that fails because of another rank. Some ranks
 * may get the new group while others see it fail. The former return, find it failed, and call
 * gsync_group_shrink, and so enter the same consensus as the latter do here. Destroys `agreed`. */
static gsync_status open_or_shrink_again(struct health *agreed, const gsync_group_config *config,
                                         gsync_group **survivors) {
    for (int retries = 0;;) {
        struct health *next = NULL;
        gsync_status status = open_survivors(agreed, config, survivors);
        bool caused_elsewhere = status != GSYNC_OK && gsync_last_error_rank() != NO_RANK;
        if (caused_elsewhere && retries < RETRIES_MAX) status = consensus_shrink(agreed, &next);
        retries += next && next->size == agreed->size;
        health_destroy(agreed);
        if (!next) return status;
        agreed = next;
    }
}

gsync_status gsync_group_shrink(gsync_group *failed, gsync_group **survivors) {
    TRY(check_arguments("gsync_group_shrink", failed, survivors));
    struct health *agreed;
    TRY(consensus_shrink(group_health(failed), &agreed));
    if (!agreed) return FAIL(GSYNC_ERR_PEER, "shrink: the others went on without this rank");
    return open_or_shrink_again(agreed, group_config(failed), survivors);
}

/* A rank that rejoins is admitted only once the barrier shows that every survivor has moved to the new group.
 * If a peer fails that barrier, the rank waits for another invitation. */
gsync_status gsync_group_join(const gsync_group_config *config, gsync_group **group) {
    if (!group) return FAIL(GSYNC_ERR_ARGUMENT, "gsync_group_join: group is NULL");
    gsync_group_config resolved;
    TRY(group_resolve_config(config, &resolved));
    for (;;) {
        struct job *job;
        gsync_group *joined;
        TRY(job_join(&resolved, &job));
        TRY(group_open_world(job, &resolved, &joined));
        gsync_status status = gsync_group_rejoined(joined) ? gsync_barrier(joined) : GSYNC_OK;
        if (status == GSYNC_OK) *group = joined;
        else gsync_group_destroy(joined);
        if (status != GSYNC_ERR_PEER) return status;
    }
}

/* What rank 0 broadcasts when it has invited restarted ranks. */
struct rejoin_offer {
    struct unique_id unique_id;
    uint8_t waiting[]; /* by launch rank */
};

/* A failure to admit restarted ranks must not stop the training, but an interrupt must. */
static gsync_status ignore_unless_aborted(struct health *health, gsync_status status) {
    if (status == GSYNC_OK) return status;
    if (status == GSYNC_ERR_ABORTED) return health_fail(health, status);
    log_line(LOG_INFO, "restarted ranks were not admitted: %s", gsync_last_error());
    return GSYNC_OK;
}

static gsync_status invite_restarted(struct health *health, struct rejoin_offer *offer, bool *any) {
    bool found;
    TRY(job_find_restarted(health, offer->waiting, &found));
    if (found) TRY(job_invite(health, offer->waiting, &offer->unique_id));
    *any = found;
    return GSYNC_OK;
}

static gsync_status share_offer(gsync_group *group, struct rejoin_offer *offer, size_t bytes, bool *any) {
    struct health *health = group_health(group);
    gsync_status status = health->rank == 0 ? invite_restarted(health, offer, any) : GSYNC_OK;
    if (status != GSYNC_OK) job_stop_finding(health->job);
    TRY(ignore_unless_aborted(health, status));
    TRY(gsync_broadcast(group, any, sizeof *any, GSYNC_U8, 0));
    return *any ? gsync_broadcast(group, offer, bytes, GSYNC_U8, 0) : GSYNC_OK;
}

/* Forms the new group, and moves to it if all survivors have it. This is a two-phase commit, whose vote is an
 * allreduce in the old group. A failure of the final barrier stays with the new group, for the caller to
 * shrink. */
static gsync_status grow(gsync_group *group, const struct rejoin_offer *offer, gsync_group **grown) {
    struct health *health = group_health(group);
    struct job *job;
    gsync_group *candidate = NULL;
    gsync_status status = job_grow(health, offer->waiting, &offer->unique_id, &job);
    if (status == GSYNC_OK) status = group_open_world(job, group_config(group), &candidate);
    TRY(ignore_unless_aborted(health, status));
    uint8_t all_have_it = candidate != NULL;
    status = gsync_allreduce(group, &all_have_it, &all_have_it, 1, GSYNC_U8, GSYNC_MIN);
    /* If the allreduce failed here, it may have succeeded elsewhere, so some ranks may have moved and some
     * not. Only one side may go on. The consensus makes all follow if any has moved, and otherwise all
     * shrink. */
    struct health *agreed = NULL;
    if (status != GSYNC_OK && candidate) status = consensus_shrink(health, &agreed), all_have_it = !agreed;
    else if (status == GSYNC_OK && all_have_it) consensus_announce_move(health);
    if (status != GSYNC_OK || !all_have_it) {
        gsync_group_destroy(candidate);
        return agreed ? open_or_shrink_again(agreed, group_config(group), grown) : status;
    }
    gsync_barrier(candidate);
    *grown = candidate;
    return GSYNC_OK;
}

static gsync_status run_admission(gsync_group *group, gsync_group **grown) {
    struct health *health = group_health(group);
    size_t bytes = sizeof(struct rejoin_offer) + (size_t)job_launch_size(health->job);
    struct rejoin_offer *offer = calloc(1, bytes);
    if (!offer) return health_fail(health, FAIL_MEMORY("admitting ranks"));
    bool any = false;
    gsync_status status = share_offer(group, offer, bytes, &any);
    if (status == GSYNC_OK && any) status = grow(group, offer, grown);
    if (any) job_stop_finding(health->job);
    free(offer);
    return status;
}

gsync_status gsync_group_admit(gsync_group *group, uint64_t step, gsync_group **grown) {
    TRY(check_arguments("gsync_group_admit", group, grown));
    struct health *health = group_health(group);
    struct training_state *progress = job_training_state(health->job);
    if (!health_is_whole(health))
        return FAIL(GSYNC_ERR_ARGUMENT, "gsync_group_admit: the group is only a part of its job");
    if (gsync_group_rejoined(group))
        return FAIL(GSYNC_ERR_STATE,
                    "gsync_group_admit: this rank has rejoined, so call gsync_group_catch_up first");
    atomic_store(&progress->replica, REPLICA_CURRENT);
    atomic_store(&progress->reached, step + 1);
    gsync_group *next = NULL;
    if (health->size < job_launch_size(health->job) && step >= atomic_load(&progress->skipped))
        TRY(run_admission(group, &next));
    *grown = next;
    return GSYNC_OK;
}
