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
#include "base/hash.h"
#include "membership/machine/internal.h"

static const uint64_t MOVED = 1; /* a decision that is no view's hash */

static bool in_view(const struct machine_group *group, int rank) {
    return group->records[rank].views == group->shrink.count;
}

static void announce(struct machine *machine, const struct machine_group *group, enum control_kind kind,
                     uint64_t value) {
    machine_flood(machine, (struct control_message){(uint16_t)kind, .group = group->id, .value = value},
                  NULL);
}

void consensus_record(struct machine_group *group, const struct control_message *message) {
    if (message->group != group->id || group->ranks[message->origin] == NO_RANK) return;
    struct rank_record *record = &group->records[group->ranks[message->origin]];
    if (message->kind == CONTROL_VOTE) record->vote = message->value;
    if (message->kind == CONTROL_DECISION) record->decision = message->value;
    if (message->kind != CONTROL_LEFT) return;
    record->left = true;
    record->finished = message->value;
    record->decision = message->call.digest;
}

static bool counts_against(const struct machine *machine, const struct machine_group *group, int rank) {
    const struct rank_record *record = &group->records[rank];
    return record->decision || !(record->left || is_proven(machine->peers[group->members[rank]].state));
}

/* Suspected ranks count against us, because they may be going on together on the other side of a
 * partition. */
static bool has_quorum(const struct machine *machine, struct machine_group *group) {
    struct shrink_consensus *shrink = &group->shrink;
    int first_present = NO_RANK;
    shrink->present = shrink->suspected = 0;
    for (int rank = group->size - 1; rank >= 0; rank--) {
        if (!machine_is_absent(machine, group, rank)) shrink->present++, first_present = rank;
        else if (counts_against(machine, group, rank)) shrink->suspected++, shrink->culprit = rank;
    }
    return shrink->present > shrink->suspected ||
           (shrink->present == shrink->suspected && first_present < shrink->culprit);
}

static bool view_is_stale(const struct machine *machine, const struct machine_group *group) {
    for (int rank = 0; rank < group->size; rank++)
        if (in_view(group, rank) && machine_is_absent(machine, group, rank)) return true;
    return group->shrink.count == 0;
}

static void choose_view(const struct machine *machine, struct machine_group *group) {
    struct shrink_consensus *shrink = &group->shrink;
    uint64_t vote = group->id;
    for (int rank = 0; rank < group->size; rank++) {
        if (machine_is_absent(machine, group, rank)) continue;
        group->records[rank].views++;
        vote = hash_add(vote, (uint64_t)rank);
    }
    vote |= 2; /* so that it is neither 0 nor MOVED */
    group->records[group->rank].vote = shrink->votes[shrink->count++] = vote;
    shrink->resend_at = 0;
}

/* The overlay drops a message only if memory is short, so a rare repeat is enough. */
static void send_vote(struct machine *machine, struct machine_group *group) {
    struct shrink_consensus *shrink = &group->shrink;
    if (machine->clock < shrink->resend_at) return;
    announce(machine, group, CONTROL_VOTE, group->records[group->rank].vote);
    shrink->resend_at = machine->clock + machine->silence_ns / 2;
}

static int first_dissenter(const struct machine_group *group) {
    for (int rank = 0; rank < group->size; rank++)
        if (in_view(group, rank) && group->records[rank].vote != group->records[group->rank].vote)
            return rank;
    return NO_RANK;
}

/* Returns which of this rank's views was decided, or their count if none was. A rank of the decided view has
 * voted for it (F2), and so finds the members in its own history. */
static int decided_view(const struct machine_group *group) {
    int view = 0;
    while (view < group->shrink.count && group->shrink.votes[view] != group->records[group->rank].decision)
        view++;
    return view;
}

static enum shrink_state decide(struct machine *machine, struct machine_group *group, uint64_t decision) {
    group->records[group->rank].decision = decision;
    announce(machine, group, CONTROL_DECISION, decision);
    if (decision == MOVED) return SHRINK_MOVED;
    return decided_view(group) < group->shrink.count ? SHRINK_DECIDED : SHRINK_LEFT_OUT;
}

static enum shrink_state try_decide(struct machine *machine, struct machine_group *group) {
    if (machine->expelled) return SHRINK_EXPELLED;
    for (int rank = 0; rank < group->size; rank++)
        if (group->records[rank].decision && in_view(group, rank))
            return decide(machine, group, group->records[rank].decision);
    if (view_is_stale(machine, group)) {
        if (!has_quorum(machine, group)) return SHRINK_NO_QUORUM;
        choose_view(machine, group);
    }
    send_vote(machine, group);
    group->shrink.culprit = first_dissenter(group);
    if (group->shrink.culprit == NO_RANK) return decide(machine, group, group->records[group->rank].vote);
    return machine->clock >= group->shrink.deadline ? SHRINK_TIMED_OUT : SHRINK_VOTING;
}

void consensus_step(struct machine *machine, struct machine_group *group) {
    group->shrink.state = try_decide(machine, group);
}

void machine_shrink(struct machine *machine, struct machine_group *group, int64_t timeout_ns) {
    group->shrink.state = SHRINK_VOTING;
    group->shrink.deadline = machine->clock + min_ns(timeout_ns, INT64_MAX - machine->clock);
}

int machine_survivors(const struct machine_group *group, int *members) {
    int view = decided_view(group), count = 0;
    for (int rank = 0; rank < group->size; rank++)
        if (group->records[rank].views > view) members[count++] = group->members[rank];
    return count;
}

void machine_move(struct machine *machine, struct machine_group *group) {
    group->shrink.state = decide(machine, group, MOVED);
}

void machine_leave_group(struct machine *machine, struct machine_group *group, uint64_t finished) {
    if (group->shrink.state == SHRINK_VOTING) group->shrink.state = SHRINK_IDLE;
    struct control_message message = {CONTROL_LEFT, .group = group->id, .value = finished,
                                      .call.digest = group->records[group->rank].decision};
    machine_flood(machine, message, NULL);
}
