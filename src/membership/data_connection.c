/* Data connections: dialled by the thread that needs one, and parked by the job thread at the other end
 * until that rank takes it. */
#include <errno.h>
#include <stdlib.h>

#include "base/thread.h"
#include "membership/state.h"
#include "os/fd.h"

/* A port that refuses for this long, with no news of why, is blocked. */
static const int64_t REFUSAL_LIMIT_NS = 700 * NS_PER_MS;

bool connection_is_expected(const struct job *job, const struct connect_request *intent) {
    return !job->leaving && !health_was_left(job, intent->group);
}

int connection_count_parked(const struct job *job, uint64_t group) {
    int count = 0;
    for (const struct parked *parked = job->parked; parked; parked = parked->next)
        count += parked->intent.group == group;
    return count;
}

static void count_change(struct job *job, uint64_t group, int change) {
    for (struct health *health = job->healths; health; health = health->state->next)
        if (health->id == group) atomic_fetch_add(&health->state->parked, change);
}

void connection_park(struct job *job, const struct connect_request *intent, int *fd) {
    struct parked *parked = malloc(sizeof *parked), **end = &job->parked;
    struct health *starved = parked ? NULL : health_find(job, intent->group);
    if (starved) health_fail_locked(starved, FAIL_MEMORY("a connection"));
    if (!parked) return;
    *parked = (struct parked){NULL, *intent, *fd};
    *fd = -1;
    while (*end) end = &(*end)->next;
    *end = parked;
    count_change(job, intent->group, 1);
    pthread_cond_broadcast(&job->changed);
}

static int unpark(struct job *job, struct parked **place) {
    struct parked *parked = *place;
    int fd = parked->fd;
    *place = parked->next;
    count_change(job, parked->intent.group, -1);
    free(parked);
    return fd;
}

void connection_close_parked(struct job *job, const uint64_t *group) {
    for (struct parked **place = &job->parked; *place;) {
        if (group && (*place)->intent.group != *group) {
            place = &(*place)->next;
            continue;
        }
        int fd = unpark(job, place);
        fd_close(&fd);
    }
}

static int take_parked(struct health *health, uint32_t lane, int *rank) {
    for (struct parked **place = &health->job->parked; *place; place = &(*place)->next) {
        const struct connect_request *intent = &(*place)->intent;
        int from = health->state->ranks[intent->from];
        if (intent->group != health->id || intent->lane != lane || from == NO_RANK) continue;
        if (*rank != NO_RANK && *rank != from) continue;
        *rank = from;
        return unpark(health->job, place);
    }
    return -1;
}

static int take_within(struct health *health, uint32_t lane, int64_t wait_ns, int *rank) {
    struct job *job = health->job;
    int64_t end = clock_ns() + wait_ns;
    int fd;
    pthread_mutex_lock(&job->lock);
    while ((fd = take_parked(health, lane, rank)) < 0 && (wait_ns = end - clock_ns()) > 0)
        thread_wait(&job->changed, &job->lock, wait_ns);
    pthread_mutex_unlock(&job->lock);
    return fd;
}

int job_take(struct health *health, uint32_t lane, int64_t wait_ns, int *rank) {
    struct health_state *state = health->state;
    bool looks = wait_ns > 0 || atomic_load_explicit(&state->parked, memory_order_relaxed) > 0;
    int fd = looks ? take_within(health, lane, wait_ns, rank) : -1;
    if (fd < 0) atomic_store_explicit(&state->awaits_connection, true, memory_order_relaxed);
    return fd;
}

struct dial {
    struct health *health;
    int rank;
    const struct address *address;
    struct handshake handshake;
    struct deadline deadline;
    struct watchdog watchdog;
};

static gsync_status fail_dial(struct dial *dial) {
    char who[RANK_TEXT_MAX], where[ADDRESS_TEXT_MAX], why[CAUSE_TEXT_MAX];
    health_describe(dial->health, dial->rank, who);
    if (dial->handshake.outcome == OUTCOME_DECLINED || health_is_gone(dial->health, dial->rank))
        return FAIL_RANK(GSYNC_ERR_PEER, dial->rank, "%s has left the group", who);
    bool blocked = !dial->handshake.challenged && dial->address->family != FAMILY_UNIX;
    return FAIL_RANK(
        GSYNC_ERR_PEER, dial->rank, "rank %d cannot reach %s at %s: %s%s", dial->health->rank, who,
        address_format(dial->address, where), handshake_explain(&dial->handshake, why),
        blocked ? ". If a firewall blocks that port, open a range and name it in GRADSYNC_LISTEN_PORTS" : "");
}

static gsync_status wait_once(struct dial *dial, int fd, int64_t ns) {
    TRY(watchdog_check_failure(dial->health, &dial->watchdog));
    gsync_status status = deadline_poll(&dial->deadline, &(struct pollfd){fd, POLLIN, 0}, 1, ns);
    return status == GSYNC_ERR_TIMEOUT ? fail_dial(dial) : status;
}

static gsync_status try_dial(struct dial *dial, struct connect_request intent) {
    int fd = socket_connect(dial->address);
    if (fd < 0 && socket_is_shortage(errno))
        return FAIL_ERRNO("cannot open a connection to rank %d", dial->rank);
    handshake_dial(&dial->handshake, fd, &dial->health->job->pass, intent);
    while (handshake_step(&dial->handshake, NULL, NULL) == OUTCOME_PENDING)
        TRY(wait_once(dial, fd, NS_PER_S));
    return GSYNC_OK;
}

/* A busy listener drops callers, and a dead one refuses them a moment before the news arrives. */
static gsync_status keep_dialling(struct dial *dial, struct connect_request intent) {
    for (;;) {
        TRY(try_dial(dial, intent));
        const struct handshake *handshake = &dial->handshake;
        if (handshake->outcome == OUTCOME_ADMITTED) return GSYNC_OK;
        fd_close(&dial->handshake.fd);
        bool refused = handshake->outcome != OUTCOME_BROKEN || handshake->cause == ECONNREFUSED;
        if (refused && dial->deadline.spent >= REFUSAL_LIMIT_NS) return fail_dial(dial);
        TRY(wait_once(dial, -1, deadline_pause(&dial->deadline)));
    }
}

gsync_status job_dial(struct health *health, int rank, enum route route, uint32_t lane, int *fd) {
    const struct job *job = health->job;
    int member = health->members[rank];
    /* A little over the silence limit, so that a rank which has fallen silent is reported as that. */
    int64_t limit_ns = min_ns(health->timeout_ns, job->plan.silence_ns + NS_PER_S);
    struct dial dial = {
        health, rank, job_address(job, member, route), {.fd = -1}, .deadline = deadline_in(limit_ns)};
    gsync_status status = keep_dialling(
        &dial, (struct connect_request){PURPOSE_DATA, job->plan.rank, member, lane, health->id});
    if (status == GSYNC_OK) {
        *fd = dial.handshake.fd;
        return GSYNC_OK;
    }
    fd_close(&dial.handshake.fd);
    return health_fail(health, status);
}
