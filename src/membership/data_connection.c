/* Data connections. The thread that needs one claims a spare, or else dials it. At the other end the job
 * thread accepts it, and keeps it in the accept queue until the group takes it with job_take. */
#include <errno.h>
#include <stdlib.h>

#include "base/thread.h"
#include "bootstrap/nat.h"
#include "membership/health_state.h"
#include "os/fd.h"
#include "os/tcp.h"

/* If a port refuses for this long and no news explains why, we report it as blocked. */
static const int64_t REFUSAL_LIMIT_NS = 700 * NS_PER_MS;

/* TCP keepalive with this limit sends a probe about once a minute. */
static const int64_t KEEPALIVE_LIMIT_NS = 420 * NS_PER_S;

struct accepted_connection {
    struct accepted_connection *next;
    struct connect_request request;
    int fd;
};

/* A control connection is dialled again after an outage, but a data connection cannot be, since nobody knows
 * how much of its data has arrived. It must last until the failure detector has had its say. It must also
 * outlast a long computation, and a NAT may forget a connection that has been idle for four minutes. */
void data_connection_prepare(const struct job *job, int member, int fd) {
    if (job_control_address(job, member)->family == FAMILY_UNIX) return;
    tcp_limit_backoff(fd, job->config.silence_ns + job->config.silence_ns / 2);
    socket_keep_alive(fd, max_ns(2 * job->config.silence_ns, KEEPALIVE_LIMIT_NS));
}

int accept_queue_count(const struct job *job, uint64_t group) {
    int count = 0;
    for (const struct accepted_connection *accepted = job->accepted; accepted; accepted = accepted->next)
        count += accepted->request.group == group;
    return count;
}

static void count_change(struct job *job, uint64_t group, int change) {
    for (struct health *health = job->healths; health; health = health->state->next)
        if (health->id == group) atomic_fetch_add(&health->state->accepted, change);
}

bool accept_queue_wants(const struct job *job, const struct connect_request *request) {
    return request->purpose == CONNECT_DATA && !job->leaving && !health_was_left(job, request->group);
}

void accept_queue_add(struct job *job, const struct connect_request *request, int *fd) {
    struct accepted_connection *accepted = malloc(sizeof *accepted), **end = &job->accepted;
    struct health *health = accepted ? NULL : health_find(job, request->group);
    if (health) health_fail_locked(health, FAIL_MEMORY("a connection"));
    if (!accepted) return;
    data_connection_prepare(job, request->from, *fd);
    *accepted = (struct accepted_connection){NULL, *request, *fd};
    *fd = -1;
    while (*end) end = &(*end)->next;
    *end = accepted;
    count_change(job, request->group, 1);
    pthread_cond_broadcast(&job->changed);
}

static int dequeue(struct job *job, struct accepted_connection **entry) {
    struct accepted_connection *accepted = *entry;
    int fd = accepted->fd;
    *entry = accepted->next;
    count_change(job, accepted->request.group, -1);
    free(accepted);
    return fd;
}

void accept_queue_close(struct job *job, const uint64_t *group) {
    for (struct accepted_connection **entry = &job->accepted; *entry;) {
        if (group && (*entry)->request.group != *group) {
            entry = &(*entry)->next;
            continue;
        }
        int fd = dequeue(job, entry);
        fd_close(&fd);
    }
}

static int take_accepted(struct health *health, uint32_t channel, int *rank) {
    for (struct accepted_connection **entry = &health->job->accepted; *entry; entry = &(*entry)->next) {
        const struct connect_request *request = &(*entry)->request;
        int from = health->state->group.ranks[request->from];
        if (request->group != health->id || request->channel != channel || from == NO_RANK) continue;
        if (*rank != NO_RANK && *rank != from) continue;
        *rank = from;
        return dequeue(health->job, entry);
    }
    return -1;
}

static int take_within(struct health *health, uint32_t channel, int64_t wait_ns, int *rank) {
    struct job *job = health->job;
    int64_t end = clock_ns() + wait_ns;
    int fd;
    pthread_mutex_lock(&job->lock);
    while ((fd = take_accepted(health, channel, rank)) < 0 && (wait_ns = end - clock_ns()) > 0)
        thread_wait(&job->changed, &job->lock, wait_ns);
    pthread_mutex_unlock(&job->lock);
    return fd;
}

int job_take(struct health *health, uint32_t channel, int64_t wait_ns, int *rank) {
    struct health_state *state = health->state;
    bool may_find = wait_ns > 0 || atomic_load_explicit(&state->accepted, memory_order_relaxed) > 0;
    int fd = may_find ? take_within(health, channel, wait_ns, rank) : -1;
    if (fd < 0) atomic_store_explicit(&state->awaits_connection, true, memory_order_relaxed);
    return fd;
}

struct data_dial {
    struct health *health;
    int rank;
    const struct address *address;
    struct handshake handshake;
    struct deadline deadline;
    struct watchdog watchdog;
    int64_t refusal_limit_ns, attempt_limit_ns;
};

static gsync_status fail_dial(struct data_dial *dial) {
    char who[RANK_TEXT_MAX], where[ADDRESS_TEXT_MAX], why[CAUSE_TEXT_MAX], advice[ADVICE_TEXT_MAX];
    health_describe(dial->health, dial->rank, who);
    if (dial->handshake.result == HANDSHAKE_DECLINED || health_is_gone(dial->health, dial->rank))
        return FAIL_RANK(GSYNC_ERR_PEER, dial->rank, "%s has left the group", who);
    bool blocked = dial->handshake.stage == STAGE_CHALLENGE && dial->address->family != FAMILY_UNIX;
    return FAIL_RANK(
        GSYNC_ERR_PEER, dial->rank, "rank %d cannot reach %s at %s: %s%s%s", dial->health->rank, who,
        address_format(dial->address, where), handshake_explain(&dial->handshake, why), blocked ? ". " : "",
        blocked ? nat_advise(&dial->health->job->peers[dial->health->members[dial->rank]], advice) : "");
}

static gsync_status wait_once(struct data_dial *dial, int fd, int64_t ns) {
    TRY(watchdog_check_failure(dial->health, &dial->watchdog));
    gsync_status status = deadline_poll(&dial->deadline, &(struct pollfd){fd, POLLIN, 0}, 1, ns);
    return status == GSYNC_ERR_TIMEOUT ? fail_dial(dial) : status;
}

/* An attempt that is not even connected after its limit ends with the handshake pending, because a new one
 * does not have to wait out TCP's backoff. */
static gsync_status try_dial(struct data_dial *dial, struct connect_request request) {
    int fd = socket_connect(dial->address);
    if (fd < 0 && socket_is_shortage(errno))
        return FAIL_ERRNO("cannot open a connection to rank %d", dial->rank);
    handshake_dial(&dial->handshake, fd, &dial->health->job->key, request);
    int64_t end = dial->deadline.spent + dial->attempt_limit_ns;
    while (handshake_step(&dial->handshake, NULL, NULL) == HANDSHAKE_PENDING) {
        if (dial->deadline.spent >= end && socket_peer(fd).family == FAMILY_NONE) break;
        TRY(wait_once(dial, fd, NS_PER_S));
    }
    return GSYNC_OK;
}

/* We retry because a busy listener evicts pending connections, and because a dead member's port refuses a
 * moment before the news of its death arrives. */
static gsync_status keep_dialling(struct data_dial *dial, struct connect_request request) {
    for (;;) {
        TRY(try_dial(dial, request));
        const struct handshake *handshake = &dial->handshake;
        if (handshake->result == HANDSHAKE_ADMITTED) return GSYNC_OK;
        fd_close(&dial->handshake.fd);
        bool refused = handshake->result == HANDSHAKE_BROKEN ? handshake->cause == ECONNREFUSED
                                                             : handshake->result != HANDSHAKE_PENDING;
        if (refused && dial->deadline.spent >= dial->refusal_limit_ns) return fail_dial(dial);
        TRY(wait_once(dial, -1, deadline_pause(&dial->deadline)));
    }
}

gsync_status job_dial(struct health *health, int rank, enum route route, uint32_t channel, int *fd) {
    struct job *job = health->job;
    int member = health->members[rank];
    struct connect_request request = {CONNECT_DATA, job->config.rank, member, channel, health->id};
    pthread_mutex_lock(&job->lock);
    int spare = route == ROUTE_TCP ? spares_claim(job, &request) : -1;
    /* The limit is a little over the failure detector's, so that a rank which has fallen silent is reported
     * as such. */
    int64_t limit_ns = min_ns(health->timeout_ns, machine_verdict_limit(&job->machine) + NS_PER_S);
    struct data_dial dial = {health,
                             rank,
                             job_address(job, member, route),
                             {.fd = -1},
                             .deadline = deadline_in(limit_ns),
                             .refusal_limit_ns = REFUSAL_LIMIT_NS + machine_latency(&job->machine),
                             .attempt_limit_ns = machine_dial_limit(&job->machine)};
    pthread_mutex_unlock(&job->lock);
    if (spare >= 0) {
        *fd = spare;
        return GSYNC_OK;
    }
    gsync_status status = keep_dialling(&dial, request);
    if (status == GSYNC_OK) data_connection_prepare(job, member, *fd = dial.handshake.fd);
    else fd_close(&dial.handshake.fd);
    return status == GSYNC_OK ? status : health_fail(health, status);
}
