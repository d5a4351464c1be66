/* Calls so small that each rank hands out all of its input at once, in its post or in a tray. */
#include "base/copy.h"
#include "collective/shm/sync.h"

enum { FETCHED_BYTES = 1024 };

static inline char *payload_of(const struct direct *direct, int rank, bool in_tray) {
    const struct places *places = &direct->places[rank];
    return in_tray ? places->trays[direct->trays_used % COUNT_OF(places->trays)]
                   : post_of(direct, rank)->payload;
}

gsync_status run_in_posts(struct direct *direct, const struct task *task, const struct movement *movement,
                          size_t longest_bytes) {
    size_t bytes = input_count(task, direct->size, direct->rank) * dtype_size(task->dtype);
    bool in_tray = longest_bytes > TINY_BYTES;
    meet_prepare(direct);
    direct->trays_used += in_tray;
    if (bytes > 0) put_out(direct, task, payload_of(direct, direct->rank, in_tray), task->send, bytes);
    gsync_status status = meet(direct, &task->id, 0);
    if (status != GSYNC_OK) return meet_fail(direct, NULL, status);
    if (longest_bytes == 0) return GSYNC_OK;
    for (int rank = 0; rank < direct->size; rank++)
        direct->views[rank].send = payload_of(direct, rank, in_tray);
    /* An all-to-all in place overwrites its input, but never the part that it keeps. */
    direct->views[direct->rank].send = task->send;
    movement->from_posts(direct, task);
    return GSYNC_OK;
}

/* Of two ranks, each fills the tray that it last read. */
static inline bool claims_trays(const struct direct *direct) {
    return direct->size == 2 && cache_kind == CACHE_SHARING;
}

/* A tray is fetched right behind its post, so the core asks for both at once if it guesses that the peer is
 * there. Asking any sooner takes the lines from under a peer that is still writing them. */
static inline gsync_status swap_inputs(struct direct *direct, const struct task *task, uint32_t flags) {
    size_t bytes = task->count * dtype_size(task->dtype), fetched = min_size(bytes, FETCHED_BYTES);
    bool in_tray = bytes > TINY_BYTES;
    int rank = direct->rank, size = direct->size;
    meet_prepare(direct);
    direct->trays_used += in_tray;
    if (bytes > 0) copy_bytes(payload_of(direct, rank, in_tray), task->send, bytes);
    meet_post(direct, &task->id, flags);
    direct->inputs[rank] = task->send;
    for (int peer = 0; peer < size; peer++) {
        if (peer == rank) continue;
        const char *input = direct->inputs[peer] = payload_of(direct, peer, in_tray);
        gsync_status status = meet_peer(direct, &task->id, peer);
        if (status != GSYNC_OK) return meet_fail(direct, NULL, status);
        if (in_tray && claims_trays(direct)) cache_claim(input, fetched);
        else cache_fetch(input, fetched);
    }
    return GSYNC_OK;
}

static inline void sum_inputs(struct direct *direct, const struct task *task) {
    direct->outputs[0] = task->recv;
    struct reduction reduction = reduction_of(direct, task, 1);
    reduction.claims = &direct->inputs[!direct->rank];
    reduction.claim_count = task->count * dtype_size(task->dtype) > FETCHED_BYTES && claims_trays(direct);
    kernel_reduce(&reduction, task->count);
}

gsync_status direct_small_allreduce(struct direct *direct, const struct task *task) {
    TRY(swap_inputs(direct, task, 0));
    tally(&direct->team->sent_bytes, task->count * dtype_size(task->dtype) * (direct->size - 1));
    sum_inputs(direct, task);
    return GSYNC_OK;
}

gsync_status offer_tray(struct direct *direct, const struct task *task, bool *finished) {
    TRY(swap_inputs(direct, task, TRAY_OFFERED));
    *finished = post_of(direct, !direct->rank)->flags & TRAY_OFFERED;
    if (*finished) sum_inputs(direct, task);
    else direct->trays_used--;
    return GSYNC_OK;
}

gsync_status direct_check(struct direct *direct, const struct call_signature *call) {
    meet_prepare(direct);
    gsync_status status = meet(direct, call, 0);
    return status == GSYNC_OK ? status : meet_fail(direct, NULL, status);
}
