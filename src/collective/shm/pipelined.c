/* The pipelined protocol, for calls that are too large to be eager. Each rank announces where its buffers lie
 * in its arena, or else stages them through its slots. The call then runs in rounds, each of which moves one
 * piece of every part. */
#include "collective/shm/sync.h"

enum { PIECE_BYTES = 64 << 10 };

void pipelined_stage_parts(const struct pipelined_call *call, size_t round) {
    const struct communicator *comm = call->comm;
    for (int owner = 0; owner < comm->base.size; owner++) {
        struct range piece = pipelined_piece(call, args_part(call->args, comm->base.size, owner), round);
        if (owner != comm->base.rank && piece.count > 0)
            shm_copy_in(call->comm, call->args, pipelined_slot(call, comm->base.rank, round, owner),
                        call->args->send + piece.start * call->element, piece.count * call->element);
    }
}

static bool peers_write_recv(const struct collective_args *args, int rank) {
    return args_reduces(args) && args_delivers_to(args, rank);
}

static void locate_buffers(struct pipelined_call *call) {
    const struct collective_args *args = call->args;
    const struct communicator *comm = call->comm;
    /* An all-to-all in place is always staged, or a peer would read what this rank is overwriting. */
    if (args->kind == CALL_ALLTOALL && args->send == args->recv) return;
    call->locations[0] =
        arena_locate(args->send, args_input_count(args, comm->base.size, comm->base.rank) * call->element);
    call->flags = call->locations[0].length ? SHM_SEND_SHARED : 0;
    if (!peers_write_recv(args, comm->base.rank)) return;
    if (args->recv == args->send) {
        if (call->flags) call->flags |= SHM_RECV_IS_SEND;
        return;
    }
    struct arena_location *recv = &call->locations[call->flags ? 1 : 0];
    *recv = arena_locate(args->recv, args->count * call->element);
    if (recv->length) call->flags |= SHM_RECV_SHARED;
}

static gsync_status find_buffers(const struct pipelined_call *call, int peer) {
    struct communicator *comm = call->comm;
    const struct control_line *line = control_line_of(comm, peer);
    const struct arena_location *location = line->locations;
    struct peer_mapping *peer_arenas = &comm->shm.peer_arenas[peer];
    char *send = NULL, *recv = NULL;
    if (line->flags & SHM_SEND_SHARED)
        TRY(peer_mapping_find(peer_arenas, location++,
                              args_input_count(call->args, comm->base.size, peer) * call->element, &send));
    if (line->flags & SHM_RECV_SHARED)
        TRY(peer_mapping_find(peer_arenas, location, call->args->count * call->element, &recv));
    comm->shm.buffers[peer] = (struct peer_buffers){send, line->flags & SHM_RECV_IS_SEND ? send : recv,
                                                    (line->flags >> SHM_SKEW_SHIFT) % CACHE_LINE};
    return GSYNC_OK;
}

/* Sets *slots_used if any rank's data passes through its slots. */
static gsync_status find_all_buffers(const struct pipelined_call *call, bool stages, bool *slots_used) {
    struct communicator *comm = call->comm;
    *slots_used = stages;
    comm->shm.busy = call->finds_busy;
    for (int peer = 0; peer < comm->base.size; peer++) {
        if (peer == comm->base.rank) continue;
        TRY(find_buffers(call, peer));
        comm->shm.busy |= control_line_of(comm, peer)->flags & SHM_HOST_BUSY;
        const struct peer_buffers *buffers = &comm->shm.buffers[peer];
        *slots_used |= (!buffers->send && args_input_count(call->args, comm->base.size, peer) > 0) ||
                       (!buffers->recv && peers_write_recv(call->args, peer));
    }
    return GSYNC_OK;
}

static gsync_status await_all(const struct pipelined_call *call, size_t rounds) {
    struct communicator *comm = call->comm;
    for (int peer = 0; peer < comm->base.size; peer++)
        if (peer != comm->base.rank) TRY(sync_await_rounds(comm, &call->args->signature, peer, rounds));
    return GSYNC_OK;
}

static gsync_status announce_buffers(const struct pipelined_call *call) {
    struct control_line *line = sync_prepare(call->comm);
    if (call->flags) line->locations[0] = call->locations[0];
    if (call->locations[1].length) line->locations[1] = call->locations[1];
    uint32_t skew = (uint32_t)call->comm->shm.buffers[call->comm->base.rank].skew << SHM_SKEW_SHIFT;
    return sync_all(call->comm, &call->args->signature,
                    call->flags | skew | (call->finds_busy ? SHM_HOST_BUSY : 0));
}

/* A rank that has finished round k - 1 has also staged round k, so one counter orders both. With three slots
 * it can stage round k + 1 and collect round k - 1 while slower peers work on round k. The rotation of slots
 * continues from call to call, so a rank that has nothing to collect can return while peers still read its
 * last slot. */
static gsync_status run_rounds(const struct pipelined_call *call, const struct shm_ops *ops) {
    struct communicator *comm = call->comm;
    const struct collective_args *args = call->args;
    bool stages =
        !(call->flags & SHM_SEND_SHARED) && args_input_count(args, comm->base.size, comm->base.rank) > 0;
    bool collects =
        peers_write_recv(args, comm->base.rank) && !(call->flags & (SHM_RECV_SHARED | SHM_RECV_IS_SEND));

    comm->shm.buffers[comm->base.rank] = (struct peer_buffers){args->send, args->recv, two_ranks_skew(call)};
    if (stages) ops->stage(call, 0);
    TRY(announce_buffers(call));
    if (two_ranks_peer_tried_eager(comm)) TRY(announce_buffers(call));
    bool uses_slots;
    TRY(find_all_buffers(call, stages || collects, &uses_slots));

    size_t fused_end = stages && (collects || !ops->collect) ? two_ranks_fused_end(call) : 0;

    for (size_t round = 0; round < call->rounds; round++) {
        bool last = round + 1 == call->rounds, fused = round > 0 && round < fused_end;
        if (stages && !last && !fused) ops->stage(call, round + 1);
        if (uses_slots && round > 0) TRY(await_all(call, round));
        TRY(sync_check_aborted(comm, &args->signature));
        (fused ? two_ranks_fused_round : ops->work)(call, round);
        if (uses_slots || last) sync_publish_rounds(comm, round + 1);
        if (collects && round > 0 && !fused) ops->collect(call, round - 1);
    }
    if (collects || call->flags) TRY(await_all(call, call->rounds));
    if (collects) ops->collect(call, call->rounds - 1);
    return sync_check_aborted(comm, &args->signature);
}

/* Another group's failure may have detached an allocation while peers were writing to it for this one. */
static gsync_status check_still_shared(const struct pipelined_call *call) {
    for (const struct arena_location *location = call->locations; location < call->locations + 2; location++)
        if (location->length && !arena_locate(location->address, 1).length)
            return FAIL(GSYNC_ERR_ABORTED,
                        "%s: another group failed while it used the same shared allocation",
                        call_name(&call->args->signature));
    return GSYNC_OK;
}

/* In a one-way call, the reader idles while the first piece is staged and the writer while the last is read.
 * Smaller pieces shorten both waits. On a busy host any round may cost a rank its core, which outweighs the
 * cache, so the pieces fill the slots. */
static size_t usual_piece_bytes(const struct pipelined_call *call, size_t part_bytes) {
    if (call->comm->shm.busy) return SHM_SLOT_BYTES;
    if (args_is_one_way(call->args))
        return min_size(max_size(part_bytes / 8, PIECE_BYTES / 8), 2 * PIECE_BYTES);
    return two_ranks_can_fuse(call) ? TWO_RANKS_PIECE_BYTES : PIECE_BYTES;
}

static void cut_into_rounds(struct pipelined_call *call) {
    const struct collective_args *args = call->args;
    const struct communicator *comm = call->comm;
    size_t part = args_input_has_parts(args) ? args_part_length(args, comm->base.size) : args->count;
    size_t room = args_input_has_parts(args) ? SHM_SLOT_BYTES / comm->base.size : SHM_SLOT_BYTES;
    size_t bytes = min_size(comm->base.config.chunk_bytes ? comm->base.config.chunk_bytes
                                                          : usual_piece_bytes(call, part * call->element),
                            room);
    bytes = round_up(min_size(max_size(bytes & -(size_t)CACHE_LINE, 1), part * call->element), CACHE_LINE);
    call->piece = bytes >> __builtin_ctzl(call->element);
    call->rounds = part <= call->piece ? 1 : divide_up(part, call->piece);
}

gsync_status pipelined_run(struct communicator *comm, const struct collective_args *args,
                           const struct shm_ops *ops) {
    struct pipelined_call call = {.comm = comm, .args = args, .element = dtype_size(args->dtype)};
    call.swaps = !args_reduces(args) || args->kind == CALL_REDUCE_SCATTER;
    uint64_t detachments = arena_detachments();
    locate_buffers(&call);
    if (two_ranks_try_eager(&call)) {
        bool finished;
        TRY(eager_try_allreduce(comm, args, &finished));
        if (finished) return GSYNC_OK;
    }
    call.finds_busy = backoff_host_is_busy();
    cut_into_rounds(&call);
    gsync_status status = run_rounds(&call, ops);
    if (status == GSYNC_OK && arena_detachments() != detachments) status = check_still_shared(&call);
    if (status != GSYNC_OK) return sync_fail(comm, &call, status);
    for (size_t round = 0; call.swaps && round < call.rounds % (2 * SHM_SLOTS); round++)
        comm->shm.slots_swapped ^= 1U << (comm->shm.rounds_done + round) % SHM_SLOTS;
    comm->shm.rounds_done += call.rounds;
    return GSYNC_OK;
}
