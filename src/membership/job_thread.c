/* The job thread drives the membership state machine (machine/machine.h) with real sockets and the real
 * clock, and accepts data connections. It makes no decision about any member. */
#include <errno.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/thread.h"
#include "bootstrap/nat.h"
#include "membership/state.h"
#include "os/system.h"
#include "os/wakeup.h"

/* Even the largest job starts with fewer control connections than this, so polling them needs no further
 * memory, which may be short by then. */
enum { FIRST_CAPACITY = 64 };

enum { OTHER_POLLS_MAX = 1 + ACCEPTED_SPARES_MAX + ACCEPTOR_POLLS_MAX };

static const int64_t LONGEST_POLL_NS = 250 * NS_PER_MS, BACKLOG_NS = 10 * NS_PER_S;

static void send_message(void *job, struct machine_connection *to, const struct control_message *message,
                         const char *text) {
    (void)job;
    control_queue((struct control_connection *)to, message, text);
}

static void dial_member(void *driver, int member, uint32_t serial) {
    struct job *job = driver;
    struct connect_request request = {CONNECT_CONTROL, job->config.rank, member, .channel = serial};
    acceptor_dial(&job->acceptor, job_control_address(job, member), request);
}

static void close_connection(void *job, struct machine_connection *connection) {
    control_remove(job, (struct control_connection *)connection);
}

/* A program may exit as soon as one of its groups fails, so news that fails groups is passed on first. Other
 * messages wait for the end of the turn, and go out in batches. */
static void apply_verdict(void *driver, int member) {
    struct job *job = driver;
    if (job->machine.peers[member].state != PEER_LEFT) {
        control_flush_all(job);
        log_line(LOG_INFO, "rank %d has lost rank %d", job->config.rank, member);
    }
    health_peer_changed(job, member);
}

static void deliver_message(void *job, const struct control_message *message, const char *text) {
    if (message->kind == CONTROL_FAILED) control_flush_all(job);
    health_receive(job, message, text);
}

const struct machine_outputs JOB_OUTPUTS = {send_message, dial_member, close_connection, apply_verdict,
                                            deliver_message};

void job_advance(struct job *job) { machine_advance(&job->machine, system_boot_clock_ns()); }

static bool admit_connection(void *context, const struct connect_request *request) {
    const struct job *job = context;
    if (request->to != job->config.rank || request->from < 0 || request->from >= job->config.size)
        return false;
    if (request->purpose == CONNECT_CONTROL) return request->from != job->config.rank;
    return request->purpose == CONNECT_SPARE ? spares_have_room(job) : accept_queue_wants(job, request);
}

static void note_failed_dial(struct job *job, const struct handshake *handshake) {
    bool refused = handshake->result != HANDSHAKE_BROKEN || handshake->cause == ECONNREFUSED;
    if (socket_is_shortage(handshake->cause)) job->shortage = handshake->cause;
    if (handshake->result != HANDSHAKE_PENDING)
        machine_dial_failed(&job->machine, handshake->hello.request.to, refused);
}

static void finish_handshake(void *context, struct pending_connection *pending) {
    struct job *job = context;
    struct handshake *handshake = &pending->handshake;
    const struct connect_request *request = &handshake->hello.request;
    if (request->purpose == CONNECT_SPARE) {
        spares_finish_handshake(job, handshake);
    } else if (handshake->result != HANDSHAKE_ADMITTED) {
        if (handshake->dialled) note_failed_dial(job, handshake);
    } else if (request->purpose == CONNECT_DATA) {
        accept_queue_add(job, request, &handshake->fd);
    } else {
        control_add(job, handshake->dialled ? request->to : request->from, request->channel, &handshake->fd);
    }
}

/* Returns how many control connections can be polled, which is all of them unless memory is short. */
static int reserve_poll_fds(struct job *job) {
    int count = job->control_count;
    if (count <= job->poll_capacity) return count;
    struct pollfd *fds = realloc(job->poll_fds, (size_t)(OTHER_POLLS_MAX + 2 * count) * sizeof *fds);
    if (!fds) return job->poll_capacity;
    job->poll_fds = fds;
    job->poll_capacity = 2 * count;
    return count;
}

/* Sleeps until there is input or `wait_ns` has passed, and feeds the machine the time and the input. */
static void read_inputs(struct job *job, int64_t wait_ns) {
    int polled = reserve_poll_fds(job);
    struct pollfd *wake = job->poll_fds, *control = wake + 1, *spares = control + polled;
    *wake = (struct pollfd){job->wake, POLLIN, 0};
    for (int i = 0; i < polled; i++)
        control[i] =
            (struct pollfd){job->controls[i]->fd, job->controls[i]->queued ? POLLIN | POLLOUT : POLLIN, 0};
    struct pollfd *pending = spares + spares_poll_fds(job, spares);
    size_t count = (size_t)(pending - job->poll_fds) + acceptor_poll_fds(&job->acceptor, pending);

    struct timespec wait = clock_timespec(min_ns(wait_ns, LONGEST_POLL_NS));
    pthread_mutex_unlock(&job->lock);
    ppoll(job->poll_fds, count, &wait, NULL);
    pthread_mutex_lock(&job->lock);
    job_advance(job);

    if (wake->revents) wakeup_clear(job->wake);
    for (int i = 0; i < polled; i++) {
        if (control[i].revents & POLLOUT) control_flush(job->controls[i]);
        if (control[i].revents & ~POLLOUT) control_read(job, job->controls[i]);
    }
    spares_read_claims(job, spares);
    acceptor_serve(&job->acceptor, pending);
}

static int64_t write_outputs(struct job *job) {
    acceptor_cancel_dials(&job->acceptor, machine_dial_limit(&job->machine));
    int64_t wait_ns = machine_tick(&job->machine);
    control_flush_all(job);
    if (!job->leaving) spares_replenish(job);
    return wait_ns;
}

/* Returns how long to wait for the neighbours to close. The wait is longer while messages are queued, because
 * a connection that ends before they have gone out makes this member look dead. */
static int64_t linger_ns(const struct job *job) {
    int64_t ns = machine_linger(&job->machine);
    for (int i = 0; i < job->control_count; i++)
        if (job->controls[i]->queued && job->machine.peers[job->controls[i]->base.member].state == PEER_ALIVE)
            return ns + min_ns(BACKLOG_NS, job->config.silence_ns);
    return ns;
}

/* We wait for the neighbours to close first, because a socket that is closed with unread input is reset, and
 * loses what it had yet to deliver. */
static void announce_leaving(struct job *job) {
    machine_leave(&job->machine, PEER_LEFT);
    for (int64_t start = job->machine.clock;;) {
        int64_t wait_ns = write_outputs(job), left = start + linger_ns(job) - job->machine.clock;
        if (left <= 0) return;
        read_inputs(job, min_ns(wait_ns, left));
    }
}

static void *run_job_thread(void *argument) {
    struct job *job = argument;
    pthread_mutex_lock(&job->lock);
    while (!job->leaving) read_inputs(job, write_outputs(job));
    announce_leaving(job);
    pthread_mutex_unlock(&job->lock);
    return NULL;
}

gsync_status detector_start(struct job *job) {
    job->acceptor.key = job->key;
    job->acceptor.admit = admit_connection;
    job->acceptor.finish = finish_handshake;
    for (int member = 0; member < job->config.size; member++)
        job->machine.peers[member].local = job_control_address(job, member)->family == FAMILY_UNIX;
    machine_start(&job->machine, job->heartbeat_ns, system_boot_clock_ns());
    job->poll_capacity = FIRST_CAPACITY;
    job->wake = wakeup_open();
    if (job->wake < 0) return FAIL_ERRNO("cannot create an event descriptor");
    job->poll_fds = malloc((OTHER_POLLS_MAX + FIRST_CAPACITY) * sizeof *job->poll_fds);
    if (!job->poll_fds) return FAIL_MEMORY("the job thread");
    TRY(thread_start("gsync-job", run_job_thread, job, &job->thread));
    job->running = true;
    return GSYNC_OK;
}

/* Whether this member should report that it cannot reach `peer`. If we never dialled a lost peer, or have
 * heard from it, then some other member could not reach it. That member reports it, because only it can name
 * both ends. */
static bool is_out_of_reach(const struct peer_liveness *peer, bool overdue) {
    return peer->dialled_at && !peer->was_connected && (overdue || peer->state != PEER_ALIVE);
}

/* A member also waits for the connections that others dial, because only it can tell if it lacks the
 * descriptors to accept them. If they are overdue for another reason, their diallers report that. */
static gsync_status check_overlay(const struct job *job, bool overdue, bool *connected) {
    errno = job->shortage ? job->shortage : job->acceptor.shortage;
    if (errno) return FAIL_ERRNO("cannot open the control links");
    overdue |= job->machine.clock >= job->config.silence_ns;
    *connected = job->machine.connected || overdue;
    for (int member = 0; member < job->config.size; member++) {
        const struct peer_liveness *peer = &job->machine.peers[member];
        if (!is_proven(peer->state) && !is_out_of_reach(peer, overdue)) continue;
        char who[RANK_TEXT_MAX], self[RANK_TEXT_MAX], where[ADDRESS_TEXT_MAX], advice[ADVICE_TEXT_MAX];
        member_describe(&job->peers[member].member, member, who);
        if (is_proven(peer->state))
            return FAIL_RANK(GSYNC_ERR_PEER, member, "%s died during the rendezvous", who);
        if (job_control_address(job, member)->family == FAMILY_UNIX)
            return FAIL_RANK(GSYNC_ERR_PEER, member, "%s is on this host, but does not answer", who);
        return FAIL_RANK(GSYNC_ERR_PEER, member, "%s cannot be reached at %s from %s. %s", who,
                         address_format(job_control_address(job, member), where),
                         member_describe(job_member(job, job->config.rank), job->config.rank, self),
                         nat_advise(&job->peers[member], advice));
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

void job_abandon(struct job *job) {
    pthread_mutex_lock(&job->lock);
    machine_leave(&job->machine, PEER_STAYED);
    control_flush_all(job);
    pthread_mutex_unlock(&job->lock);
}

void detector_stop(struct job *job) {
    if (!job->running) return;
    pthread_mutex_lock(&job->lock);
    job->leaving = true;
    pthread_mutex_unlock(&job->lock);
    job_wake(job);
    pthread_join(job->thread, NULL);
}
