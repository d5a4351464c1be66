/* Survivors agree on who they are. Each votes for its view, the ranks that it has not heard to be gone, and
 * votes again whenever that shrinks. News of losses reaches all, so the views become equal. A rank decides
 * when its whole view has voted for that view, or when a rank still in its view has decided; and says so.
 *
 * Ranks that live on decide alike. Were it otherwise, take the smaller of two decided views. All in it voted
 * for it, so none of them was first to decide the larger, that being a rank's last vote; and since each then
 * heeded only that view, none of them can have been the first to take the larger from another. */
#include <stdlib.h>

#include "base/thread.h"
#include "membership/state.h"

static const uint64_t MOVED = 1; /* a decision that is no group's id */

/* A vote can be lost with a link. */
static const int64_t FIRST_REPEAT_NS = 100 * NS_PER_MS, LONGEST_REPEAT_NS = 2 * NS_PER_S;

struct ballot {
    struct health *health;
    int *views; /* by rank: how many of the views so far have held it */
    uint64_t *votes;
    int count; /* of views */
    struct deadline deadline;
    int64_t repeat_at, repeat_ns;
};

static bool in_view(const struct ballot *ballot, int rank) { return ballot->views[rank] == ballot->count; }

static void announce(struct health *health, enum notice_kind kind, uint64_t value) {
    gossip_flood(health->job, (struct control_message){(uint16_t)kind, .group = health->id, .value = value},
                 NULL);
}

/* Ranks that may still run elsewhere count against us. */
static gsync_status check_quorum(const struct health *health) {
    int present = 0, unproven = 0, first_present = NO_RANK, first_unproven = NO_RANK;
    for (int rank = health->size - 1; rank >= 0; rank--) {
        if (!is_absent(health, rank)) present++, first_present = rank;
        else if (!is_proven_gone(health, rank)) unproven++, first_unproven = rank;
    }
    if (present > unproven || (present == unproven && first_present < first_unproven)) return GSYNC_OK;
    char who[RANK_TEXT_MAX];
    return FAIL_RANK(GSYNC_ERR_PEER, first_unproven,
                     "shrink: this rank reaches only %d of the %d ranks that may still run, and "
                     "not %s; that is no majority, so the other side may be going on",
                     present, present + unproven, health_describe(health, first_unproven, who));
}

static gsync_status update_view(struct ballot *ballot) {
    struct health *health = ballot->health;
    bool changed = ballot->count == 0;
    for (int rank = 0; rank < health->size; rank++)
        changed |= in_view(ballot, rank) && is_absent(health, rank);
    if (!changed) return GSYNC_OK;
    TRY(check_quorum(health));
    uint64_t vote = health->id;
    for (int rank = 0; rank < health->size; rank++) {
        if (is_absent(health, rank)) continue;
        ballot->views[rank]++;
        vote = secret_digest((uint64_t[]){vote, (uint64_t)rank}, 2 * sizeof vote);
    }
    health->state->standings[health->rank].vote = ballot->votes[ballot->count++] =
        vote | 2; /* not 0, nor MOVED */
    ballot->repeat_at = 0;
    ballot->repeat_ns = FIRST_REPEAT_NS;
    return GSYNC_OK;
}

static void cast_vote(struct ballot *ballot) {
    if (ballot->deadline.spent < ballot->repeat_at) return;
    announce(ballot->health, NOTICE_VOTE, ballot->votes[ballot->count - 1]);
    ballot->repeat_at = ballot->deadline.spent + ballot->repeat_ns;
    ballot->repeat_ns = min_ns(2 * ballot->repeat_ns, LONGEST_REPEAT_NS);
}

static int first_dissenter(const struct ballot *ballot) {
    for (int rank = 0; rank < ballot->health->size; rank++)
        if (in_view(ballot, rank) &&
            ballot->health->state->standings[rank].vote != ballot->votes[ballot->count - 1])
            return rank;
    return NO_RANK;
}

/* Leaves `*decision` at 0 if there is none yet. */
static gsync_status deliberate(struct ballot *ballot, uint64_t *decision) {
    struct health *health = ballot->health;
    if (health->job->expelled)
        return FAIL_RANK(
            GSYNC_ERR_PEER, health->rank,
            "shrink: this rank was silent or unreachable for too long, and the others gave it up");
    for (int rank = 0; rank < health->size && !*decision; rank++)
        if (in_view(ballot, rank)) *decision = health->state->standings[rank].decision;
    if (*decision) return GSYNC_OK;
    TRY(update_view(ballot));
    cast_vote(ballot);
    int dissenter = first_dissenter(ballot);
    if (dissenter == NO_RANK) *decision = ballot->votes[ballot->count - 1];
    if (dissenter == NO_RANK || !deadline_passed(&ballot->deadline)) return GSYNC_OK;
    char who[RANK_TEXT_MAX];
    return FAIL_RANK(GSYNC_ERR_TIMEOUT, dissenter,
                     "shrink: timed out after %g s waiting for %s, which is alive but has not "
                     "called gsync_group_shrink",
                     seconds_of(health->timeout_ns), health_describe(health, dissenter, who));
}

static gsync_status decide(struct ballot *ballot, uint64_t *decision) {
    struct job *job = ballot->health->job;
    for (;;) {
        pthread_mutex_lock(&job->lock);
        gsync_status status = deliberate(ballot, decision);
        if (*decision) announce(ballot->health, NOTICE_DECISION, *decision);
        else if (status == GSYNC_OK) thread_wait(&job->changed, &job->lock, CHECK_INTERVAL_NS);
        pthread_mutex_unlock(&job->lock);
        if (status != GSYNC_OK || *decision) return status;
        if (thread_interrupted()) return FAIL(GSYNC_ERR_ABORTED, "shrink: interrupted");
    }
}

/* All of a decided view voted for it, so it is one of ours; the members take the place of the counts. */
static gsync_status health_survivors(struct ballot *ballot, uint64_t decision, struct health **survivors) {
    const struct health *health = ballot->health;
    int view = 0, size = 0;
    while (view < ballot->count && ballot->votes[view] != decision) view++;
    if (view == ballot->count)
        return FAIL_RANK(GSYNC_ERR_PEER, health->rank, "shrink: the others went on without this rank");
    for (int rank = 0; rank < health->size; rank++)
        if (ballot->views[rank] > view) ballot->views[size++] = health->members[rank];
    TRY(health_create(health->job, decision, ballot->views, size, health->timeout_ns / NS_PER_MS, NULL,
                      survivors));
    (*survivors)->state->whole = health->state->whole;
    return GSYNC_OK;
}

gsync_status survivors_agree(struct health *failed, struct health **survivors) {
    if (atomic_exchange(&failed->state->succeeded, true))
        return FAIL(GSYNC_ERR_STATE, "shrink: this group has been shrunk or replaced already");
    health_fail(failed, FAIL(GSYNC_ERR_ABORTED, "the group is being shrunk"));
    struct ballot ballot = {failed, calloc((size_t)failed->size, sizeof(int)),
                            calloc((size_t)failed->size, sizeof(uint64_t)),
                            .deadline = deadline_in(failed->timeout_ns)};
    uint64_t decision = 0;
    gsync_status status = ballot.views && ballot.votes ? decide(&ballot, &decision) : FAIL_MEMORY("a shrink");
    if (status == GSYNC_OK && decision == MOVED) *survivors = NULL;
    else if (status == GSYNC_OK) status = health_survivors(&ballot, decision, survivors);
    free(ballot.views);
    free(ballot.votes);
    pthread_mutex_lock(&failed->job->lock);
    if (status != GSYNC_OK) health_withdraw(failed);
    pthread_mutex_unlock(&failed->job->lock);
    return status;
}

void survivors_move(struct health *health) {
    atomic_store(&health->state->succeeded, true);
    pthread_mutex_lock(&health->job->lock);
    announce(health, NOTICE_DECISION, MOVED);
    pthread_mutex_unlock(&health->job->lock);
}

bool health_is_whole(const struct health *health) { return health->state->whole; }
