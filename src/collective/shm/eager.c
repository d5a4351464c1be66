/* Calls so small that each rank hands out all of its input at once, in its post or in a tray. */
#include "base/copy.h"
#include "collective/shm/sync.h"

enum { FETCHED_BYTES = 1024 };

static inline char *payload_of(const struct direct *direct, int rank, bool in_buffer) {
    const struct eager_addresses *addresses = &direct->addresses[rank];
    return in_buffer ? addresses->eager_buffers[direct->eager_uses % COUNT_OF(addresses->eager_buffers)]
                     : control_line_of(direct, rank)->payload;
}

gsync_status eager_run(struct direct *direct, const struct collective_args *args, const struct shm_ops *ops,
                       size_t longest_bytes) {
    size_t bytes = args_input_count(args, direct->size, direct->rank) * dtype_size(args->dtype);
    bool in_buffer = longest_bytes > SHM_INLINE_BYTES;
    sync_prepare(direct);
    direct->eager_uses += in_buffer;
    if (bytes > 0) shm_copy_in(direct, args, payload_of(direct, direct->rank, in_buffer), args->send, bytes);
    gsync_status status = sync_all(direct, &args->signature, 0);
    if (status != GSYNC_OK) return sync_fail(direct, NULL, status);
    if (longest_bytes == 0) return GSYNC_OK;
    for (int rank = 0; rank < direct->size; rank++)
        direct->buffers[rank].send = payload_of(direct, rank, in_buffer);
    /* An all-to-all in place overwrites its input, but never the part that it keeps. */
    direct->buffers[direct->rank].send = args->send;
    ops->finish_eager(direct, args);
    return GSYNC_OK;
}

/* Of two ranks, each fills the tray that it last read. */
static inline bool claims_trays(const struct direct *direct) {
    return direct->size == 2 && cache_kind == CACHE_SHARING;
}

/* A tray is fetched right behind its post, so the core asks for both at once if it guesses that the peer is
 * there. Asking any sooner takes the lines from under a peer that is still writing them. */
static inline gsync_status exchange_inputs(struct direct *direct, const struct collective_args *args,
                                           uint32_t flags) {
    size_t bytes = args->count * dtype_size(args->dtype), fetched = min_size(bytes, FETCHED_BYTES);
    bool in_buffer = bytes > SHM_INLINE_BYTES;
    int rank = direct->rank, size = direct->size;
    sync_prepare(direct);
    direct->eager_uses += in_buffer;
    if (bytes > 0) copy_bytes(payload_of(direct, rank, in_buffer), args->send, bytes);
    sync_announce(direct, &args->signature, flags);
    direct->inputs[rank] = args->send;
    for (int peer = 0; peer < size; peer++) {
        if (peer == rank) continue;
        const char *input = direct->inputs[peer] = payload_of(direct, peer, in_buffer);
        gsync_status status = sync_with_peer(direct, &args->signature, peer);
        if (status != GSYNC_OK) return sync_fail(direct, NULL, status);
        if (in_buffer && claims_trays(direct)) cache_claim(input, fetched);
        else cache_fetch(input, fetched);
    }
    return GSYNC_OK;
}

static inline void sum_inputs(struct direct *direct, const struct collective_args *args) {
    direct->outputs[0] = args->recv;
    struct reduction reduction = shm_reduction(direct, args, 1);
    reduction.claims = &direct->inputs[!direct->rank];
    reduction.claim_count = args->count * dtype_size(args->dtype) > FETCHED_BYTES && claims_trays(direct);
    kernel_reduce(&reduction, args->count);
}

gsync_status shm_small_allreduce(struct direct *direct, const struct collective_args *args) {
    TRY(exchange_inputs(direct, args, 0));
    counter_add(&direct->team->sent_bytes, args->count * dtype_size(args->dtype) * (direct->size - 1));
    sum_inputs(direct, args);
    return GSYNC_OK;
}

gsync_status eager_try_allreduce(struct direct *direct, const struct collective_args *args, bool *finished) {
    TRY(exchange_inputs(direct, args, SHM_TRIED_EAGER));
    *finished = control_line_of(direct, !direct->rank)->flags & SHM_TRIED_EAGER;
    if (*finished) sum_inputs(direct, args);
    else direct->eager_uses--;
    return GSYNC_OK;
}

gsync_status shm_barrier(struct direct *direct, const struct call_signature *call) {
    sync_prepare(direct);
    gsync_status status = sync_all(direct, call, 0);
    return status == GSYNC_OK ? status : sync_fail(direct, NULL, status);
}
