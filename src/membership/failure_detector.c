/* The job thread. It admits connections, reads the control links, sends heartbeats, and keeps a link to the
 * members 1, 2, 4... places on among those that live: O(log n) links, and no member that all depend on. */
#include <errno.h>
#include <stdlib.h>

#include "base/thread.h"
#include "membership/state.h"
#include "os/fd.h"
#include "os/wakeup.h"

enum { SUSPECTS = 128 };

/* More than the largest job has at first, so that polling them needs no memory that may be short by then. */
enum { FIRST_LINKS = 64 };

static const int64_t LONGEST_TICK_NS = 250 * NS_PER_MS, REDIAL_NS = 20 * NS_PER_MS,
                     DIAL_LIMIT_NS = 5 * NS_PER_S, FAREWELL_NS = 500 * NS_PER_MS, BACKLOG_NS = 10 * NS_PER_S;
static const int64_t REFUSAL_LIMIT_NS = 300 * NS_PER_MS; /* time for the news of how it ended to arrive */

struct sentry {
    struct job *job;
    int64_t tick_ns, last, next_beat;
    struct pollfd *fds;
    int capacity; /* of `fds`, in links */
};

static bool is_welcome(void *context, const struct connect_request *intent) {
    const struct job *job = context;
    if (intent->to != job->plan.rank || intent->from < 0 || intent->from >= job->plan.size) return false;
    if (intent->purpose == PURPOSE_CONTROL) return intent->from != job->plan.rank;
    return intent->purpose == PURPOSE_DATA && connection_is_expected(job, intent);
}

static void note_failed_dial(struct job *job, const struct visit *visit) {
    const struct handshake *handshake = &visit->handshake;
    int member = handshake->hello.intent.to;
    struct contact *contact = &job->contacts[member];
    bool refused = handshake->outcome == OUTCOME_BROKEN ? handshake->cause == ECONNREFUSED
                                                        : handshake->outcome != OUTCOME_PENDING;
    if (socket_is_shortage(handshake->cause)) job->starved = handshake->cause;
    if (!refused || contact->links) return;
    if (!contact->refused) contact->refused = job->clock;
    if (job->clock - contact->refused >= REFUSAL_LIMIT_NS)
        gossip_declare(job, member, visit->address.family == FAMILY_UNIX ? FATE_LEFT : FATE_UNREACHABLE);
}

static void finish_visit(void *context, struct visit *visit) {
    struct job *job = context;
    struct handshake *handshake = &visit->handshake;
    const struct connect_request *intent = &handshake->hello.intent;
    if (handshake->outcome != OUTCOME_ADMITTED) {
        if (handshake->dialled) note_failed_dial(job, visit);
    } else if (intent->purpose == PURPOSE_DATA) {
        connection_park(job, intent, &handshake->fd);
    } else {
        link_add(job, handshake->dialled ? intent->to : intent->from, &handshake->fd);
    }
}

static void seek(struct job *job, int member, int64_t since) {
    struct contact *contact = &job->contacts[member];
    if (member == job->plan.rank || contact->fate != FATE_ALIVE || contact->links || contact->sought) return;
    contact->sought = true;
    contact->heard = since;
}

static void seek_neighbours(struct job *job) {
    int size = job->plan.size, living = 0;
    for (int step = 1; step < size; step++) {
        int member = (job->plan.rank + step) % size;
        if (job->contacts[member].fate != FATE_ALIVE) continue;
        living++;
        if ((living & (living - 1)) == 0) seek(job, member, job->clock);
    }
}

/* Of two members that would dial each other, only the lower does. A second link might come up after the job
 * has formed, and bring news of a member's end ahead of what it had said on the first. */
static void seek_first_neighbours(struct job *job) {
    seek_neighbours(job);
    for (int step = 1; step <= job->plan.rank; step *= 2)
        job->contacts[job->plan.rank - step] = (struct contact){0};
}

/* When a host or a network goes, those behind the quiet member are likely gone too, and only their own
 * neighbours watch them. Asking them now finds them all at the same limit, rather than one after another. */
static void seek_suspects(struct job *job, int quiet) {
    for (int step = 1; step <= SUSPECTS && step < job->plan.size; step++)
        seek(job, (quiet + step) % job->plan.size, job->contacts[quiet].heard);
}

static void check_silence(struct job *job, int member) {
    struct contact *contact = &job->contacts[member];
    int64_t quiet_ns = job->clock - contact->heard;
    bool quiet = quiet_ns >= job->plan.silence_ns / 2;
    if (quiet_ns >= job->plan.silence_ns) gossip_declare(job, member, FATE_SILENT);
    else if (quiet && !contact->quiet && contact->links) seek_suspects(job, member);
    contact->quiet = quiet;
}

/* Returns whether any member is sought. */
static bool check_members(struct job *job) {
    if (job->mend_at && job->clock >= job->mend_at) {
        job->mend_at = 0;
        seek_neighbours(job);
    }
    lobby_hang_up(&job->lobby, NULL, min_ns(DIAL_LIMIT_NS, job->plan.silence_ns));
    bool seeking = false;
    for (int member = 0; member < job->plan.size; member++) {
        const struct contact *contact = &job->contacts[member];
        if (contact->fate == FATE_ALIVE && (contact->links || contact->sought)) check_silence(job, member);
        if (!contact->sought) continue;
        seeking = true;
        lobby_dial(
            &job->lobby, job_control_address(job, member),
            (struct connect_request){.purpose = PURPOSE_CONTROL, .from = job->plan.rank, .to = member});
    }
    return seeking;
}

static void beat(struct sentry *sentry) {
    struct job *job = sentry->job;
    if (job->clock < sentry->next_beat) return;
    sentry->next_beat = job->clock + job->heartbeat_ns;
    for (int i = 0; i < job->link_count; i++)
        if (job->contacts[job->links[i]->member].fate == FATE_ALIVE)
            link_send(job->links[i], &(struct control_message){NOTICE_HEARTBEAT, .to = TO_ALL}, NULL);
}

/* This clock also runs while the machine is suspended. */
static int64_t boot_clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

/* Time in which this thread could not listen is no silence of the others. After a stop that they will have
 * noticed, though, they may have gone on without us and closed their links. */
static void advance_clock(struct sentry *sentry) {
    struct job *job = sentry->job;
    int64_t now = boot_clock_ns(), gap = now - sentry->last;
    sentry->last = now;
    job->clock += min_ns(gap, 2 * sentry->tick_ns);
    job->real_clock = now;
    if (gap >= job->plan.silence_ns / 2) job->doubt_until = job->clock + job->plan.silence_ns;
}

/* Closing our end is how a member that leaves learns that its last words arrived. */
static void drop_ended_links(struct job *job) {
    for (int i = job->link_count - 1; i >= 0; i--) {
        struct control_connection *link = job->links[i];
        struct contact *contact = &job->contacts[link->member];
        if (!link->ended && contact->fate != FATE_DEAD) continue;
        contact->links--;
        link_free(link);
        job->links[i] = job->links[--job->link_count];
    }
}

static int links_to_poll(struct sentry *sentry) {
    int count = sentry->job->link_count;
    if (count <= sentry->capacity) return count;
    struct pollfd *fds = realloc(sentry->fds, (size_t)(1 + LOBBY_POLLS_MAX + 2 * count) * sizeof *fds);
    if (!fds) return sentry->capacity;
    sentry->fds = fds;
    sentry->capacity = 2 * count;
    return count;
}

static void serve_once(struct sentry *sentry, int64_t wait_ns) {
    struct job *job = sentry->job;
    int links = links_to_poll(sentry);
    struct pollfd *wake = sentry->fds, *linked = wake + 1, *visiting = linked + links;
    *wake = (struct pollfd){job->wake, POLLIN, 0};
    for (int i = 0; i < links; i++)
        linked[i] = (struct pollfd){job->links[i]->fd, job->links[i]->queued ? POLLIN | POLLOUT : POLLIN, 0};
    size_t count = 1 + (size_t)links + lobby_list(&job->lobby, visiting);

    struct timespec wait = clock_timespec(wait_ns);
    pthread_mutex_unlock(&job->lock);
    ppoll(sentry->fds, count, &wait, NULL);
    pthread_mutex_lock(&job->lock);
    advance_clock(sentry);

    if (wake->revents) wakeup_clear(job->wake);
    for (int i = 0; i < links; i++) {
        if (linked[i].revents & POLLOUT) link_flush(job->links[i]);
        if (linked[i].revents & ~POLLOUT) link_read(job, job->links[i]);
    }
    lobby_serve(&job->lobby, visiting);
    drop_ended_links(job);
}

/* A link that ends before its queue has gone out makes this member look dead. */
static int64_t farewell_ns(const struct job *job) {
    int64_t ns = 0;
    for (int i = 0; i < job->link_count; i++) {
        if (job->contacts[job->links[i]->member].fate != FATE_ALIVE) continue;
        if (job->links[i]->queued) return min_ns(BACKLOG_NS, job->plan.silence_ns + FAREWELL_NS);
        ns = FAREWELL_NS;
    }
    return ns;
}

/* A socket that is closed with input unread is reset, and loses what it had yet to deliver. */
static void say_farewell(struct sentry *sentry) {
    struct job *job = sentry->job;
    gossip_declare(job, job->plan.rank, FATE_LEFT);
    for (int64_t start = job->clock; job->clock - start < farewell_ns(job);)
        serve_once(sentry, min_ns(REDIAL_NS, sentry->tick_ns));
}

static void *keep_watch(void *argument) {
    struct sentry sentry = *(struct sentry *)argument;
    struct job *job = sentry.job;
    free(argument);
    pthread_mutex_lock(&job->lock);
    for (int64_t next_check = 0; !job->leaving;) {
        if (job->clock >= next_check || (job->mend_at && job->clock >= job->mend_at)) {
            bool seeking = !job->expelled && check_members(job);
            if (job->expelled) job->mend_at = 0;
            next_check = job->clock + min_ns(seeking ? REDIAL_NS : LONGEST_TICK_NS, sentry.tick_ns);
            beat(&sentry);
        }
        int64_t due = job->mend_at ? min_ns(next_check, job->mend_at) : next_check;
        serve_once(&sentry, due > job->clock ? due - job->clock : 0);
    }
    say_farewell(&sentry);
    pthread_mutex_unlock(&job->lock);
    free(sentry.fds);
    return NULL;
}

gsync_status sentry_start(struct job *job) {
    job->lobby.pass = job->pass;
    job->lobby.judge = is_welcome;
    job->lobby.finish = finish_visit;
    job->clock = 1;
    seek_first_neighbours(job);
    job->wake = wakeup_open();
    if (job->wake < 0) return FAIL_ERRNO("cannot create an event descriptor");
    struct sentry *sentry = malloc(sizeof *sentry);
    struct pollfd *fds = malloc((1 + LOBBY_POLLS_MAX + FIRST_LINKS) * sizeof *fds);
    gsync_status status = sentry && fds ? GSYNC_OK : FAIL_MEMORY("the job thread");
    if (status == GSYNC_OK) {
        *sentry = (struct sentry){job, min_ns(job->heartbeat_ns, LONGEST_TICK_NS), boot_clock_ns(),
                                  .fds = fds, .capacity = FIRST_LINKS};
        status = thread_start("gsync-job", keep_watch, sentry, &job->thread);
    }
    job->running = status == GSYNC_OK;
    if (!job->running) free(sentry), free(fds);
    return status;
}

/* A member that this one never sought, or has heard from, is out of another's reach. That one reports it,
 * since only it can name both ends. */
static bool is_out_of_reach(const struct contact *contact, bool overdue) {
    if (contact->fate == FATE_ALIVE) return overdue && contact->sought;
    return contact->heard && !contact->heard_at;
}

static gsync_status check_links(const struct job *job, bool overdue, bool *linked) {
    errno = job->starved ? job->starved : job->lobby.starved;
    if (errno) return FAIL_ERRNO("cannot open the control links");
    *linked = true;
    for (int member = 0; member < job->plan.size; member++) {
        const struct contact *contact = &job->contacts[member];
        *linked &= !contact->sought;
        if (!fate_is_proven(contact->fate) && !is_out_of_reach(contact, overdue)) continue;
        char who[RANK_TEXT_MAX], self[RANK_TEXT_MAX], where[ADDRESS_TEXT_MAX];
        member_describe(&job->peers[member].member, member, who);
        if (fate_is_proven(contact->fate))
            return FAIL_RANK(GSYNC_ERR_PEER, member, "%s died while the ranks met", who);
        if (job_control_address(job, member)->family == FAMILY_UNIX)
            return FAIL_RANK(GSYNC_ERR_PEER, member, "%s is on this host, but does not answer", who);
        return FAIL_RANK(
            GSYNC_ERR_PEER, member,
            "%s cannot be reached at %s from %s. If a firewall blocks that port, open a range "
            "and name it in GRADSYNC_LISTEN_PORTS; if the address is wrong, set GRADSYNC_INTERFACE",
            who, address_format(job_control_address(job, member), where),
            member_describe(job_member(job, job->plan.rank), job->plan.rank, self));
    }
    return GSYNC_OK;
}

gsync_status sentry_await_links(struct job *job, struct deadline *deadline, bool *linked) {
    if (deadline_poll(deadline, NULL, 0, 0) == GSYNC_ERR_ABORTED) return GSYNC_ERR_ABORTED;
    pthread_mutex_lock(&job->lock);
    gsync_status status = check_links(job, deadline_passed(deadline), linked);
    if (status == GSYNC_OK && !*linked) thread_wait(&job->changed, &job->lock, CHECK_INTERVAL_NS);
    pthread_mutex_unlock(&job->lock);
    return status;
}

void sentry_stop(struct job *job) {
    if (!job->running) return;
    pthread_mutex_lock(&job->lock);
    job->leaving = true;
    pthread_mutex_unlock(&job->lock);
    job_wake(job);
    pthread_join(job->thread, NULL);
}
