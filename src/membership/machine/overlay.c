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

#include "base/log.h"
#include "membership/state.h"

enum { HOPS_MAX = 64, WINDOW = 64 };

/* Members tend to end together, so the overlay is repaired only after a pause. */
static const int64_t REPAIR_DELAY_NS = 30 * NS_PER_MS;

static bool is_trusted(const struct job *job, const struct control_connection *control) {
    return job->liveness[control->member].state == PEER_ALIVE;
}

/* At the end of a job, every member hears of every other's leaving. Those messages are only queued, so that
 * the job thread sends them in batches. */
static void forward(struct job *job, const struct control_connection *from,
                    const struct control_message *message, const char *text) {
    bool can_wait = message->kind == CONTROL_PEER_STATE ? message->value == PEER_LEFT
                                                        : from && message->kind == CONTROL_LEFT;
    for (int i = 0; i < job->control_count; i++) {
        if (job->controls[i] == from || !is_trusted(job, job->controls[i])) continue;
        if (can_wait) control_queue(job->controls[i], message, text);
        else control_send(job, job->controls[i], message, text);
    }
}

void overlay_flood(struct job *job, struct control_message message, const char *text) {
    message.origin = job->config.rank;
    message.to = TO_ALL;
    message.number = ++job->floods;
    message.text_bytes = (uint16_t)(text ? strlen(text) : 0);
    forward(job, NULL, &message, text);
}

static int distance(const struct job *job, int a, int b) {
    int apart = abs(a - b);
    return apart < job->config.size - apart ? apart : job->config.size - apart;
}

static void route_towards(struct job *job, struct control_message message) {
    struct control_connection *best = NULL;
    for (int i = 0; i < job->control_count; i++) {
        struct control_connection *control = job->controls[i];
        if (!is_trusted(job, control)) continue;
        if (!best || distance(job, control->member, message.to) < distance(job, best->member, message.to))
            best = control;
    }
    message.text_bytes = 0;
    if (best && ++message.number < HOPS_MAX) control_send(job, best, &message, NULL);
}

void overlay_send(struct job *job, int member, struct control_message message) {
    message.origin = job->config.rank;
    message.to = member;
    if (job->liveness[member].state == PEER_ALIVE) route_towards(job, message);
}

static struct control_message state_message(const struct job *job, int member, enum peer_state state) {
    return (struct control_message){CONTROL_PEER_STATE, .origin = job->config.rank, .to = TO_ALL,
                                    .subject = member, .value = state};
}

/* A new connection may join two members that have missed each other's news. The heartbeat confirms it. */
void overlay_send_states(struct job *job, struct control_connection *control) {
    control_send(job, control, &HEARTBEAT, NULL);
    for (int member = 0; member < job->config.size; member++) {
        struct control_message message = state_message(job, member, job->liveness[member].state);
        if (message.value != PEER_ALIVE) control_send(job, control, &message, NULL);
    }
}

/* The message is forwarded before the state changes, so that the member itself gets it too. If it was only
 * stopped, it must learn that it was expelled, and not go on as if the others had died. */
void overlay_declare(struct job *job, int member, enum peer_state state) {
    struct peer_liveness *peer = &job->liveness[member];
    if (peer->state != PEER_ALIVE) return;
    struct control_message message = state_message(job, member, state);
    forward(job, NULL, &message, NULL);
    peer->state = state;
    peer->wanted = false;
    if (!job->repair_at) job->repair_at = job->clock + REPAIR_DELAY_NS;
    if (state != PEER_LEFT) log_line(LOG_INFO, "rank %d has lost rank %d", job->config.rank, member);
    health_peer_changed(job, member);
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

static void receive_state(struct job *job, int member, enum peer_state state) {
    if (member != job->config.rank) {
        overlay_declare(job, member, state);
    } else if (!job->leaving && !job->expelled) {
        job->expelled = true;
        health_peer_changed(job, member);
    }
}

/* Ignore messages from a neighbour that we have declared failed. After a partition heals, it would report the
 * healthy majority as failed. A neighbour that left on purpose is still read, because a new connection may
 * have brought the news of its leaving ahead of its own final messages. */
void overlay_receive(struct job *job, struct control_connection *from, const struct control_message *message,
                     const char *text) {
    bool has_left = job->liveness[from->member].state == PEER_LEFT;
    if (message->kind == CONTROL_HEARTBEAT || !(has_left || is_trusted(job, from))) return;
    if (message->kind == CONTROL_PEER_STATE) {
        from->ended |= message->subject == from->member;
        receive_state(job, message->subject, (enum peer_state)message->value);
    } else if (message->to == job->config.rank) {
        health_receive(job, message, text);
    } else if (message->to != TO_ALL) {
        route_towards(job, *message);
    } else if (message->origin != job->config.rank &&
               is_first_copy(&job->liveness[message->origin], message->number)) {
        forward(job, from, message, text);
        health_receive(job, message, text);
    }
}
