/* The detector of silent members. As in SWIM, a suspicion can be refuted, and by any path. As in Rapid, no
 * single observer is believed, and all who were lost together are found together.
 *
 *   1. A member that misses a neighbour's heartbeats starts the next round (neighbours.c). That accuses
 *      nobody.
 *   2. Every member answers a round as soon as it learns of it, and starts its own timer. No timer is ever
 * set by what another member says, so a report that was held up in a partition does no harm after the heal.
 *   3. If all answers arrive, the round is over. Otherwise, after detector_limit, the round expires at this
 *      member, which tells the others so.
 *   4. Once the round has expired at a quorum, those who have not answered are declared PEER_SILENT. That is
 *      flooded, and final. A quorum is as in the consensus: more than half of the members that have not been
 *      declared gone, or half of them with the lowest.
 *   5. A member whose round expires without answers from a quorum is in a minority, and says so. From then on
 *      it declares members silent by its own timer and keeps that to itself, so groups that lie within its
 * side still work. The majority declares it silent, even if the partition has healed.
 *
 * The state is two counters for each member, the last round that it answered and the last that expired there.
 * Neighbours gossip changes as bitmaps, and merge them by taking the maximum. Answers go out before expiries,
 * so whoever knows that a round expired at p also knows every answer that p had.
 *
 * ACCURACY. Let M be a quorum whose members keep running, and reach each other within detector_limit. Every
 * quorum holds a member p of M, and p has all of M's answers before a round expires there. So no member of M
 * is ever declared in step 4, or is in a minority in step 5, whatever the others see and whenever it arrives.
 *
 * COMPLETENESS. If some members cannot be reached, one of them follows a reachable member on the ring, and
 * that one starts a round. It expires at all who are reachable, and they are a quorum or a minority. More may
 * be lost after they have answered, with nobody left to watch them, so rounds are repeated for as long as one
 * is open.
 *
 * COST. A healthy job has no rounds. In a round each member sends each neighbour O(n / 64) messages, at most
 * GOSSIPS_PER_HEARTBEAT times in a heartbeat interval, for the O(log n) hops that the answers need. */
#include "membership/machine/internal.h"

enum { GOSSIPS_PER_HEARTBEAT = 16 };

/* A round starts an eighth of the silence limit into an outage, so the verdict comes just after the limit. An
 * outage that begins during a round may still last 90% of the limit. The round trips leave time to dial
 * again. */
int64_t detector_limit(const struct machine *machine) {
    return machine->silence_ns - machine->silence_ns / 16 + 4 * machine->round_trip_ns;
}

int64_t detector_unanswered_for(const struct machine *machine, int member) {
    uint64_t next = machine->peers[member].rounds[ANSWERED] + 1;
    if (next > machine->rounds.latest) return 0;
    if (machine->rounds.latest - next >= ROUNDS_KEPT) next = machine->rounds.latest - ROUNDS_KEPT + 1;
    return machine->clock - machine->rounds.began[next % ROUNDS_KEPT];
}

static void raise_counter(struct machine *machine, int member, enum round_counter counter, uint64_t round) {
    machine->peers[member].rounds[counter] = round;
    machine->rounds.unsent[member / BLOCK_MEMBERS][counter] |= UINT64_C(1) << member % BLOCK_MEMBERS;
    machine->rounds.any_unsent = machine->rounds.changed = true;
}

void detector_join_round(struct machine *machine, uint64_t round) {
    struct detector_rounds *rounds = &machine->rounds;
    if (round <= rounds->latest) return;
    for (uint64_t i = 0; i < ROUNDS_KEPT && round - i > rounds->latest; i++)
        rounds->began[(round - i) % ROUNDS_KEPT] = machine->clock;
    rounds->latest = round;
    rounds->open = true;
    if (round - rounds->ended > ROUNDS_KEPT) rounds->ended = round - ROUNDS_KEPT;
    raise_counter(machine, machine->self, ANSWERED, round);
}

void detector_receive(struct machine *machine, const struct control_message *message) {
    enum round_counter counter = message->kind == CONTROL_ANSWERED ? ANSWERED : EXPIRED;
    detector_join_round(machine, message->number);
    for (uint64_t members = message->value; members; members &= members - 1) {
        int member = message->subject * BLOCK_MEMBERS + __builtin_ctzll(members);
        if (machine->peers[member].rounds[counter] >= message->number) continue;
        raise_counter(machine, member, counter, message->number);
        if (counter == ANSWERED) neighbours_note_answer(machine, member);
    }
}

/* Sends one message for each distinct value among the counters of `members`, to one neighbour or to all. */
static void send_block(struct machine *machine, struct machine_connection *to, enum round_counter counter,
                       int block, uint64_t members) {
    const struct peer_liveness *peers = &machine->peers[block * BLOCK_MEMBERS];
    while (members) {
        struct control_message message = {counter == ANSWERED ? CONTROL_ANSWERED : CONTROL_EXPIRED,
                                          .origin = machine->self, .to = TO_ALL, .subject = block,
                                          .number = peers[__builtin_ctzll(members)].rounds[counter]};
        for (uint64_t rest = members; rest; rest &= rest - 1)
            if (peers[__builtin_ctzll(rest)].rounds[counter] == message.number) message.value |= rest & -rest;
        members &= ~message.value;
        if (message.number && to) send_on(machine, to, &message, NULL);
        else if (message.number) overlay_forward(machine, NULL, &message, NULL);
    }
}

void detector_synchronize(struct machine *machine, struct machine_connection *to) {
    for (enum round_counter counter = ANSWERED; counter <= EXPIRED; counter++)
        for (int block = 0; block * BLOCK_MEMBERS < machine->size; block++)
            send_block(machine, to, counter, block, block_members(machine, block));
}

static void gossip(struct machine *machine) {
    struct detector_rounds *rounds = &machine->rounds;
    for (enum round_counter counter = ANSWERED; counter <= EXPIRED; counter++) {
        for (int block = 0; block * BLOCK_MEMBERS < machine->size; block++) {
            send_block(machine, NULL, counter, block, rounds->unsent[block][counter]);
            rounds->unsent[block][counter] = 0;
        }
    }
    rounds->any_unsent = false;
    rounds->gossip_at = machine->clock + machine->heartbeat_ns / GOSSIPS_PER_HEARTBEAT;
}

/* The round goes out first, so that a member on our side of the partition waits for its own timer. */
void detector_note_minority(struct machine *machine, int member) {
    if (machine->peers[member].in_minority) return;
    machine->peers[member].in_minority = machine->rounds.changed = true;
    gossip(machine);
    overlay_announce(machine, CONTROL_MINORITY, member, 0);
}

static bool quorum_has_reached(const struct machine *machine, enum round_counter counter, uint64_t round) {
    int excess = 0, lowest = 0;
    for (int member = machine->size - 1; member >= 0; member--)
        if (is_alive(machine, member))
            excess += lowest = machine->peers[member].rounds[counter] >= round ? 1 : -1;
    return excess > 0 || (excess == 0 && lowest > 0);
}

static uint64_t answered_by_all(const struct machine *machine) {
    uint64_t round = machine->rounds.latest;
    for (int member = 0; member < machine->size; member++)
        if (is_alive(machine, member) && machine->peers[member].rounds[ANSWERED] < round)
            round = machine->peers[member].rounds[ANSWERED];
    return round;
}

/* This is where members are found to be silent. */
static void declare_unanswered(struct machine *machine, uint64_t round) {
    for (int member = 0; member < machine->size; member++) {
        if (!is_alive(machine, member) || machine->peers[member].rounds[ANSWERED] >= round) continue;
        machine->peers[member].unannounced = machine->peers[machine->self].in_minority;
        machine_declare(machine, member, PEER_SILENT);
    }
}

static void expire(struct machine *machine, uint64_t round) {
    machine->rounds.ended = round;
    raise_counter(machine, machine->self, EXPIRED, round);
    for (struct peer_liveness *peer = machine->peers; peer < machine->peers + machine->size; peer++)
        if (peer->rounds[ANSWERED] < round) peer->doubted_until = machine->clock + machine->silence_ns / 2;
    if (machine->peers[machine->self].in_minority) declare_unanswered(machine, round);
}

static int64_t next_expiry(const struct machine *machine) {
    const struct detector_rounds *rounds = &machine->rounds;
    if (rounds->ended == rounds->latest) return INT64_MAX;
    return rounds->began[(rounds->ended + 1) % ROUNDS_KEPT] + detector_limit(machine);
}

/* Takes one step of the protocol. If that changes anything, rounds.changed asks for another. */
static void judge(struct machine *machine) {
    struct detector_rounds *rounds = &machine->rounds;
    uint64_t complete = answered_by_all(machine);
    rounds->changed = false;
    rounds->open = complete < rounds->latest;
    if (complete > rounds->ended) rounds->ended = complete;
    if (machine->clock >= next_expiry(machine)) {
        expire(machine, rounds->ended + 1);
    } else if (machine->peers[machine->self].in_minority) {
        return;
    } else if (!rounds->open) {
        for (int member = 0; member < machine->size; member++)
            if (machine->peers[member].in_minority) machine_declare(machine, member, PEER_SILENT);
    } else if (!quorum_has_reached(machine, ANSWERED, rounds->ended)) {
        detector_note_minority(machine, machine->self);
        declare_unanswered(machine, rounds->ended);
    } else if (quorum_has_reached(machine, EXPIRED, complete + 1)) {
        declare_unanswered(machine, complete + 1);
    }
}

static int64_t next_repeat(const struct machine *machine) {
    const struct detector_rounds *rounds = &machine->rounds;
    return rounds->open ? rounds->began[rounds->latest % ROUNDS_KEPT] + machine->silence_ns / 4 : INT64_MAX;
}

int64_t detector_tick(struct machine *machine) {
    struct detector_rounds *rounds = &machine->rounds;
    while (rounds->changed || machine->clock >= next_expiry(machine)) judge(machine);
    if (machine->clock >= next_repeat(machine)) detector_join_round(machine, rounds->latest + 1);
    if (rounds->any_unsent && machine->clock >= rounds->gossip_at) gossip(machine);
    int64_t due = min_ns(next_expiry(machine), next_repeat(machine));
    return min_ns(due, rounds->any_unsent ? rounds->gossip_at : INT64_MAX);
}
