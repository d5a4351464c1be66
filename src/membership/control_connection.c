/* One connection of the control overlay: its send queue, its parser, and what its end means. The other side
 * takes the end of a connection as proof that this process has died. So we never close one to a member that
 * may be alive, not even after we have declared that member gone. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "membership/state.h"
#include "net/stream.h"
#include "os/fd.h"

/* A member that is this far behind is about to be declared silent, so we drop its messages rather than fill
 * our memory. */
enum { QUEUE_BYTES_MAX = 8 << 20 };

/* The queue has room for one message from the start, so that a member can still report that it has run out of
 * memory. */
static struct control_connection *allocate_connection(struct job *job) {
    if (!ARRAY_RESERVE(job->controls, job->control_capacity, (size_t)job->control_count + 1)) return NULL;
    struct control_connection *control = calloc(1, sizeof *control);
    if (!control || ARRAY_RESERVE(control->queue, control->capacity, (size_t)CONTROL_BYTES_MAX))
        return control;
    free(control);
    return NULL;
}

void control_add(struct job *job, int member, int *fd) {
    struct control_connection *control = allocate_connection(job);
    if (!control) {
        job->shortage = ENOMEM;
        return;
    }
    control->fd = *fd;
    control->member = member;
    *fd = -1;
    job->controls[job->control_count++] = control;
    struct peer_liveness *peer = &job->liveness[member];
    peer->controls++;
    peer->heard = job->clock;
    peer->refused = 0;
    peer->wanted = false;
    overlay_send_states(job, control);
    pthread_cond_broadcast(&job->changed);
}

void control_free(struct control_connection *control) {
    fd_close(&control->fd);
    free(control->queue);
    free(control);
}

/* A failed send is ignored. control_read finds the broken connection, after it has read the other member's
 * final messages. */
void control_flush(struct control_connection *control) {
    if (control->queued == 0) return;
    ssize_t sent = stream_send(control->fd, control->queue, control->queued);
    size_t gone = sent >= 0 ? (size_t)sent : stream_would_block() ? 0 : control->queued;
    control->queued -= gone;
    memmove(control->queue, control->queue + gone, control->queued);
}

void control_queue(struct control_connection *to, const struct control_message *message, const char *text) {
    size_t needed = to->queued + sizeof *message + message->text_bytes;
    if (needed > QUEUE_BYTES_MAX || !ARRAY_RESERVE(to->queue, to->capacity, needed)) return;
    memcpy(to->queue + to->queued, message, sizeof *message);
    if (message->text_bytes) memcpy(to->queue + to->queued + sizeof *message, text, message->text_bytes);
    to->queued = needed;
}

/* The job thread polls for room only on connections that had a backlog when it went to sleep, so wake it. */
void control_send(struct job *job, struct control_connection *to, const struct control_message *message,
                  const char *text) {
    bool was_clear = to->queued == 0;
    control_queue(to, message, text);
    control_flush(to);
    if (was_clear && to->queued) job_wake(job);
}

static bool is_member(const struct job *job, int member) { return member >= 0 && member < job->config.size; }

static bool is_well_formed(const struct job *job, const struct control_message *message) {
    if (message->kind >= CONTROL_KINDS || message->text_bytes >= ERROR_TEXT_MAX) return false;
    if (!is_member(job, message->origin) || (message->to != TO_ALL && !is_member(job, message->to)))
        return false;
    uint64_t value = message->value;
    if (message->kind == CONTROL_FAILED) return value > GSYNC_OK && value <= GSYNC_ERR_STATE;
    if (message->kind != CONTROL_PEER_STATE) return true;
    return is_member(job, message->subject) && value > PEER_ALIVE && value < PEER_STATES;
}

/* Delivers the complete messages in the input buffer. Returns false if one is malformed. */
static bool parse_messages(struct job *job, struct control_connection *control) {
    size_t used = 0;
    struct control_message message;
    while (control->got - used >= sizeof message) {
        memcpy(&message, control->input + used, sizeof message);
        if (!is_well_formed(job, &message)) return false;
        if (control->got - used < sizeof message + message.text_bytes) break;
        char text[ERROR_TEXT_MAX];
        memcpy(text, control->input + used + sizeof message, message.text_bytes);
        text[message.text_bytes] = '\0';
        used += sizeof message + message.text_bytes;
        control->confirmed = true;
        job->liveness[control->member].heard = job->clock;
        job->liveness[control->member].heard_real = job->real_clock;
        overlay_receive(job, control, &message, text);
    }
    control->got -= used;
    memmove(control->input, control->input + used, control->got);
    return true;
}

/* Whether a close can be taken for a death. After a long silence it cannot: the member may have declared us
 * silent, gone on without us, and closed the connection itself. What we read just after this process was
 * stopped may be that old too. */
static bool was_heard_recently(const struct job *job, int member) {
    int64_t gap = job->real_clock - job->liveness[member].heard_real;
    return job->clock >= job->distrust_until && gap < job->config.silence_ns - 2 * job->heartbeat_ns;
}

/* This is where a member is declared dead. An unconfirmed connection proves nothing, because a dialler may
 * cancel one that we have already accepted. No connection proves anything while we are leaving, because the
 * others acknowledge that by closing. */
static void handle_close(struct job *job, struct control_connection *control, int cause) {
    control->ended = true;
    job->repair_at = job->repair_at ? job->repair_at : job->clock;
    if (!control->confirmed || job->leaving) return;
    bool local = job_member(job, control->member)->host == job_member(job, job->config.rank)->host;
    bool closed = cause == 0 || cause == ECONNRESET || cause == EPIPE;
    bool proven = closed && (local || was_heard_recently(job, control->member));
    overlay_declare(job, control->member, proven ? PEER_DEAD : PEER_SILENT);
}

void control_read(struct job *job, struct control_connection *control) {
    ssize_t got =
        stream_receive(control->fd, control->input + control->got, sizeof control->input - control->got);
    if (got < 0 && stream_would_block()) return;
    if (got <= 0) {
        handle_close(job, control, got ? errno : 0);
        return;
    }
    control->got += (size_t)got;
    if (parse_messages(job, control)) return;
    control->got = 0;
    overlay_declare(job, control->member, PEER_UNREACHABLE);
}
