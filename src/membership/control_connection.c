/* A control link: a connection that carries notices, and whose end is the sign of a death. So a link to a
 * member that lives is never closed, not even once that member is given up. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "membership/state.h"
#include "net/stream.h"
#include "os/fd.h"

/* A member this far behind is about to be found silent; it loses notices rather than fill our memory. */
enum { QUEUE_BYTES_MAX = 8 << 20 };

/* The queue has room from the start, so that a member can still say that it has run out of memory. */
static struct control_connection *allocate_link(struct job *job) {
    if (!ARRAY_RESERVE(job->links, job->link_capacity, (size_t)job->link_count + 1)) return NULL;
    struct control_connection *link = calloc(1, sizeof *link);
    if (!link || ARRAY_RESERVE(link->queue, link->capacity, (size_t)NOTICE_BYTES_MAX)) return link;
    free(link);
    return NULL;
}

void link_add(struct job *job, int member, int *fd) {
    struct control_connection *link = allocate_link(job);
    if (!link) {
        job->starved = ENOMEM;
        return;
    }
    link->fd = *fd;
    link->member = member;
    *fd = -1;
    job->links[job->link_count++] = link;
    struct contact *contact = &job->contacts[member];
    contact->links++;
    contact->heard = job->clock;
    contact->refused = 0;
    contact->sought = false;
    gossip_greet(job, link);
    pthread_cond_broadcast(&job->changed);
}

void link_free(struct control_connection *link) {
    fd_close(&link->fd);
    free(link->queue);
    free(link);
}

/* A failure to send is left for the reading side to find, after whatever the other member said last. */
void link_flush(struct control_connection *link) {
    if (link->queued == 0) return;
    ssize_t sent = stream_send(link->fd, link->queue, link->queued);
    size_t gone = sent >= 0 ? (size_t)sent : stream_would_block() ? 0 : link->queued;
    link->queued -= gone;
    memmove(link->queue, link->queue + gone, link->queued);
}

void link_queue(struct control_connection *link, const struct control_message *notice, const char *text) {
    size_t needed = link->queued + sizeof *notice + notice->text_bytes;
    if (needed > QUEUE_BYTES_MAX || !ARRAY_RESERVE(link->queue, link->capacity, needed)) return;
    memcpy(link->queue + link->queued, notice, sizeof *notice);
    if (notice->text_bytes) memcpy(link->queue + link->queued + sizeof *notice, text, notice->text_bytes);
    link->queued = needed;
}

void link_send(struct control_connection *link, const struct control_message *notice, const char *text) {
    link_queue(link, notice, text);
    link_flush(link);
}

static bool is_member(const struct job *job, int member) { return member >= 0 && member < job->plan.size; }

static bool is_well_formed(const struct job *job, const struct control_message *notice) {
    if (notice->kind >= NOTICE_KINDS || notice->text_bytes >= ERROR_TEXT_MAX) return false;
    if (!is_member(job, notice->origin) || (notice->to != TO_ALL && !is_member(job, notice->to)))
        return false;
    if (notice->kind == NOTICE_FATE)
        return is_member(job, notice->subject) && notice->value > FATE_ALIVE && notice->value < FATES;
    return notice->kind != NOTICE_FAILED || (notice->value > GSYNC_OK && notice->value <= GSYNC_ERR_STATE);
}

/* Returns false if what came is not a notice. */
static bool take_notices(struct job *job, struct control_connection *link) {
    size_t used = 0;
    struct control_message notice;
    while (link->got - used >= sizeof notice) {
        memcpy(&notice, link->input + used, sizeof notice);
        if (!is_well_formed(job, &notice)) return false;
        if (link->got - used < sizeof notice + notice.text_bytes) break;
        char text[ERROR_TEXT_MAX];
        memcpy(text, link->input + used + sizeof notice, notice.text_bytes);
        text[notice.text_bytes] = '\0';
        used += sizeof notice + notice.text_bytes;
        link->confirmed = true;
        job->contacts[link->member].heard = job->clock;
        job->contacts[link->member].heard_at = job->real_clock;
        gossip_receive(job, link, &notice, text);
    }
    link->got -= used;
    memmove(link->input, link->input + used, link->got);
    return true;
}

/* After a long gap the member may have given us up, gone on and closed the link itself. What we read just
 * after a stop of our own may be that old too. */
static bool was_just_in_touch(const struct job *job, int member) {
    int64_t gap = job->real_clock - job->contacts[member].heard_at;
    return job->clock >= job->doubt_until && gap < job->plan.silence_ns - 2 * job->heartbeat_ns;
}

/* A dialler may give up a link that we already hold, so one that was never confirmed proves nothing.
 * Nor does any once we are leaving, since closing it is how the others answer our farewell. */
static void end_link(struct job *job, struct control_connection *link, int cause) {
    link->ended = true;
    job->mend_at = job->mend_at ? job->mend_at : job->clock;
    if (!link->confirmed || job->leaving) return;
    bool local = job->peers[link->member].member.host == job->peers[job->plan.rank].member.host;
    bool closed = cause == 0 || cause == ECONNRESET || cause == EPIPE;
    gossip_declare(job, link->member,
                   closed && (local || was_just_in_touch(job, link->member)) ? FATE_DEAD : FATE_SILENT);
}

void link_read(struct job *job, struct control_connection *link) {
    ssize_t got = stream_receive(link->fd, link->input + link->got, sizeof link->input - link->got);
    if (got < 0 && stream_would_block()) return;
    if (got <= 0) {
        end_link(job, link, got ? errno : 0);
        return;
    }
    link->got += (size_t)got;
    if (take_notices(job, link)) return;
    link->got = 0;
    gossip_declare(job, link->member, FATE_UNREACHABLE);
}
