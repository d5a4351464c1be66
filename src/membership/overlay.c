/* How notices travel. Most are flooded: each member passes one on when it first hears it, and before it
 * acts on it. Links keep order, so whoever hears of a member's end has first heard all that it said.
 * The rest hop towards one member, each time over the link that ends nearest to it. */
#include <stdlib.h>

#include "base/log.h"
#include "membership/state.h"

enum { HOPS_MAX = 64, WINDOW = 64 };

/* Members mostly go together, so links are mended only after a pause. */
static const int64_t REPAIR_DELAY_NS = 30 * NS_PER_MS;

static bool is_trusted(const struct job *job, const struct control_connection *control) {
    return job->liveness[control->member].state == PEER_ALIVE;
}

/* At a job's end everybody hears of everybody's leaving, so the job thread sends those in batches. */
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

/* A new link may join members that have missed each other's news. */
void overlay_send_states(struct job *job, struct control_connection *control) {
    control_send(job, control, &(struct control_message){CONTROL_HEARTBEAT, .to = TO_ALL}, NULL);
    for (int member = 0; member < job->config.size; member++) {
        struct control_message message = state_message(job, member, job->liveness[member].state);
        if (message.value != PEER_ALIVE) control_send(job, control, &message, NULL);
    }
}

/* The member itself is told too: if it was only stopped, it must not go on as if the others had died. */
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

/* Nothing is believed from a member that was given up: across a cut that heals, it blames the healthy. One
 * that left is heard out, since a new link may have brought the news ahead of its own last words. */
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
