/* How the ranks of a direct collective keep in step, and part after a failure. */
#ifndef COLLECTIVE_SHM_SYNC_H
#define COLLECTIVE_SHM_SYNC_H

#include "base/cache.h"
#include "collective/shm/state.h"

static inline struct control_line *control_line_of(const struct direct *direct, int rank) {
    return direct->addresses[rank].lines[direct->sequence & 1];
}

/* Starts the next turn, and returns this rank's post for the caller to fill in. */
static inline struct control_line *sync_prepare(struct direct *direct) {
    direct->sequence++;
    struct control_line *mine = control_line_of(direct, direct->rank);
    if (cache_kind == CACHE_SHARING) cache_claim_line(mine); /* while a tray is filled */
    return mine;
}

/* The counters wrap around. The acquire pairs with the release in sync_announce or sync_publish_rounds. */
static inline bool sync_reached(const _Atomic uint32_t *counter, uint32_t target) {
    return (int32_t)(atomic_load_explicit(counter, memory_order_acquire) - target) >= 0;
}

static inline const char *after_number(const struct call_signature *call) {
    return (const char *)call + sizeof call->number;
}

static inline void sync_announce(struct direct *direct, const struct call_signature *call, uint32_t flags) {
    struct control_line *mine = control_line_of(direct, direct->rank);
    mine->flags = flags;
    memcpy(mine->call, after_number(call), sizeof mine->call);
    atomic_store_explicit(&mine->sequence, direct->sequence, memory_order_release);
    /* The fence in event_count_notify waits for that store; these fetch meanwhile. */
    for (int peer = 0; peer < direct->size; peer++) __builtin_prefetch(control_line_of(direct, peer));
    event_count_notify(&direct->memory->event_count);
}

/* The slow ways of sync_with_peer. */
gsync_status sync_await_announcement(struct direct *direct, const struct call_signature *call, int peer);
gsync_status sync_mismatch(const struct direct *direct, const struct call_signature *call, int peer);

/* Waits until `peer` has posted the same call. */
static inline gsync_status sync_with_peer(struct direct *direct, const struct call_signature *call,
                                          int peer) {
    const struct control_line *line = control_line_of(direct, peer);

    if (!sync_reached(&line->sequence, direct->sequence)) TRY(sync_await_announcement(direct, call, peer));
    /* It holds this rank's next post. Where reading shares a line, the peer's polling would undo a claim. */
    if (direct->size == 2 && cache_kind != CACHE_SHARING) cache_claim_line(line);
    if (memcmp(line->call, after_number(call), sizeof line->call) == 0) return GSYNC_OK;
    return sync_mismatch(direct, call, peer);
}

/* Publishes the post, and waits until all ranks have posted the same call. */
static inline gsync_status sync_all(struct direct *direct, const struct call_signature *call,
                                    uint32_t flags) {
    sync_announce(direct, call, flags);
    for (int peer = 0; peer < direct->size; peer++)
        if (peer != direct->rank) TRY(sync_with_peer(direct, call, peer));
    return GSYNC_OK;
}

/* Publishes that this rank has finished `rounds` of this call, and waits until `peer` has. */
void sync_publish_rounds(struct direct *direct, size_t rounds);
gsync_status sync_await_rounds(struct direct *direct, const struct call_signature *call, int peer,
                               size_t rounds);

/* Fails if any rank has given up this call, and so may be using its buffers for something else. */
gsync_status sync_check_aborted(struct direct *direct, const struct call_signature *call);

/* Fails the group. Returns its error once no peer can write to the buffers that this rank exposed in `pass`,
 * which may be NULL. */
gsync_status sync_fail(struct direct *direct, const struct pipelined_call *call, gsync_status status);

#endif
