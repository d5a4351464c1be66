/* How notices travel. Most are flooded: each member passes one on when it first hears it, and before it
 * acts on it. Links keep order, so whoever hears of a member's end has first heard all that it said.
 * The rest hop towards one member, each time over the link that ends nearest to it. */
#include <stdlib.h>

#include "base/log.h"
#include "membership/state.h"

enum { HOPS_MAX = 64, WINDOW = 64 };

/* Members mostly go together, so links are mended only after a pause. */
static const int64_t MEND_PAUSE_NS = 30 * NS_PER_MS;

static bool is_heeded(const struct job *job, const struct control_connection *link) {
    return job->contacts[link->member].fate == FATE_ALIVE;
}

/* Notices may be sent by any thread, and what a socket did not take is left to the job thread. */
static void send_over(struct job *job, struct control_connection *link, const struct control_message *notice,
                      const char *text) {
    bool was_clear = link->queued == 0;
    link_send(link, notice, text);
    if (was_clear && link->queued) job_wake(job);
}

/* At a job's end everybody hears of everybody's leaving, so the job thread sends those in batches. */
static void pass_on(struct job *job, const struct control_connection *from,
                    const struct control_message *notice, const char *text) {
    bool can_wait =
        notice->kind == NOTICE_FATE ? notice->value == FATE_LEFT : from && notice->kind == NOTICE_LEFT;
    for (int i = 0; i < job->link_count; i++) {
        if (job->links[i] == from || !is_heeded(job, job->links[i])) continue;
        if (can_wait) link_queue(job->links[i], notice, text);
        else send_over(job, job->links[i], notice, text);
    }
}

void gossip_flood(struct job *job, struct control_message notice, const char *text) {
    notice.origin = job->plan.rank;
    notice.to = TO_ALL;
    notice.number = ++job->floods;
    notice.text_bytes = (uint16_t)(text ? strlen(text) : 0);
    pass_on(job, NULL, &notice, text);
}

static int distance(const struct job *job, int a, int b) {
    int apart = abs(a - b);
    return apart < job->plan.size - apart ? apart : job->plan.size - apart;
}

static void pass_towards(struct job *job, struct control_message notice) {
    struct control_connection *best = NULL;
    for (int i = 0; i < job->link_count; i++) {
        struct control_connection *link = job->links[i];
        if (!is_heeded(job, link)) continue;
        if (!best || distance(job, link->member, notice.to) < distance(job, best->member, notice.to))
            best = link;
    }
    notice.text_bytes = 0;
    if (best && ++notice.number < HOPS_MAX) send_over(job, best, &notice, NULL);
}

void gossip_send(struct job *job, int member, struct control_message notice) {
    notice.origin = job->plan.rank;
    notice.to = member;
    if (job->contacts[member].fate == FATE_ALIVE) pass_towards(job, notice);
}

static struct control_message fate_notice(const struct job *job, int member, enum fate fate) {
    return (struct control_message){NOTICE_FATE, .origin = job->plan.rank, .to = TO_ALL, .subject = member,
                                    .value = fate};
}

/* A new link may join members that have missed each other's news. */
void gossip_greet(struct job *job, struct control_connection *link) {
    send_over(job, link, &(struct control_message){NOTICE_HEARTBEAT, .to = TO_ALL}, NULL);
    for (int member = 0; member < job->plan.size; member++) {
        struct control_message notice = fate_notice(job, member, job->contacts[member].fate);
        if (notice.value != FATE_ALIVE) send_over(job, link, &notice, NULL);
    }
}

/* The member itself is told too: if it was only stopped, it must not go on as if the others had died. */
void gossip_declare(struct job *job, int member, enum fate fate) {
    struct contact *contact = &job->contacts[member];
    if (contact->fate != FATE_ALIVE) return;
    struct control_message notice = fate_notice(job, member, fate);
    pass_on(job, NULL, &notice, NULL);
    contact->fate = fate;
    contact->sought = false;
    if (!job->mend_at) job->mend_at = job->clock + MEND_PAUSE_NS;
    if (fate != FATE_LEFT) log_line(LOG_INFO, "rank %d has lost rank %d", job->plan.rank, member);
    health_hear_fate(job, member);
}

static bool is_news(struct contact *origin, uint64_t number) {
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

static void hear_fate(struct job *job, int member, enum fate fate) {
    if (member != job->plan.rank) {
        gossip_declare(job, member, fate);
    } else if (!job->leaving && !job->expelled) {
        job->expelled = true;
        health_hear_fate(job, member);
    }
}

/* Nothing is believed from a member that was given up: across a cut that heals, it blames the healthy. One
 * that left is heard out, since a new link may have brought the news ahead of its own last words. */
void gossip_receive(struct job *job, struct control_connection *link, const struct control_message *notice,
                    const char *text) {
    bool has_left = job->contacts[link->member].fate == FATE_LEFT;
    if (notice->kind == NOTICE_HEARTBEAT || !(has_left || is_heeded(job, link))) return;
    if (notice->kind == NOTICE_FATE) {
        link->ended |= notice->subject == link->member;
        hear_fate(job, notice->subject, (enum fate)notice->value);
    } else if (notice->to == job->plan.rank) {
        health_hear(job, notice, text);
    } else if (notice->to != TO_ALL) {
        pass_towards(job, *notice);
    } else if (notice->origin != job->plan.rank && is_news(&job->contacts[notice->origin], notice->number)) {
        pass_on(job, link, notice, text);
        health_hear(job, notice, text);
    }
}
