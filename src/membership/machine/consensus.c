/* The shrink consensus: the ranks of a failed group agree on who goes on. It does the job of ULFM's
 * MPI_Comm_shrink. It is a leaderless, all-to-all agreement on a membership view, with a majority rule
 * against split brain as in primary-partition group membership.
 *
 * MODEL. Ranks fail by crashing and never lie, and the network may partition. At rank p, another rank is
 * present, suspected (silent or unreachable) or proven gone (dead, or it left the job or this group). A rank
 * that has ceased to be present never becomes present again. A view is a set of ranks. Messages name a view
 * by a hash, and we assume that hashes do not collide. Some of the properties below need more:
 *
 *   A1. Accuracy. No rank that is running is suspected. A partition or a long stop breaks this.
 *   A2. Sound proof. A rank counts as proven gone only if it takes part in no successor of the group. The
 *       failure detector aims at this (see was_heard_recently), but a forged TCP reset breaks it. So does a
 *       decider's leaving the old group, if a rank hears of that without having adopted the decision.
 *   A3. Delivery. What a running rank floods reaches every running rank at which it is present, and a
 *       decision arrives before the same rank's leaving. The overlay gives this while its connections hold.
 *       Votes are repeated, but a decision is sent only once.
 *   A4. Completeness. A rank that crashes ceases to be present everywhere, in the end.
 *
 * PROTOCOL. Rank p repeats these steps (try_decide), under the job's lock:
 *
 *   1. If p has been expelled, it fails.
 *   2. If a rank in the view that p last voted for has announced a decision, p adopts it. Before its first
 *      vote, p adopts from any rank.
 *   3. If p has not voted yet, or a rank of its view is no longer present, its new view is the ranks that are
 *      present. The view must have a quorum, or p fails: it must be larger than the set that p suspects, or
 *      as large and hold the lowest rank of the two. Ranks that are proven gone count for neither side.
 *   4. p floods a vote for its view, and repeats it with backoff.
 *   5. If the last vote received from every rank of the view is for that view, p decides on it.
 *   6. If p has not decided within the group's timeout, it fails.
 *
 * A rank that decides floods the decision and never votes again. It goes on only if it had voted for the
 * decided view, and so is in it. A rank that fails announces that it has left the group.
 *
 * Two facts follow directly. F1: each new view of a rank is a strict subset of its previous one. F2: every
 * rank of a decided view has voted for it, since the first rank to decide it used step 5.
 *
 * AGREEMENT. If p decides V, q decides W, and both ranks are in both views, then V = W.
 *
 * Proof. By F2, p voted for both, so by F1 one contains the other. Suppose that W is strictly smaller; the
 * other case is symmetric. Rank p is in W and decides V, so let r be the first rank of W to decide V. By F2
 * and F1, r's last vote is for W or a subset of it. So r did not decide V in step 5, which decides only the
 * last vote. It adopted V in step 2 from a rank in that last view, which is a rank of W that decided V before
 * r did. That contradicts the choice of r.
 *
 * Under A1 to A3, a rank that goes on and keeps running is in every other such rank's decided view, so they
 * all decide alike. Agreement is not uniform: a rank that crashes or is suspected may decide a larger view
 * than the rest.
 *
 * AT MOST ONE SIDE GOES ON. Without A1, two different views V and W can be decided. If they overlap, one
 * contains the other as above, say V contains W. No rank of W decides V, so V's group never opens, because
 * opening needs all its ranks. Those who decided V must then shrink V again without W (group/recovery.c),
 * which leads to the remaining case.
 *
 * Suppose that V and W are disjoint, that A2 holds, and that the ranks of both keep running. When p of V
 * checked its quorum, all of W was neither present nor proven gone, and so was in p's suspected set S.
 * So |V| >= |S| >= |W|, and by symmetry |W| >= |V|. Then all three sizes are equal, S = W, and the tie rule
 * puts the lowest rank in V. By symmetry it is also in W, which is a contradiction.
 *
 * The condition that both keep running is needed. If ranks of V die after they voted, and W's side gets proof
 * of that without ever having suspected them, both sides discount them, and both can have a quorum.
 *
 * TERMINATION. Every call returns, by step 6 at the latest. Suppose that A1 to A4 hold, that all running
 * ranks call it in time, and that they have a quorum against the ranks that crashed without proof, as when a
 * host loses power. By F1 a view changes fewer than n times, and by A1 and A4 all views end as the set of
 * running ranks. By A3 each rank then receives all votes for that view, or a decision, and so decides.
 *
 * COST. Each view costs one flood for each rank, and so does the decision: O(n^2 log n) messages in all, and
 * O(log n) hops of latency, when the ranks start from the same view.
 *
 * MOVED is a decision outside this vote. A rank announces it when it knows that all ranks have formed a new
 * job, and the others adopt it in step 2. That all of them do so rests on A1 and A3, and on no quorum. */
#include <stdlib.h>

#include "base/hash.h"
#include "base/thread.h"
#include "membership/health_state.h"

static const uint64_t MOVED = 1; /* a decision that is no view's hash */

/* Votes are sent again because one can be lost with a control connection, or be overtaken by an older one. */
static const int64_t FIRST_RESEND_NS = 100 * NS_PER_MS, LONGEST_RESEND_NS = 2 * NS_PER_S;

struct shrink_consensus {
    struct health *health;
    int *views; /* by rank: how many of our views have held it; views only shrink */
    uint64_t *votes;
    int count; /* of our views so far; `votes` has their hashes */
    struct deadline deadline;
    int64_t resend_at, resend_ns;
};

static bool in_view(const struct shrink_consensus *consensus, int rank) {
    return consensus->views[rank] == consensus->count;
}

/* Suspected ranks count against us, because they may be going on together on the other side of a
 * partition. */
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

/* Runs the protocol's steps once. It leaves `*decision` at 0 if there is none yet. */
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

/* If this rank is in the decided view, it voted for it (F2), and so finds the members from its own history.
 * They overwrite `views`, which is no longer needed. The view's hash becomes the new group's id. */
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
