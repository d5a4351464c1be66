/* The eager protocol, for small calls. Each rank copies its whole input into its control line or eager buffer
 * and announces the call. It then waits for every peer's announcement, and computes its own result from their
 * inputs. */
#include "collective/shm/sync.h"

enum { FETCHED_BYTES = 1024 };

static inline char *payload_of(const struct communicator *comm, int rank, bool in_buffer) {
    const struct eager_addresses *addresses = &comm->shm.addresses[rank];
    return in_buffer ? addresses->eager_buffers[comm->shm.eager_uses % COUNT_OF(addresses->eager_buffers)]
                     : control_line_of(comm, rank)->payload;
}

gsync_status eager_run(struct communicator *comm, const struct collective_args *args,
                       const struct shm_ops *ops, size_t longest_bytes) {
    size_t bytes = args_input_count(args, comm->base.size, comm->base.rank) * dtype_size(args->dtype);
    bool in_buffer = longest_bytes > SHM_INLINE_BYTES;
    sync_prepare(comm);
    comm->shm.eager_uses += in_buffer;
    if (bytes > 0) shm_copy_in(comm, args, payload_of(comm, comm->base.rank, in_buffer), args->send, bytes);
    gsync_status status = sync_all(comm, &args->signature, 0);
    if (status != GSYNC_OK) return sync_fail(comm, NULL, status);
    if (longest_bytes == 0) return GSYNC_OK;
    for (int rank = 0; rank < comm->base.size; rank++)
        comm->shm.buffers[rank].send = payload_of(comm, rank, in_buffer);
    /* An all-to-all in place overwrites its input, but never the part that this rank keeps. */
    comm->shm.buffers[comm->base.rank].send = args->send;
    ops->finish_eager(comm, args);
    return GSYNC_OK;
}

/* The prefetch of a peer's eager buffer comes right after the check of its control line, so a core that
 * predicts that the peer has arrived fetches both at once. Prefetching any sooner, or polling a flag in each
 * line, takes the lines from a peer that is still writing them. That doubled the time for 1 KiB between
 * distant cores. */
static inline gsync_status exchange_inputs(struct communicator *comm, const struct collective_args *args,
                                           uint32_t flags) {
    size_t bytes = args->count * dtype_size(args->dtype), fetched = min_size(bytes, FETCHED_BYTES);
    bool in_buffer = bytes > SHM_INLINE_BYTES;
    int rank = comm->base.rank, size = comm->base.size;
    sync_prepare(comm);
    comm->shm.eager_uses += in_buffer;
    if (bytes > 0) copy_bytes(payload_of(comm, rank, in_buffer), args->send, bytes);
    sync_announce(comm, &args->signature, flags);
    comm->shm.inputs[rank] = args->send;
    for (int peer = 0; peer < size; peer++) {
        if (peer == rank) continue;
        const char *input = comm->shm.inputs[peer] = payload_of(comm, peer, in_buffer);
        gsync_status status = sync_with_peer(comm, &args->signature, peer);
        if (status != GSYNC_OK) return sync_fail(comm, NULL, status);
        if (in_buffer && two_ranks_claim_eager_buffers(comm)) cache_claim(input, fetched);
        else cache_fetch(input, fetched);
    }
    return GSYNC_OK;
}

static inline void sum_inputs(struct communicator *comm, const struct collective_args *args) {
    comm->shm.outputs[0] = args->recv;
    struct reduction reduction = shm_reduction(comm, args, 1);
    reduction.claims = two_ranks_peer_input(comm);
    reduction.claim_count =
        args->count * dtype_size(args->dtype) > FETCHED_BYTES && two_ranks_claim_eager_buffers(comm);
    kernel_reduce(&reduction, args->count);
}

gsync_status shm_small_allreduce(struct communicator *comm, const struct collective_args *args) {
    TRY(exchange_inputs(comm, args, 0));
    counter_add(&comm->sent_bytes, args->count * dtype_size(args->dtype) * (comm->base.size - 1));
    sum_inputs(comm, args);
    return GSYNC_OK;
}

gsync_status eager_try_allreduce(struct communicator *comm, const struct collective_args *args,
                                 bool *finished) {
    TRY(exchange_inputs(comm, args, SHM_TRIED_EAGER));
    *finished = two_ranks_peer_tried_eager(comm);
    if (*finished) sum_inputs(comm, args);
    else comm->shm.eager_uses--;
    return GSYNC_OK;
}

gsync_status shm_barrier(struct communicator *comm, const struct call_signature *signature) {
    sync_prepare(comm);
    gsync_status status = sync_all(comm, signature, 0);
    return status == GSYNC_OK ? status : sync_fail(comm, NULL, status);
}
