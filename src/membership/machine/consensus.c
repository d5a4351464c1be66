/* The shrink consensus: the ranks of a failed group agree on who goes on. It does the job of ULFM's
 * MPI_Comm_shrink. It is a leaderless, all-to-all agreement on a membership view, with a majority rule
 * against split brain as in primary-partition group membership.
 *
 * MODEL. Ranks fail by crashing and never lie. The network may lose, delay and partition, and heal at any
 * moment. At rank p, another rank is present, suspected or proven gone (is_proven, or it left this group with
 * no decision). A rank that has ceased to be present never becomes present again. A view is a set of ranks.
 * Messages name a view by a hash, and we assume that hashes do not collide. The layers below give this:
 *
 *   D1. Accuracy for a majority. Let M be a quorum of the job whose members keep running and reach each other
 *       within the detector's limit. No member of M is ever suspected by another (detector.c). Anybody else
 * may be suspected wrongly, and may suspect anybody. D2. Completeness. A rank that has ended, or stays out of
 * reach, ceases to be present in bounded time. D3. Causal delivery. A flood reaches every rank that stays
 * connected to its origin through ranks that are present, however often connections break, and after all
 * verdicts that its origin knew (overlay.c). D4. Sound proof. If q has voted for a view without a running
 * rank p, then p does not count q as proven gone, unless p has been expelled. For q can drop p only after a
 * verdict on p. If a quorum gave that verdict, it reaches p ahead of any news of q's end, by D3. The close of
 * a connection can overtake it, but a close is proof only within q's lease, which ends before p's time to
 * answer does (neighbours.c). If q gave the verdict alone, in a minority, it said so first, and its end is no
 * proof to anybody outside a minority.
 *
 * These rest on assumptions about the world:
 *
 *   A1. Nobody forges a close or a reset on an established connection. A refusal to connect can be forged, as
 *       firewalls do, but not in the moment between a loss and the overlay's repair.
 *   A2. The clock that times a lease runs while its member is stopped, and clocks run at nearly the same
 * rate. Members have the same silence limit. A3. The lease covers the rounds that its giver knows of. A rank
 * that has missed a whole round may still adopt its verdict and vote. We assume that it does not then die at
 * once with all copies of that verdict towards p lost, while its reset gets through. A4. A group that is
 * split between two minorities of the job has the quorum rule, but not D4. We assume that one of its sides
 * does not get proof of the other's end. A5. The overlay within M can be joined up: it stays connected, or
 * fewer than 128 members in a row are out of reach. The overlay's log holds the floods of one outage.
 *
 * PROTOCOL. Rank p repeats these steps (try_decide):
 *
 *   1. If p has been expelled, it fails.
 *   2. If a rank in the view that p last voted for has announced a decision, p adopts it. Before its first
 * vote, p adopts from any rank.
 *   3. If p has not voted yet, or a rank of its view is no longer present, its new view is the ranks that are
 *      present. The view must have a quorum, or p fails: it must be larger than the set that p suspects, or
 * as large and hold the lowest rank of the two. Ranks that are proven gone count for neither side.
 *   4. p floods a vote for its view.
 *   5. If the last vote received from every rank of the view is for that view, p decides on it.
 *   6. If p has not decided within the group's timeout, it fails.
 *
 * A rank that decides floods the decision and never votes again. It goes on only if it had voted for the
 * decided view, and so is in it. A rank that leaves the group says so, and repeats its decision if it has
 * one. A decided view opens as a group only when all its ranks have decided on it. If it cannot, those who
 * did shrink it in turn (group/recovery.c).
 *
 * Two facts follow directly. F1: each new view of a rank is a strict subset of its previous one. F2: every
 * rank of a decided view has voted for it, since the first rank to decide it used step 5.
 *
 * AGREEMENT. If p decides V, q decides W, and both ranks are in both views, then V = W. This needs none of D1
 * to D4.
 *
 * Proof. By F2, p voted for both, so by F1 one contains the other. Suppose that W is strictly smaller; the
 * other case is symmetric. Rank p is in W and decides V, so let r be the first rank of W to decide V. By F2
 * and F1, r's last vote is for W or a subset of it. So r did not decide V in step 5, which decides only the
 * last vote. It adopted V in step 2 from a rank in that last view, which is a rank of W that decided V before
 * r did. That contradicts the choice of r.
 *
 * AT MOST ONE SIDE GOES ON. Let two different views V and W be decided. Suppose first that they are disjoint.
 * Take a rank p of V when it checks the quorum for V. It is not expelled, and no rank of W is present there.
 * A rank of W votes for W before it ends, so by D4 it is not proven gone there either. So p suspects all of
 * W, and |V| >= |W|. By symmetry |W| >= |V|. Then p suspects just W, and the tie rule puts the lowest rank of
 * the two in V. By symmetry it is also in W, which is a contradiction.
 *
 * So they overlap, and one contains the other, say V contains W. As above, no rank of W decides V, so V never
 * opens. Its other ranks can go on only with a view of V that lacks all of W. W had a quorum against them,
 * and by D4 they suspect all of W, so they have none.
 *
 * THE MAJORITY GOES ON, WHOLE. Let M of D1 be a quorum of the group too. Every view of a rank of M holds all
 * of M, and so has a quorum. Every view that one of them adopts comes from a rank that is present in its
 * view. Such a rank has dropped no rank of M, since that takes a verdict which no quorum gives, or it is in a
 * minority and has no quorum in step 3.
 *
 * TERMINATION. Every call returns, by step 6 at the latest. Suppose that the faults stop and that all running
 * ranks call it. By F1 a view changes fewer than n times. By D2, and because the majority adopts one set of
 * verdicts, all views on its side end as the same set. By D3 each rank then receives all votes for that view,
 * or a decision, and so decides. A rank on another side fails in step 1 or 3.
 *
 * MOVED is a decision outside the vote. A rank announces it when it knows that all ranks have formed a new
 * job, and the others adopt it in step 2. It never votes, so a view W can be decided as well only without it.
 * The new job's group then stands where V stood above. It never opens, so the ranks that were to join leave
 * it, and do not add to the side that moved. The ranks of W leave it as PEER_STAYED, which is no proof. So
 * those who moved have no quorum there. A rank that leaves one job to go on in another keeps its connections
 * until that news is acknowledged or its leases have ended (machine_linger). As in A3, we assume that it is
 * not killed just then.
 *
 * COST. Each view costs one flood for each rank, and so does the decision: O(n^2 log n) messages in all, and
 * O(log n) hops of latency, when the ranks start from the same view. */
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
    machine->goes_on_elsewhere |= decision == MOVED;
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
