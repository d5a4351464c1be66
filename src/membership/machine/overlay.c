/* The control overlay carries control messages by flooding, or by greedy routing on a ring. As in Chord, each
 * member connects to the live members that lie 1, 2, 4... places after it, and connections work in both
 * directions. So a member has O(log n) neighbours, a message needs O(log n) hops, and no member is one that
 * all depend on. The failure detector opens the connections, and repairs them after a loss.
 *
 *   - A flood goes to all members. Each forwards the first copy that it receives to its other neighbours,
 *     before it acts on it, and recognises later copies by the origin's sequence number. A flood costs O(n
 *     log n) messages.
 *   - A change of a peer's state is flooded too. It needs no sequence number, because a state changes only
 *     once.
 *   - A message for one member goes, at each hop, to the neighbour that is nearest to it on the ring.
 *
 * Connections keep order, and members forward before they act. So a member that hears of another's leaving
 * has first heard what that one flooded, as long as the overlay has not changed meanwhile.
 *
 * There are no acknowledgements, and a message can be lost with a connection. Only peer states are sent again
 * on a new connection. Votes and the watchdog's signatures are repeated by their senders. */
#include <stdlib.h>

#include "membership/machine/internal.h"

enum { HOPS_MAX = 64, WINDOW = 64 };

/* Members tend to end together, so the overlay is repaired only after a pause. */
static const int64_t REPAIR_DELAY_NS = 30 * NS_PER_MS;

static void forward(struct machine *machine, const struct machine_connection *from,
                    const struct control_message *message, const char *text) {
    for (struct machine_connection *to = machine->connections; to; to = to->next)
        if (to != from && is_alive(machine, to->member)) send_on(machine, to, message, text);
}

static void log_flood(struct machine *machine, const struct control_message *message) {
    if (message->kind == CONTROL_QUERY) return;
    machine->log[machine->log_total++ % machine->log_capacity] = (struct logged_flood){*message};
}

void machine_flood(struct machine *machine, struct control_message message, const char *text) {
    message.origin = machine->self;
    message.to = TO_ALL;
    message.number = ++machine->floods;
    message.text_bytes = (uint16_t)(text ? strlen(text) : 0);
    forward(machine, NULL, &message, text);
    log_flood(machine, &message);
}

static int distance(const struct machine *machine, int a, int b) {
    int apart = abs(a - b);
    return apart < machine->size - apart ? apart : machine->size - apart;
}

static void route_towards(struct machine *machine, struct control_message message) {
    struct machine_connection *best = NULL;
    for (struct machine_connection *to = machine->connections; to; to = to->next) {
        if (!is_alive(machine, to->member)) continue;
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

static struct control_message state_message(const struct machine *machine, int member,
                                            enum peer_state state) {
    return (struct control_message){CONTROL_PEER_STATE, .origin = machine->self, .to = TO_ALL,
                                    .subject = member, .value = state};
}

void overlay_synchronize(struct machine *machine, struct machine_connection *to) {
    for (int member = 0; member < machine->size; member++) {
        struct control_message message = state_message(machine, member, machine->peers[member].state);
        if (message.value != PEER_ALIVE) send_on(machine, to, &message, NULL);
    }
}

/* The message is forwarded before the state changes, so that the member itself gets it too. If it was only
 * stopped, it must learn that it was expelled, and not go on as if the others had died. */
void machine_declare(struct machine *machine, int member, enum peer_state state) {
    struct peer_liveness *peer = &machine->peers[member];
    if (peer->state != PEER_ALIVE) return;
    struct control_message message = state_message(machine, member, state);
    forward(machine, NULL, &message, NULL);
    peer->state = state;
    peer->wanted = false;
    if (!machine->repair_at) machine->repair_at = machine->clock + REPAIR_DELAY_NS;
    machine->outputs->verdict(machine->driver, member);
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
    forward(machine, from, message, text);
    log_flood(machine, message);
    for (struct machine_group *group = machine->groups; group; group = group->next)
        consensus_record(group, message);
    machine->outputs->deliver(machine->driver, message, text);
}

static void receive_state(struct machine *machine, int member, enum peer_state state) {
    if (member != machine->self) {
        machine_declare(machine, member, state);
    } else if (!machine->leaving && !machine->expelled) {
        machine->expelled = true;
        machine->outputs->verdict(machine->driver, member);
    }
}

static bool is_member(const struct machine *machine, int member) {
    return member >= 0 && member < machine->size;
}

bool machine_accepts(const struct machine *machine, const struct control_message *message) {
    if (message->kind >= CONTROL_KINDS || message->text_bytes >= ERROR_TEXT_MAX) return false;
    if (!is_member(machine, message->origin) || (message->to != TO_ALL && !is_member(machine, message->to)))
        return false;
    uint64_t value = message->value;
    if (message->kind == CONTROL_FAILED) return value > GSYNC_OK && value <= GSYNC_ERR_STATE;
    if (message->kind != CONTROL_PEER_STATE) return true;
    return is_member(machine, message->subject) && value > PEER_ALIVE && value < PEER_STATES;
}

/* Messages from a neighbour that we have declared failed are ignored. A neighbour that left on purpose is
 * still read, because a new connection may have brought the news of its leaving ahead of its own final
 * messages. */
void machine_receive(struct machine *machine, struct machine_connection *from,
                     const struct control_message *message, const char *text) {
    struct peer_liveness *peer = &machine->peers[from->member];
    from->confirmed = true;
    peer->heard = machine->clock;
    peer->heard_real = machine->real_clock;
    if (message->kind == CONTROL_HEARTBEAT || (peer->state != PEER_ALIVE && peer->state != PEER_LEFT)) return;
    if (message->kind == CONTROL_PEER_STATE) {
        from->ended |= message->subject == from->member;
        receive_state(machine, message->subject, (enum peer_state)message->value);
    } else if (message->to == TO_ALL) {
        receive_flood(machine, from, message, text);
    } else if (message->to == machine->self) {
        machine->outputs->deliver(machine->driver, message, text);
    } else {
        route_towards(machine, *message);
    }
}
