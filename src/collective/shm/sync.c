#include "collective/shm/sync.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

static const int64_t DRAIN_TIMEOUT_NS = 200 * NS_PER_MS;

static gsync_status await(struct direct *direct, const struct call_signature *call, int peer,
                          const _Atomic uint32_t *counter, uint32_t target) {
    struct backoff backoff = {.wait_policy = direct->team->wait_policy};
    struct watchdog watchdog = {0};
    struct event_count *event_count = &direct->memory->event_count;
    while (!sync_reached(counter, target)) {
        if (backoff_spin(&backoff)) continue;
        TRY(watchdog_check(direct->team->health, call, peer, &watchdog));
        uint32_t ticket = event_count_prepare(event_count);
        if (!sync_reached(counter, target)) event_count_wait(event_count, ticket, CHECK_INTERVAL_NS);
        event_count_cancel(event_count);
        backoff.waited = clock_ns() - backoff.began;
    }
    if (backoff.waited) counter_add(&direct->team->waited_ns[peer], backoff.waited);
    return GSYNC_OK;
}

gsync_status sync_mismatch(const struct direct *direct, const struct call_signature *call, int peer) {
    struct call_signature theirs = *call;
    const struct control_line *line = control_line_of(direct, peer);
    memcpy((char *)after_number(&theirs), line->call, sizeof line->call);
    return health_mismatch(direct->team->health, call, peer, &theirs);
}

gsync_status sync_await_announcement(struct direct *direct, const struct call_signature *call, int peer) {
    return await(direct, call, peer, &control_line_of(direct, peer)->sequence, direct->sequence);
}

void sync_publish_rounds(struct direct *direct, size_t rounds) {
    atomic_store_explicit(&direct->memory->blocks[direct->rank].rounds_done,
                          (uint32_t)(direct->rounds_done + rounds), memory_order_release);
    event_count_notify(&direct->memory->event_count);
}

gsync_status sync_await_rounds(struct direct *direct, const struct call_signature *call, int peer,
                               size_t rounds) {
    return await(direct, call, peer, &direct->memory->blocks[peer].rounds_done,
                 (uint32_t)(direct->rounds_done + rounds));
}

/* A rank that has given up tells why through the job, which takes a moment longer than the flag. */
gsync_status sync_check_aborted(struct direct *direct, const struct call_signature *call) {
    struct watchdog watchdog = {0};
    while (atomic_load(&direct->memory->failed[direct->sequence & 1])) {
        TRY(watchdog_check(direct->team->health, call, NO_RANK, &watchdog));
        clock_sleep(NS_PER_MS);
    }
    return team_check(direct->team, call);
}

/* A peer that has not posted yet will see the flag before it touches anything: it fences after posting. */
static bool may_touch(const struct pipelined_call *call, int peer) {
    const struct direct *direct = call->direct;
    const struct rank_block *block = &direct->memory->blocks[peer];
    return sync_reached(&control_line_of(direct, peer)->sequence, direct->sequence) &&
           !sync_reached(&block->rounds_done, (uint32_t)(direct->rounds_done + call->rounds)) &&
           !atomic_load(&block->aborted);
}

/* A stopped process could wake at any time and finish its piece, so the output is taken from under it.
 * A thread of this process uses our own addresses, but cannot be stopped alone. */
static bool drain_peers(const struct pipelined_call *call) {
    const struct team *team = call->direct->team;
    int64_t deadline = clock_ns() + DRAIN_TIMEOUT_NS;
    bool clear = true;
    for (int peer = 0; peer < team->size; peer++) {
        bool is_thread = !team->segment.peer_arenas[peer].file;
        while (may_touch(call, peer) && !health_is_gone(team->health, peer)) {
            if (!is_thread && clock_ns() > deadline) {
                clear = false;
                break;
            }
            clock_sleep(NS_PER_MS / 4);
        }
    }
    return clear;
}

static void revoke_buffers(struct direct *direct, const struct pipelined_call *call) {
    atomic_store(&direct->memory->failed[direct->sequence & 1], true);
    atomic_store(&direct->memory->blocks[direct->rank].aborted, true);

    full_fence();
    /* A peer that only reads is outwaited too, since a thread of this process reads the buffer itself. */
    if (!call || !call->flags || drain_peers(call) || !(call->flags & (SHM_RECV_SHARED | SHM_RECV_IS_SEND)))
        return;
    if (arena_detach(call->args->recv, call->args->count * call->element) != GSYNC_OK)
        log_line(LOG_INFO, "a stopped rank may still write to a shared buffer: %s", gsync_last_error());
}

gsync_status sync_fail(struct direct *direct, const struct pipelined_call *call, gsync_status status) {
    health_fail(direct->team->health, status);
    revoke_buffers(direct, call);
    return health_error(direct->team->health);
}
