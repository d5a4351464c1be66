/* Survivors agree on who they are. Each votes for its view, the ranks that it has not heard to be gone, and
 * votes again whenever that shrinks. News of losses reaches all, so the views become equal. A rank decides
 * when its whole view has voted for that view, or when a rank still in its view has decided; and says so.
 *
 * Ranks that live on decide alike. Were it otherwise, take the smaller of two decided views. All in it voted
 * for it, so none of them was first to decide the larger, that being a rank's last vote; and since each then
 * heeded only that view, none of them can have been the first to take the larger from another. */
#include <stdlib.h>

#include "base/hash.h"
#include "base/thread.h"
#include "membership/health_state.h"

static const uint64_t MOVED = 1; /* a decision that is no group's id */

/* A vote can be lost with a link. */
static const int64_t FIRST_RESEND_NS = 100 * NS_PER_MS, LONGEST_RESEND_NS = 2 * NS_PER_S;

struct shrink_consensus {
    struct health *health;
    int *views; /* by rank: how many of the views so far have held it */
    uint64_t *votes;
    int count; /* of views */
    struct deadline deadline;
    int64_t resend_at, resend_ns;
};

static bool in_view(const struct shrink_consensus *consensus, int rank) {
    return consensus->views[rank] == consensus->count;
}

/* Ranks that may still run elsewhere count against us. */
static gsync_status check_quorum(const struct health *health) {
    int present = 0, suspected = 0, first_present = NO_RANK, first_suspected = NO_RANK;
    for (int rank = health->size - 1; rank >= 0; rank--) {
        if (!is_absent(health, rank)) present++, first_present = rank;
        else if (!is_proven_gone(health, rank)) suspected++, first_suspected = rank;
    }
    if (present > suspected || (present == suspected && first_present < first_suspected)) return GSYNC_OK;
    char who[RANK_TEXT_MAX];
    return FAIL_RANK(GSYNC_ERR_PEER, first_suspected,
                     "shrink: this rank reaches only %d of the %d ranks that may still run, and "
                     "not %s; that is no majority, so the other side may be going on",
                     present, present + suspected, health_describe(health, first_suspected, who));
}

static gsync_status update_view(struct shrink_consensus *consensus) {
    struct health *health = consensus->health;
    bool changed = consensus->count == 0;
    for (int rank = 0; rank < health->size; rank++)
        changed |= in_view(consensus, rank) && is_absent(health, rank);
    if (!changed) return GSYNC_OK;
    TRY(check_quorum(health));
    uint64_t vote = health->id;
    for (int rank = 0; rank < health->size; rank++) {
        if (is_absent(health, rank)) continue;
        consensus->views[rank]++;
        vote = hash_add(vote, (uint64_t)rank);
    }
    vote |= 2; /* so that it is neither 0 nor MOVED */
    health->state->records[health->rank].vote = consensus->votes[consensus->count++] = vote;
    consensus->resend_at = 0;
    consensus->resend_ns = FIRST_RESEND_NS;
    return GSYNC_OK;
}

static void send_vote(struct shrink_consensus *consensus) {
    if (consensus->deadline.spent < consensus->resend_at) return;
    health_announce(consensus->health, CONTROL_VOTE, consensus->votes[consensus->count - 1]);
    consensus->resend_at = consensus->deadline.spent + consensus->resend_ns;
    consensus->resend_ns = min_ns(2 * consensus->resend_ns, LONGEST_RESEND_NS);
}

static int first_dissenter(const struct shrink_consensus *consensus) {
    for (int rank = 0; rank < consensus->health->size; rank++)
        if (in_view(consensus, rank) &&
            consensus->health->state->records[rank].vote != consensus->votes[consensus->count - 1])
            return rank;
    return NO_RANK;
}

/* Leaves `*decision` at 0 if there is none yet. */
static gsync_status try_decide(struct shrink_consensus *consensus, uint64_t *decision) {
    struct health *health = consensus->health;
    if (health->job->expelled)
        return FAIL_RANK(
            GSYNC_ERR_PEER, health->rank,
            "shrink: this rank was silent or unreachable for too long, and the others gave it up");
    for (int rank = 0; rank < health->size && !*decision; rank++)
        if (in_view(consensus, rank)) *decision = health->state->records[rank].decision;
    if (*decision) return GSYNC_OK;
    TRY(update_view(consensus));
    send_vote(consensus);
    int dissenter = first_dissenter(consensus);
    if (dissenter == NO_RANK) *decision = consensus->votes[consensus->count - 1];
    if (dissenter == NO_RANK || !deadline_passed(&consensus->deadline)) return GSYNC_OK;
    char who[RANK_TEXT_MAX];
    return FAIL_RANK(GSYNC_ERR_TIMEOUT, dissenter,
                     "shrink: timed out after %g s waiting for %s, which is alive but has not "
                     "called gsync_group_shrink",
                     seconds_of(health->timeout_ns), health_describe(health, dissenter, who));
}

static gsync_status decide(struct shrink_consensus *consensus, uint64_t *decision) {
    struct job *job = consensus->health->job;
    for (;;) {
        pthread_mutex_lock(&job->lock);
        gsync_status status = try_decide(consensus, decision);
        if (*decision) health_announce(consensus->health, CONTROL_DECISION, *decision);
        else if (status == GSYNC_OK) thread_wait(&job->changed, &job->lock, CHECK_INTERVAL_NS);
        pthread_mutex_unlock(&job->lock);
        if (status != GSYNC_OK || *decision) return status;
        if (thread_interrupted()) return FAIL(GSYNC_ERR_ABORTED, "shrink: interrupted");
    }
}

/* All of a decided view voted for it, so it is one of ours; the members take the place of the counts. */
static gsync_status create_decided_health(struct shrink_consensus *consensus, uint64_t decision,
                                          struct health **survivors) {
    const struct health *health = consensus->health;
    int view = 0, size = 0;
    while (view < consensus->count && consensus->votes[view] != decision) view++;
    if (view == consensus->count)
        return FAIL_RANK(GSYNC_ERR_PEER, health->rank, "shrink: the others went on without this rank");
    for (int rank = 0; rank < health->size; rank++)
        if (consensus->views[rank] > view) consensus->views[size++] = health->members[rank];
    TRY(health_create(health->job, decision, consensus->views, size, health->timeout_ns / NS_PER_MS, NULL,
                      survivors));
    (*survivors)->state->whole = health->state->whole;
    return GSYNC_OK;
}

gsync_status consensus_shrink(struct health *failed, struct health **survivors) {
    if (atomic_exchange(&failed->state->replaced, true))
        return FAIL(GSYNC_ERR_STATE, "shrink: this group has been shrunk or replaced already");
    health_fail(failed, FAIL(GSYNC_ERR_ABORTED, "the group is being shrunk"));
    struct shrink_consensus consensus = {failed, calloc((size_t)failed->size, sizeof(int)),
                                         calloc((size_t)failed->size, sizeof(uint64_t)),
                                         .deadline = deadline_in(failed->timeout_ns)};
    uint64_t decision = 0;
    gsync_status status =
        consensus.views && consensus.votes ? decide(&consensus, &decision) : FAIL_MEMORY("a shrink");
    if (status == GSYNC_OK && decision == MOVED) *survivors = NULL;
    else if (status == GSYNC_OK) status = create_decided_health(&consensus, decision, survivors);
    free(consensus.views);
    free(consensus.votes);
    pthread_mutex_lock(&failed->job->lock);
    if (status != GSYNC_OK) health_withdraw(failed);
    pthread_mutex_unlock(&failed->job->lock);
    return status;
}

void consensus_announce_move(struct health *health) {
    atomic_store(&health->state->replaced, true);
    pthread_mutex_lock(&health->job->lock);
    health_announce(health, CONTROL_DECISION, MOVED);
    pthread_mutex_unlock(&health->job->lock);
}

bool health_is_whole(const struct health *health) { return health->state->whole; }
