/* How the ranks of a direct collective keep in step, and part after a failure. */
#ifndef COLLECTIVE_SHM_SYNC_H
#define COLLECTIVE_SHM_SYNC_H

#include "base/cache.h"
#include "collective/shm/state.h"

static inline struct post *post_of(const struct direct *direct, int rank) {
    return direct->places[rank].posts[direct->turn & 1];
}

/* Starts the next turn, and returns this rank's post for the caller to fill in. */
static inline struct post *meet_prepare(struct direct *direct) {
    direct->turn++;
    struct post *mine = post_of(direct, direct->rank);
    if (cache_kind == CACHE_SHARING) cache_claim_line(mine); /* while a tray is filled */
    return mine;
}

/* The counters wrap around. The acquire pairs with the release in meet_post or meet_publish. */
static inline bool meet_reached(const _Atomic uint32_t *counter, uint32_t target) {
    return (int32_t)(atomic_load_explicit(counter, memory_order_acquire) - target) >= 0;
}

static inline const char *after_number(const struct call_signature *call) {
    return (const char *)call + sizeof call->number;
}

static inline void meet_post(struct direct *direct, const struct call_signature *call, uint32_t flags) {
    struct post *mine = post_of(direct, direct->rank);
    mine->flags = flags;
    memcpy(mine->call, after_number(call), sizeof mine->call);
    atomic_store_explicit(&mine->turn, direct->turn, memory_order_release);
    /* The fence in event_count_notify waits for that store; these fetch meanwhile. */
    for (int peer = 0; peer < direct->size; peer++) __builtin_prefetch(post_of(direct, peer));
    event_count_notify(&direct->memory->event_count);
}

/* The slow ways of meet_peer. */
gsync_status meet_await_post(struct direct *direct, const struct call_signature *call, int peer);
gsync_status meet_mismatch(const struct direct *direct, const struct call_signature *call, int peer);

/* Waits until `peer` has posted the same call. */
static inline gsync_status meet_peer(struct direct *direct, const struct call_signature *call, int peer) {
    const struct post *post = post_of(direct, peer);

    if (!meet_reached(&post->turn, direct->turn)) TRY(meet_await_post(direct, call, peer));
    /* It holds this rank's next post. Where reading shares a line, the peer's polling would undo a claim. */
    if (direct->size == 2 && cache_kind != CACHE_SHARING) cache_claim_line(post);
    if (memcmp(post->call, after_number(call), sizeof post->call) == 0) return GSYNC_OK;
    return meet_mismatch(direct, call, peer);
}

/* Publishes the post, and waits until all ranks have posted the same call. */
static inline gsync_status meet(struct direct *direct, const struct call_signature *call, uint32_t flags) {
    meet_post(direct, call, flags);
    for (int peer = 0; peer < direct->size; peer++)
        if (peer != direct->rank) TRY(meet_peer(direct, call, peer));
    return GSYNC_OK;
}

/* Publishes that this rank has finished `rounds` of this call, and waits until `peer` has. */
void meet_publish(struct direct *direct, size_t rounds);
gsync_status meet_await(struct direct *direct, const struct call_signature *call, int peer, size_t rounds);

/* Fails if any rank has given up this call, and so may be using its buffers for something else. */
gsync_status meet_confirm(struct direct *direct, const struct call_signature *call);

/* Fails the group. Returns its error once no peer can write to the buffers that this rank exposed in `pass`,
 * which may be NULL. */
gsync_status meet_fail(struct direct *direct, const struct pass *pass, gsync_status status);

#endif
