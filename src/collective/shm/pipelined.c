/* Calls too large for the posts: in rounds, each of which moves a piece of every part. */
#include "collective/shm/sync.h"

enum {
    PIECE_BYTES = 64 << 10,
    FUSED_PIECE_BYTES = 32 << 10, /* all the arrays of a fused round must stay in the cache */
    OFFERED_BYTES = 24 << 10      /* up to here, two ranks save more by one hand-off than by half the sums */
};

void pipelined_stage_parts(const struct pipelined_call *call, size_t round) {
    const struct direct *direct = call->direct;
    for (int owner = 0; owner < direct->size; owner++) {
        struct range piece = pipelined_piece(call, args_part(call->args, direct->size, owner), round);
        if (owner != direct->rank && piece.count > 0)
            shm_copy_in(call->direct, call->args, pipelined_slot(call, direct->rank, round, owner),
                        call->args->send + piece.start * call->element, piece.count * call->element);
    }
}

static bool peers_write_recv(const struct collective_args *args, int rank) {
    return args_reduces(args) && args_delivers_to(args, rank);
}

static void locate_buffers(struct pipelined_call *call) {
    const struct collective_args *args = call->args;
    const struct direct *direct = call->direct;
    /* A peer would read what this rank is overwriting. */
    if (args->kind == CALL_ALLTOALL && args->send == args->recv) return;
    call->locations[0] =
        arena_locate(args->send, args_input_count(args, direct->size, direct->rank) * call->element);
    call->flags = call->locations[0].length ? SHM_SEND_SHARED : 0;
    if (!peers_write_recv(args, direct->rank)) return;
    if (args->recv == args->send) {
        if (call->flags) call->flags |= SHM_RECV_IS_SEND;
        return;
    }
    struct arena_location *recv = &call->locations[call->flags ? 1 : 0];
    *recv = arena_locate(args->recv, args->count * call->element);
    if (recv->length) call->flags |= SHM_RECV_SHARED;
}

static gsync_status find_buffers(const struct pipelined_call *call, int peer) {
    struct direct *direct = call->direct;
    const struct control_line *line = control_line_of(direct, peer);
    const struct arena_location *location = line->locations;
    struct peer_mapping *peer_arenas = &direct->team->segment.peer_arenas[peer];
    char *send = NULL, *recv = NULL;
    if (line->flags & SHM_SEND_SHARED)
        TRY(peer_mapping_find(peer_arenas, location++,
                              args_input_count(call->args, direct->size, peer) * call->element, &send));
    if (line->flags & SHM_RECV_SHARED)
        TRY(peer_mapping_find(peer_arenas, location, call->args->count * call->element, &recv));
    direct->buffers[peer] = (struct peer_buffers){send, line->flags & SHM_RECV_IS_SEND ? send : recv};
    return GSYNC_OK;
}

/* Sets *slots_used if any rank's data passes through its slots. */
static gsync_status find_all_buffers(const struct pipelined_call *call, bool stages, bool *slots_used) {
    struct direct *direct = call->direct;
    *slots_used = stages;
    for (int peer = 0; peer < direct->size; peer++) {
        if (peer == direct->rank) continue;
        TRY(find_buffers(call, peer));
        const struct peer_buffers *buffers = &direct->buffers[peer];
        *slots_used |= (!buffers->send && args_input_count(call->args, direct->size, peer) > 0) ||
                       (!buffers->recv && peers_write_recv(call->args, peer));
    }
    direct->buffers[direct->rank] = (struct peer_buffers){call->args->send, call->args->recv};
    return GSYNC_OK;
}

static gsync_status await_all(const struct pipelined_call *call, size_t rounds) {
    struct direct *direct = call->direct;
    for (int peer = 0; peer < direct->size; peer++)
        if (peer != direct->rank) TRY(sync_await_rounds(direct, &call->args->signature, peer, rounds));
    return GSYNC_OK;
}

static gsync_status announce_buffers(const struct pipelined_call *call) {
    struct control_line *line = sync_prepare(call->direct);
    if (call->flags) line->locations[0] = call->locations[0];
    if (call->locations[1].length) line->locations[1] = call->locations[1];
    return sync_all(call->direct, &call->args->signature, call->flags);
}

static bool can_fuse(const struct pipelined_call *call) {
    return call->direct->size == 2 &&
           (call->args->kind == CALL_ALLREDUCE || call->args->kind == CALL_ALLGATHER);
}

/* The rounds from 1 to below this are fused. Where lines are claimed, separate loops are faster. */
static size_t fused_rounds_end(const struct pipelined_call *call) {
    if (!can_fuse(call) || cache_kind == CACHE_SHARING) return 0;
    size_t whole =
        min_size(args_part(call->args, 2, 0).count, args_part(call->args, 2, 1).count) / call->piece;
    return whole > 0 ? whole - 1 : 0;
}

/* Having finished round k - 1, a rank has also staged round k, so one counter orders both. Three slots
 * let it stage round k + 1 and collect round k - 1 while slower peers work. They go on turning from call
 * to call, so a rank that has nothing to collect can leave while peers still read its last slot. */
static gsync_status run_rounds(const struct pipelined_call *call, const struct shm_ops *ops) {
    struct direct *direct = call->direct;
    const struct collective_args *args = call->args;
    bool stages = !(call->flags & SHM_SEND_SHARED) && args_input_count(args, direct->size, direct->rank) > 0;
    bool collects =
        peers_write_recv(args, direct->rank) && !(call->flags & (SHM_RECV_SHARED | SHM_RECV_IS_SEND));

    if (stages) ops->stage(call, 0);
    TRY(announce_buffers(call));
    if (direct->size == 2 && control_line_of(direct, !direct->rank)->flags & SHM_TRIED_EAGER)
        TRY(announce_buffers(call));
    bool uses_slots;
    TRY(find_all_buffers(call, stages || collects, &uses_slots));

    size_t fused_end = stages && (collects || !ops->collect) ? fused_rounds_end(call) : 0;

    for (size_t round = 0; round < call->rounds; round++) {
        bool last = round + 1 == call->rounds, fused = round > 0 && round < fused_end;
        if (stages && !last && !fused) ops->stage(call, round + 1);
        if (uses_slots && round > 0) TRY(await_all(call, round));
        TRY(sync_check_aborted(direct, &args->signature));
        (fused ? ops->fused : ops->work)(call, round);
        if (uses_slots || last) sync_publish_rounds(direct, round + 1);
        if (collects && round > 0 && !fused) ops->collect(call, round - 1);
    }
    if (collects || call->flags) TRY(await_all(call, call->rounds));
    if (collects) ops->collect(call, call->rounds - 1);
    return sync_check_aborted(direct, &args->signature);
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

/* A taker idles while the first piece is staged, and a giver while the last is read, so one way is cut finer.
 */
static size_t usual_piece_bytes(const struct pipelined_call *call, size_t part_bytes) {
    if (args_is_one_way(call->args))
        return min_size(max_size(part_bytes / 8, PIECE_BYTES / 8), 2 * PIECE_BYTES);
    return can_fuse(call) ? FUSED_PIECE_BYTES : PIECE_BYTES;
}

static void cut_into_rounds(struct pipelined_call *call) {
    const struct collective_args *args = call->args;
    const struct team *team = call->direct->team;
    size_t part = args_input_has_parts(args) ? args_part_length(args, team->size) : args->count;
    size_t room = args_input_has_parts(args) ? SHM_SLOT_BYTES / team->size : SHM_SLOT_BYTES;
    size_t bytes = min_size(team->config.chunk_bytes ? team->config.chunk_bytes
                                                     : usual_piece_bytes(call, part * call->element),
                            room);
    bytes = round_up(min_size(max_size(bytes & -(size_t)CACHE_LINE, 1), part * call->element), CACHE_LINE);
    call->piece = bytes >> __builtin_ctzl(call->element);
    call->rounds = part <= call->piece ? 1 : divide_up(part, call->piece);
}

gsync_status pipelined_run(struct direct *direct, const struct collective_args *args,
                           const struct shm_ops *ops) {
    struct pipelined_call call = {.direct = direct, .args = args, .element = dtype_size(args->dtype)};
    call.swaps = !args_reduces(args) || args->kind == CALL_REDUCE_SCATTER;
    uint64_t detachments = arena_detachments();
    locate_buffers(&call);
    if (!call.flags && direct->size == 2 && args->kind == CALL_ALLREDUCE &&
        args->count * call.element <= shm_within_chunk(direct, OFFERED_BYTES)) {
        bool finished;
        TRY(eager_try_allreduce(direct, args, &finished));
        if (finished) return GSYNC_OK;
    }
    cut_into_rounds(&call);
    gsync_status status = run_rounds(&call, ops);
    if (status == GSYNC_OK && arena_detachments() != detachments) status = check_still_shared(&call);
    if (status != GSYNC_OK) return sync_fail(direct, &call, status);
    for (size_t round = 0; call.swaps && round < call.rounds % (2 * SHM_SLOTS); round++)
        direct->slots_swapped ^= 1U << (direct->rounds_done + round) % SHM_SLOTS;
    direct->rounds_done += call.rounds;
    return GSYNC_OK;
}
