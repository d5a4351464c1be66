#include "collective/shm/sync.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

static const int64_t RETREAT_PATIENCE_NS = 200 * NS_PER_MS;

static gsync_status await(struct direct *direct, const struct call_signature *call, int peer,
                          const _Atomic uint32_t *counter, uint32_t target) {
    struct backoff backoff = {.wait_policy = direct->team->wait_policy};
    struct watchdog watchdog = {0};
    struct event_count *event_count = &direct->memory->event_count;
    while (!meet_reached(counter, target)) {
        if (backoff_spin(&backoff)) continue;
        TRY(watchdog_check(direct->team->health, call, peer, &watchdog));
        uint32_t ticket = event_count_prepare(event_count);
        if (!meet_reached(counter, target)) event_count_wait(event_count, ticket, CHECK_INTERVAL_NS);
        event_count_cancel(event_count);
        backoff.waited = clock_ns() - backoff.began;
    }
    if (backoff.waited) tally(&direct->team->waited_ns[peer], backoff.waited);
    return GSYNC_OK;
}

gsync_status meet_mismatch(const struct direct *direct, const struct call_signature *call, int peer) {
    struct call_signature theirs = *call;
    const struct post *post = post_of(direct, peer);
    memcpy((char *)after_number(&theirs), post->call, sizeof post->call);
    return health_mismatch(direct->team->health, call, peer, &theirs);
}

gsync_status meet_await_post(struct direct *direct, const struct call_signature *call, int peer) {
    return await(direct, call, peer, &post_of(direct, peer)->turn, direct->turn);
}

void meet_publish(struct direct *direct, size_t rounds) {
    atomic_store_explicit(&direct->memory->desks[direct->rank].tick, (uint32_t)(direct->tick + rounds),
                          memory_order_release);
    event_count_notify(&direct->memory->event_count);
}

gsync_status meet_await(struct direct *direct, const struct call_signature *call, int peer, size_t rounds) {
    return await(direct, call, peer, &direct->memory->desks[peer].tick, (uint32_t)(direct->tick + rounds));
}

/* A rank that has given up tells why through the job, which takes a moment longer than the flag. */
gsync_status meet_confirm(struct direct *direct, const struct call_signature *call) {
    struct watchdog watchdog = {0};
    while (atomic_load(&direct->memory->failed[direct->turn & 1])) {
        TRY(watchdog_check(direct->team->health, call, NO_RANK, &watchdog));
        clock_sleep(NS_PER_MS);
    }
    return team_check(direct->team, call);
}

/* A peer that has not posted yet will see the flag before it touches anything: it fences after posting. */
static bool may_touch(const struct pass *pass, int peer) {
    const struct direct *direct = pass->direct;
    const struct desk *desk = &direct->memory->desks[peer];
    return meet_reached(&post_of(direct, peer)->turn, direct->turn) &&
           !meet_reached(&desk->tick, (uint32_t)(direct->tick + pass->rounds)) && !atomic_load(&desk->quit);
}

/* A stopped process could wake at any time and finish its piece, so the output is taken from under it.
 * A thread of this process uses our own addresses, but cannot be stopped alone. */
static bool outwait_peers(const struct pass *pass) {
    const struct team *team = pass->direct->team;
    int64_t deadline = clock_ns() + RETREAT_PATIENCE_NS;
    bool clear = true;
    for (int peer = 0; peer < team->size; peer++) {
        bool is_thread = !team->segment.windows[peer].file;
        while (may_touch(pass, peer) && !health_is_gone(team->health, peer)) {
            if (!is_thread && clock_ns() > deadline) {
                clear = false;
                break;
            }
            clock_sleep(NS_PER_MS / 4);
        }
    }
    return clear;
}

static void retreat(struct direct *direct, const struct pass *pass) {
    atomic_store(&direct->memory->failed[direct->turn & 1], true);
    atomic_store(&direct->memory->desks[direct->rank].quit, true);

    full_fence();
    /* A peer that only reads is outwaited too, since a thread of this process reads the buffer itself. */
    if (!pass || !pass->flags || outwait_peers(pass) || !(pass->flags & (RECV_EXPOSED | RECV_IS_SEND)))
        return;
    if (arena_detach(pass->task->recv, pass->task->count * pass->element) != GSYNC_OK)
        log_line(LOG_INFO, "a stopped rank may still write to a shared buffer: %s", gsync_last_error());
}

gsync_status meet_fail(struct direct *direct, const struct pass *pass, gsync_status status) {
    health_fail(direct->team->health, status);
    retreat(direct, pass);
    return health_error(direct->team->health);
}
