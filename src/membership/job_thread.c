/* The failure detector, which uses heartbeats and a fixed timeout. It runs on the job thread, which also
 * accepts connections and serves the control overlay. On each turn the thread:
 *
 *   1. dials the overlay neighbours that it lacks: the live members 1, 2, 4... places after this one;
 *   2. sends each neighbour a heartbeat, if one is due. That is once a second, or eight times within the
 *      shortest silence limit of any member if that is more often;
 *   3. polls its sockets, and reads messages and handshakes.
 *
 * A member is declared gone, by overlay_declare, when a neighbour sees one of these:
 *
 *   - its control connection closes: PEER_DEAD (handle_close in control_connection.c). The kernel closes the
 *     sockets of a process that dies, so this needs no timeout;
 *   - nothing has come from it for the silence limit: PEER_SILENT (check_silence);
 *   - its listener has refused connections for REFUSAL_LIMIT_NS: PEER_LEFT on this host, and otherwise
 *     PEER_UNREACHABLE (note_failed_dial).
 *
 * The overlay floods the verdict, and all members adopt it without a vote. It is final, even if it was wrong:
 * a member that was only slow is expelled. Each member sends O(log n) heartbeats in each interval. */
#include <errno.h>
#include <stdlib.h>

#include "base/thread.h"
#include "membership/state.h"
#include "os/fd.h"
#include "os/wakeup.h"

enum { SUCCESSORS_PROBED = 128 };

/* Even the largest job starts with fewer control connections than this, so polling them needs no further
 * memory, which may be short by then. */
enum { FIRST_CAPACITY = 64 };

static const int64_t LONGEST_TICK_NS = 250 * NS_PER_MS, REDIAL_NS = 20 * NS_PER_MS,
                     DIAL_LIMIT_NS = 5 * NS_PER_S, LEAVE_LINGER_NS = 500 * NS_PER_MS,
                     BACKLOG_NS = 10 * NS_PER_S;
/* We tolerate refusals for this long, so that news of how the member ended can arrive first. */
static const int64_t REFUSAL_LIMIT_NS = 300 * NS_PER_MS;

struct failure_detector {
    struct job *job;
    int64_t tick_ns, last, next_heartbeat;
    int capacity; /* how many control connections fit in job->poll_fds */
};

static bool admit_connection(void *context, const struct connect_request *request) {
    const struct job *job = context;
    if (request->to != job->config.rank || request->from < 0 || request->from >= job->config.size)
        return false;
    if (request->purpose == CONNECT_CONTROL) return request->from != job->config.rank;
    return request->purpose == CONNECT_DATA && !job->leaving && !health_was_left(job, request->group);
}

static void note_failed_dial(struct job *job, const struct pending_connection *pending) {
    const struct handshake *handshake = &pending->handshake;
    int member = handshake->hello.request.to;
    struct peer_liveness *peer = &job->liveness[member];
    bool refused = handshake->result == HANDSHAKE_BROKEN ? handshake->cause == ECONNREFUSED
                                                         : handshake->result != HANDSHAKE_PENDING;
    if (socket_is_shortage(handshake->cause)) job->shortage = handshake->cause;
    if (!refused || peer->controls) return;
    if (!peer->refused) peer->refused = job->clock;
    if (job->clock - peer->refused >= REFUSAL_LIMIT_NS)
        overlay_declare(job, member, pending->address.family == FAMILY_UNIX ? PEER_LEFT : PEER_UNREACHABLE);
}

static void finish_handshake(void *context, struct pending_connection *pending) {
    struct job *job = context;
    struct handshake *handshake = &pending->handshake;
    const struct connect_request *request = &handshake->hello.request;
    if (handshake->result != HANDSHAKE_ADMITTED) {
        if (handshake->dialled) note_failed_dial(job, pending);
    } else if (request->purpose == CONNECT_DATA) {
        accept_queue_add(job, request, &handshake->fd);
    } else {
        control_add(job, handshake->dialled ? request->to : request->from, &handshake->fd);
    }
}

/* Has check_members dial `member`. Its silence is counted from `since`. */
static void want_connection(struct job *job, int member, int64_t since) {
    struct peer_liveness *peer = &job->liveness[member];
    if (member == job->config.rank || peer->state != PEER_ALIVE || peer->controls || peer->wanted) return;
    peer->wanted = true;
    peer->heard = since;
}

static void choose_neighbours(struct job *job) {
    int size = job->config.size, alive = 0;
    for (int step = 1; step < size; step++) {
        int member = (job->config.rank + step) % size;
        if (job->liveness[member].state != PEER_ALIVE) continue;
        alive++;
        if ((alive & (alive - 1)) == 0) want_connection(job, member, job->clock);
    }
}

/* At the start, of two members that would dial each other only the lower does. A second connection might come
 * up after the job has formed, and bring news of a member's leaving ahead of what it had sent on the
 * first. */
static void choose_first_neighbours(struct job *job) {
    choose_neighbours(job);
    for (int step = 1; step <= job->config.rank; step *= 2)
        job->liveness[job->config.rank - step] = (struct peer_liveness){0};
}

/* When a host or a network fails, the members after the suspect have probably failed too, and only their own
 * neighbours monitor them. Dialling them now, with the suspect's timer, finds them all at the same silence
 * limit rather than one limit after another. */
static void probe_successors(struct job *job, int suspect) {
    for (int step = 1; step <= SUCCESSORS_PROBED && step < job->config.size; step++)
        want_connection(job, (suspect + step) % job->config.size, job->liveness[suspect].heard);
}

static void check_silence(struct job *job, int member) {
    struct peer_liveness *peer = &job->liveness[member];
    int64_t silent_ns = job->clock - peer->heard;
    bool suspect = silent_ns >= job->config.silence_ns / 2;
    if (silent_ns >= job->config.silence_ns) overlay_declare(job, member, PEER_SILENT);
    else if (suspect && !peer->suspect && peer->controls) probe_successors(job, member);
    peer->suspect = suspect;
}

/* Applies the silence limit, and dials the members that are wanted. Returns whether there are any of
 * those. */
static bool check_members(struct job *job) {
    if (job->repair_at && job->clock >= job->repair_at) {
        job->repair_at = 0;
        choose_neighbours(job);
    }
    acceptor_cancel_dials(&job->acceptor, min_ns(DIAL_LIMIT_NS, job->config.silence_ns));
    bool dialling = false;
    for (int member = 0; member < job->config.size; member++) {
        const struct peer_liveness *peer = &job->liveness[member];
        if (peer->state == PEER_ALIVE && (peer->controls || peer->wanted)) check_silence(job, member);
        if (!peer->wanted) continue;
        dialling = true;
        struct connect_request request = {CONNECT_CONTROL, .from = job->config.rank, .to = member};
        acceptor_dial(&job->acceptor, job_control_address(job, member), request);
    }
    return dialling;
}

static void send_heartbeats(struct failure_detector *detector) {
    struct job *job = detector->job;
    if (job->clock < detector->next_heartbeat) return;
    detector->next_heartbeat = job->clock + job->heartbeat_ns;
    for (int i = 0; i < job->control_count; i++)
        if (job->liveness[job->controls[i]->member].state == PEER_ALIVE)
            control_send(job, job->controls[i], &HEARTBEAT, NULL);
}

/* Unlike clock_ns, this clock also runs while the machine is suspended. */
static int64_t boot_clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

/* Time in which this thread could not run does not count as the others' silence. After a stop that was long
 * enough for them to notice, though, they may have gone on without us and closed their connections, so for a
 * while a close proves no death. */
static void advance_clock(struct failure_detector *detector) {
    struct job *job = detector->job;
    int64_t now = boot_clock_ns(), gap = now - detector->last;
    detector->last = now;
    job->clock += min_ns(gap, 2 * detector->tick_ns);
    job->real_clock = now;
    if (gap >= job->config.silence_ns / 2) job->distrust_until = job->clock + job->config.silence_ns;
}

/* Closing our end also tells a member that is leaving that its final messages have arrived. */
static void drop_ended_connections(struct job *job) {
    for (int i = job->control_count - 1; i >= 0; i--) {
        struct control_connection *control = job->controls[i];
        struct peer_liveness *peer = &job->liveness[control->member];
        if (!control->ended && peer->state != PEER_DEAD) continue;
        peer->controls--;
        control_free(control);
        job->controls[i] = job->controls[--job->control_count];
    }
}

/* Returns how many control connections can be polled, which is all of them unless memory is short. */
static int reserve_poll_fds(struct failure_detector *detector) {
    struct job *job = detector->job;
    int count = job->control_count;
    if (count <= detector->capacity) return count;
    struct pollfd *fds = realloc(job->poll_fds, (size_t)(1 + ACCEPTOR_POLLS_MAX + 2 * count) * sizeof *fds);
    if (!fds) return detector->capacity;
    job->poll_fds = fds;
    detector->capacity = 2 * count;
    return count;
}

static void serve_once(struct failure_detector *detector, int64_t wait_ns) {
    struct job *job = detector->job;
    int polled = reserve_poll_fds(detector);
    struct pollfd *wake = job->poll_fds, *control = wake + 1, *pending = control + polled;
    *wake = (struct pollfd){job->wake, POLLIN, 0};
    for (int i = 0; i < polled; i++)
        control[i] =
            (struct pollfd){job->controls[i]->fd, job->controls[i]->queued ? POLLIN | POLLOUT : POLLIN, 0};
    size_t count = 1 + (size_t)polled + acceptor_poll_fds(&job->acceptor, pending);

    struct timespec wait = clock_timespec(wait_ns);
    pthread_mutex_unlock(&job->lock);
    ppoll(job->poll_fds, count, &wait, NULL);
    pthread_mutex_lock(&job->lock);
    advance_clock(detector);

    if (wake->revents) wakeup_clear(job->wake);
    for (int i = 0; i < polled; i++) {
        if (control[i].revents & POLLOUT) control_flush(job->controls[i]);
        if (control[i].revents & ~POLLOUT) control_read(job, job->controls[i]);
    }
    acceptor_serve(&job->acceptor, pending);
    drop_ended_connections(job);
}

/* Returns how long to wait for the neighbours to close. The wait is longer while messages are queued, because
 * a connection that ends before they have gone out makes this member look dead. */
static int64_t linger_ns(const struct job *job) {
    int64_t ns = 0;
    for (int i = 0; i < job->control_count; i++) {
        if (job->liveness[job->controls[i]->member].state != PEER_ALIVE) continue;
        if (job->controls[i]->queued) return min_ns(BACKLOG_NS, job->config.silence_ns + LEAVE_LINGER_NS);
        ns = LEAVE_LINGER_NS;
    }
    return ns;
}

/* We wait for the neighbours to close first, because a socket that is closed with unread input is reset, and
 * loses what it had yet to deliver. */
static void announce_leaving(struct failure_detector *detector) {
    struct job *job = detector->job;
    overlay_declare(job, job->config.rank, PEER_LEFT);
    for (int64_t start = job->clock; job->clock - start < linger_ns(job);)
        serve_once(detector, min_ns(REDIAL_NS, detector->tick_ns));
}

static void *run_job_thread(void *argument) {
    struct job *job = argument;
    struct failure_detector detector = {job, min_ns(job->heartbeat_ns, LONGEST_TICK_NS), boot_clock_ns(),
                                        .capacity = FIRST_CAPACITY};
    pthread_mutex_lock(&job->lock);
    for (int64_t next_check = 0; !job->leaving;) {
        if (job->clock >= next_check || (job->repair_at && job->clock >= job->repair_at)) {
            bool dialling = !job->expelled && check_members(job);
            if (job->expelled) job->repair_at = 0;
            next_check = job->clock + min_ns(dialling ? REDIAL_NS : LONGEST_TICK_NS, detector.tick_ns);
            send_heartbeats(&detector);
        }
        int64_t due = job->repair_at ? min_ns(next_check, job->repair_at) : next_check;
        serve_once(&detector, due > job->clock ? due - job->clock : 0);
    }
    announce_leaving(&detector);
    pthread_mutex_unlock(&job->lock);
    return NULL;
}

gsync_status detector_start(struct job *job) {
    job->acceptor.key = job->key;
    job->acceptor.admit = admit_connection;
    job->acceptor.finish = finish_handshake;
    job->clock = 1;
    choose_first_neighbours(job);
    job->wake = wakeup_open();
    if (job->wake < 0) return FAIL_ERRNO("cannot create an event descriptor");
    job->poll_fds = malloc((1 + ACCEPTOR_POLLS_MAX + FIRST_CAPACITY) * sizeof *job->poll_fds);
    if (!job->poll_fds) return FAIL_MEMORY("the job thread");
    TRY(thread_start("gsync-job", run_job_thread, job, &job->thread));
    job->running = true;
    return GSYNC_OK;
}

/* Whether this member should report that it cannot reach `peer`. If we never dialled a lost peer, or have
 * heard from it, then some other member could not reach it. That member reports it, because only it can name
 * both ends. */
static bool is_out_of_reach(const struct peer_liveness *peer, bool overdue) {
    if (peer->state == PEER_ALIVE) return overdue && peer->wanted;
    return peer->heard && !peer->heard_real;
}

static gsync_status check_overlay(const struct job *job, bool overdue, bool *connected) {
    errno = job->shortage ? job->shortage : job->acceptor.shortage;
    if (errno) return FAIL_ERRNO("cannot open the control links");
    *connected = true;
    for (int member = 0; member < job->config.size; member++) {
        const struct peer_liveness *peer = &job->liveness[member];
        *connected &= !peer->wanted;
        if (!is_proven(peer->state) && !is_out_of_reach(peer, overdue)) continue;
        char who[RANK_TEXT_MAX], self[RANK_TEXT_MAX], where[ADDRESS_TEXT_MAX];
        member_describe(&job->peers[member].member, member, who);
        if (is_proven(peer->state))
            return FAIL_RANK(GSYNC_ERR_PEER, member, "%s died while the ranks met", who);
        if (job_control_address(job, member)->family == FAMILY_UNIX)
            return FAIL_RANK(GSYNC_ERR_PEER, member, "%s is on this host, but does not answer", who);
        return FAIL_RANK(
            GSYNC_ERR_PEER, member,
            "%s cannot be reached at %s from %s. If a firewall blocks that port, open a range "
            "and name it in GRADSYNC_LISTEN_PORTS; if the address is wrong, set GRADSYNC_INTERFACE",
            who, address_format(job_control_address(job, member), where),
            member_describe(job_member(job, job->config.rank), job->config.rank, self));
    }
    return GSYNC_OK;
}

gsync_status detector_await_overlay(struct job *job, struct deadline *deadline, bool *connected) {
    if (deadline_poll(deadline, NULL, 0, 0) == GSYNC_ERR_ABORTED) return GSYNC_ERR_ABORTED;
    pthread_mutex_lock(&job->lock);
    gsync_status status = check_overlay(job, deadline_passed(deadline), connected);
    if (status == GSYNC_OK && !*connected) thread_wait(&job->changed, &job->lock, CHECK_INTERVAL_NS);
    pthread_mutex_unlock(&job->lock);
    return status;
}

void detector_stop(struct job *job) {
    if (!job->running) return;
    pthread_mutex_lock(&job->lock);
    job->leaving = true;
    pthread_mutex_unlock(&job->lock);
    job_wake(job);
    pthread_join(job->thread, NULL);
}
