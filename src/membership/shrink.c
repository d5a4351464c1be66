/* The blocking calls over the shrink consensus of machine/consensus.c, and the words for its outcomes. */
#include <stdlib.h>

#include "base/thread.h"
#include "membership/health_state.h"

static gsync_status explain_outcome(const struct health *health) {
    const struct shrink_consensus *shrink = &health->state->group.shrink;
    char who[RANK_TEXT_MAX];
    health_describe(health, shrink->culprit, who);
    switch (shrink->state) {
    case SHRINK_LEFT_OUT:
        return FAIL_RANK(GSYNC_ERR_PEER, health->rank, "shrink: the others went on without this rank");
    case SHRINK_EXPELLED:
        return FAIL_RANK(
            GSYNC_ERR_PEER, health->rank,
            "shrink: this rank was silent or unreachable for too long, and the others gave it up");
    case SHRINK_NO_QUORUM:
        return FAIL_RANK(GSYNC_ERR_PEER, shrink->culprit,
                         "shrink: this rank reaches only %d of the %d ranks that may still run, and "
                         "not %s; that is no majority, so the other side may be going on",
                         shrink->present, shrink->present + shrink->suspected, who);
    case SHRINK_TIMED_OUT:
        return FAIL_RANK(GSYNC_ERR_TIMEOUT, shrink->culprit,
                         "shrink: timed out after %g s waiting for %s, which is alive but has not "
                         "called gsync_group_shrink",
                         seconds_of(health->timeout_ns), who);
    case SHRINK_VOTING: return FAIL(GSYNC_ERR_ABORTED, "shrink: interrupted");
    default: return GSYNC_OK;
    }
}

/* Takes a turn of the machine on this thread, so that the timeout does not depend on the job thread's. */
static void settle(struct job *job) {
    job_advance(job);
    machine_settle(&job->machine);
    control_flush_all(job);
}

static gsync_status decide(struct health *health) {
    struct job *job = health->job;
    struct machine_group *group = &health->state->group;
    pthread_mutex_lock(&job->lock);
    job_advance(job);
    machine_shrink(&job->machine, group, health->timeout_ns);
    settle(job);
    for (bool interrupted = false; group->shrink.state == SHRINK_VOTING && !interrupted; settle(job)) {
        thread_wait(&job->changed, &job->lock, CHECK_INTERVAL_NS);
        pthread_mutex_unlock(&job->lock);
        interrupted = thread_interrupted();
        pthread_mutex_lock(&job->lock);
    }
    gsync_status status = explain_outcome(health);
    if (status != GSYNC_OK) health_withdraw(health);
    pthread_mutex_unlock(&job->lock);
    return status;
}

/* The consensus has ended, so what this reads no longer changes. */
static gsync_status create_decided_health(const struct health *failed, int *members,
                                          struct health **survivors) {
    const struct machine_group *group = &failed->state->group;
    *survivors = NULL;
    if (group->shrink.state == SHRINK_MOVED) return GSYNC_OK;
    int size = machine_survivors(group, members);
    TRY(health_create(failed->job, group->records[group->rank].decision, members, size,
                      failed->timeout_ns / NS_PER_MS, NULL, survivors));
    (*survivors)->state->whole = failed->state->whole;
    return GSYNC_OK;
}

gsync_status consensus_shrink(struct health *failed, struct health **survivors) {
    if (atomic_exchange(&failed->state->replaced, true))
        return FAIL(GSYNC_ERR_STATE, "shrink: this group has been shrunk or replaced already");
    health_fail(failed, FAIL(GSYNC_ERR_ABORTED, "the group is being shrunk"));
    int *members = malloc((size_t)failed->size * sizeof *members);
    gsync_status status = members ? decide(failed) : FAIL_MEMORY("a shrink");
    if (status == GSYNC_OK) status = create_decided_health(failed, members, survivors);
    free(members);
    pthread_mutex_lock(&failed->job->lock);
    if (status != GSYNC_OK) health_withdraw(failed);
    /* A group that loses no rank may have failed because a router forgot its connections, and the spares too.
     */
    else if (*survivors && (*survivors)->size == failed->size) spares_renew(failed->job);
    pthread_mutex_unlock(&failed->job->lock);
    return status;
}

void consensus_announce_move(struct health *health) {
    atomic_store(&health->state->replaced, true);
    pthread_mutex_lock(&health->job->lock);
    machine_move(&health->job->machine, &health->state->group);
    control_flush_all(health->job);
    pthread_mutex_unlock(&health->job->lock);
}

bool health_is_whole(const struct health *health) { return health->state->whole; }
