/* The control overlay carries messages over the connections that neighbours.c keeps, in both directions. A
 * member has O(log n) neighbours, a message needs O(log n) hops, and no member is one that all depend on.
 *
 *   - A flood goes to all members. Each forwards the first copy that it receives to its other neighbours,
 *     before it acts on it, and recognises later copies by the origin's sequence number. A flood costs
 *     O(n log n) messages.
 *   - A fact about a member is flooded too. It needs no sequence number, because it changes only once.
 *   - A message for one member goes, at each hop, to the neighbour that is nearest to it on the ring. It can
 * be lost, so its sender repeats it or does without.
 *
 * There are no acknowledgements. Instead a new connection starts with all facts and all recent floods, as in
 * anti-entropy protocols, so nothing is lost with an old one. Connections keep order, and members forward
 * before they act. So delivery is causal: a member that hears of another's end has first heard what that one
 * had sent and passed on. */
#include <stdlib.h>

#include "base/types.h"
#include "membership/machine/internal.h"

enum { HOPS_MAX = 64, WINDOW = 64 };

/* Members tend to end together, so the overlay is repaired only after a pause. */
static const int64_t REPAIR_DELAY_NS = 30 * NS_PER_MS;

void overlay_forward(struct machine *machine, const struct machine_connection *except,
                     const struct control_message *message, const char *text) {
    for (struct machine_connection *to = machine->connections; to; to = to->next)
        if (to != except && is_alive(machine, to->member)) send_on(machine, to, message, text);
}

/* Questions are not logged, since they are of no use later. If memory is short, a flood loses its text. */
static void log_flood(struct machine *machine, const struct control_message *message, const char *text) {
    if (message->kind == CONTROL_QUERY || message->kind == CONTROL_LINK_DOWN) return;
    struct logged_flood *entry = &machine->log[machine->log_total % machine->log_capacity];
    if (machine->log_total++ >= machine->log_capacity) free(entry->text);
    *entry = (struct logged_flood){*message, message->text_bytes ? strdup(text) : NULL, machine->clock};
    entry->message.text_bytes = (uint16_t)(entry->text ? strlen(entry->text) : 0);
}

void machine_flood(struct machine *machine, struct control_message message, const char *text) {
    message.origin = machine->self;
    message.to = TO_ALL;
    message.number = ++machine->floods;
    message.text_bytes = (uint16_t)(text ? strlen(text) : 0);
    overlay_forward(machine, NULL, &message, text);
    log_flood(machine, &message, text);
}

/* A neighbour that has fallen silent counts as further away than any other. */
static int distance(const struct machine *machine, int neighbour, int target) {
    int apart = abs(neighbour - target),
        penalty = neighbours_is_silent(machine, neighbour) ? machine->size : 0;
    return penalty + (apart < machine->size - apart ? apart : machine->size - apart);
}

static void route_towards(struct machine *machine, struct control_message message) {
    struct machine_connection *best = NULL;
    for (struct machine_connection *to = machine->connections; to; to = to->next) {
        if (!is_alive(machine, to->member) || to->ended || to->retired) continue;
        if (!best || distance(machine, to->member, message.to) < distance(machine, best->member, message.to))
            best = to;
    }
    message.text_bytes = 0;
    if (best && ++message.number < HOPS_MAX) send_on(machine, best, &message, NULL);
}

void machine_send(struct machine *machine, int member, struct control_message message) {
    message.origin = machine->self;
    message.to = member;
    if (is_alive(machine, member)) route_towards(machine, message);
}

static void send_fact(struct machine *machine, struct machine_connection *to, enum control_kind kind,
                      int member, uint64_t value) {
    struct control_message message = {(uint16_t)kind, .origin = machine->self, .to = TO_ALL,
                                      .subject = member, .value = value};
    send_on(machine, to, &message, NULL);
}

/* A member that was given up may only have been stopped or cut off. It must learn that it was expelled, and
 * not go on as if the others had died. */
void overlay_announce(struct machine *machine, enum control_kind kind, int member, uint64_t value) {
    for (struct machine_connection *to = machine->connections; to; to = to->next)
        if (!is_proven(machine->peers[to->member].state)) send_fact(machine, to, kind, member, value);
}

static void send_states(struct machine *machine, struct machine_connection *to, bool proven) {
    for (int member = 0; member < machine->size; member++) {
        const struct peer_liveness *peer = &machine->peers[member];
        if (member != machine->self && peer->state != PEER_ALIVE && !peer->unannounced &&
            is_proven(peer->state) == proven)
            send_fact(machine, to, CONTROL_PEER_STATE, member, peer->state);
    }
}

/* A member that has missed a flood for longer than two verdicts take has been given up. */
static void replay_log(struct machine *machine, struct machine_connection *to) {
    size_t first = machine->log_total, oldest = first - min_size(first, machine->log_capacity);
    while (first > oldest && (machine->clock - machine->log[(first - 1) % machine->log_capacity].at) / 2 <
                                 machine_verdict_limit(machine))
        first--;
    for (; first < machine->log_total; first++) {
        const struct logged_flood *entry = &machine->log[first % machine->log_capacity];
        send_on(machine, to, &entry->message, entry->text);
    }
}

/* The order keeps delivery causal where the consensus needs it: suspicions, then votes and decisions, and
 * then proofs. Our own state comes last of its kind, because the other side may stop listening at that. */
void overlay_synchronize(struct machine *machine, struct machine_connection *to) {
    detector_synchronize(machine, to);
    for (int member = 0; member < machine->size; member++)
        if (machine->peers[member].in_minority) send_fact(machine, to, CONTROL_MINORITY, member, 0);
    send_states(machine, to, false);
    if (machine->expelled) send_fact(machine, to, CONTROL_PEER_STATE, machine->self, machine->expelled);
    enum peer_state own = machine->peers[machine->self].state;
    if (own == PEER_STAYED) send_fact(machine, to, CONTROL_PEER_STATE, machine->self, own);
    replay_log(machine, to);
    send_states(machine, to, true);
    if (own == PEER_LEFT) send_fact(machine, to, CONTROL_PEER_STATE, machine->self, own);
}

/* A member of a minority may have gone on in a group of its own side, so to the majority its end is no proof.
 */
void machine_declare(struct machine *machine, int member, enum peer_state state) {
    struct peer_liveness *peer = &machine->peers[member];
    if (peer->state != PEER_ALIVE) return;
    if (peer->in_minority && !machine->peers[machine->self].in_minority && is_proven(state))
        state = PEER_SILENT;
    if (!peer->unannounced) overlay_announce(machine, CONTROL_PEER_STATE, member, state);
    peer->state = state;
    peer->finger = peer->probed = false;
    machine->rounds.changed = true;
    if (!machine->repair_at) machine->repair_at = machine->clock + REPAIR_DELAY_NS;
    machine->outputs->verdict(machine->driver, member);
}

/* Passing the verdict on stops the neighbours from believing what we see from now on. */
void overlay_expel(struct machine *machine, enum peer_state state) {
    if (machine->leaving || machine->expelled) return;
    machine->expelled = state;
    overlay_announce(machine, CONTROL_PEER_STATE, machine->self, state);
    machine->outputs->verdict(machine->driver, machine->self);
}

/* Detects duplicates with a sliding window. A message that is older than the window counts as a duplicate. */
static bool is_first_copy(struct peer_liveness *origin, uint64_t number) {
    if (number > origin->newest) {
        uint64_t ahead = number - origin->newest;
        origin->seen = (ahead < WINDOW ? origin->seen << ahead : 0) | 1;
        origin->newest = number;
        return true;
    }
    uint64_t behind = origin->newest - number;
    if (behind >= WINDOW || origin->seen >> behind & 1) return false;
    origin->seen |= UINT64_C(1) << behind;
    return true;
}

static void receive_flood(struct machine *machine, const struct machine_connection *from,
                          const struct control_message *message, const char *text) {
    if (message->origin == machine->self || !is_first_copy(&machine->peers[message->origin], message->number))
        return;
    overlay_forward(machine, from, message, text);
    log_flood(machine, message, text);
    for (struct machine_group *group = machine->groups; group; group = group->next)
        consensus_record(group, message);
    if (message->kind == CONTROL_LINK_DOWN) neighbours_receive_link_down(machine, message);
    else machine->outputs->deliver(machine->driver, message, text);
}

static void receive_state(struct machine *machine, struct machine_connection *from, int member,
                          enum peer_state state) {
    from->ended |= member == from->member && (state == PEER_LEFT || state == PEER_STAYED);
    if (member == machine->self) overlay_expel(machine, state);
    else machine_declare(machine, member, state);
}

static bool is_member(const struct machine *machine, int member) {
    return member >= 0 && member < machine->size;
}

/* Any two such numbers can be added. */
static bool is_moderate(uint64_t number) { return number < UINT64_C(1) << 62; }

bool machine_accepts(const struct machine *machine, const struct control_message *message) {
    if (message->kind >= CONTROL_KINDS || message->text_bytes >= ERROR_TEXT_MAX) return false;
    if (!is_member(machine, message->origin) || (message->to != TO_ALL && !is_member(machine, message->to)))
        return false;
    const struct heartbeat *heartbeat = &message->heartbeat;
    uint64_t value = message->value;
    int subject = message->subject;
    switch (message->kind) {
    case CONTROL_HEARTBEAT:
        return is_moderate(heartbeat->sent | heartbeat->echo | heartbeat->lease_ns |
                           heartbeat->round_trip_ns);
    case CONTROL_PEER_STATE: return is_member(machine, subject) && value > PEER_ALIVE && value < PEER_STATES;
    case CONTROL_MINORITY: return is_member(machine, subject);
    case CONTROL_ANSWERED:
    case CONTROL_EXPIRED:
        return subject >= 0 && subject <= (machine->size - 1) / BLOCK_MEMBERS &&
               !(value & ~block_members(machine, subject)) && is_moderate(message->number);
    case CONTROL_FAILED: return value > GSYNC_OK && value <= GSYNC_ERR_STATE;
    case CONTROL_PROGRESS:
        return is_moderate(message->progress.collective_idle_ns | message->progress.transfer_idle_ns);
    default: return true;
    }
}

/* A neighbour that we have given up is ignored. One that left on purpose is still read, because another
 * connection may have brought the news of its leaving ahead of its own final messages. */
void machine_receive(struct machine *machine, struct machine_connection *from,
                     const struct control_message *message, const char *text) {
    enum peer_state sender = machine->peers[from->member].state;
    if (neighbours_receive(machine, from, message) || (sender != PEER_ALIVE && sender != PEER_LEFT)) return;
    if (message->kind == CONTROL_PEER_STATE)
        receive_state(machine, from, message->subject, (enum peer_state)message->value);
    else if (message->kind == CONTROL_MINORITY) detector_note_minority(machine, message->subject);
    else if (message->kind == CONTROL_ANSWERED || message->kind == CONTROL_EXPIRED)
        detector_receive(machine, message);
    else if (message->to == TO_ALL) receive_flood(machine, from, message, text);
    else if (message->to == machine->self) machine->outputs->deliver(machine->driver, message, text);
    else route_towards(machine, *message);
}
