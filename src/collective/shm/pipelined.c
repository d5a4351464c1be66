/* Calls too large for the posts: in rounds, each of which moves a piece of every part. */
#include "collective/shm/sync.h"

enum {
    PIECE_BYTES = 64 << 10,
    FUSED_PIECE_BYTES = 32 << 10, /* all the arrays of a fused round must stay in the cache */
    OFFERED_BYTES = 24 << 10      /* up to here, two ranks save more by one hand-off than by half the sums */
};

void pass_stage_parts(const struct pass *pass, size_t round) {
    const struct direct *direct = pass->direct;
    for (int owner = 0; owner < direct->size; owner++) {
        struct range piece = pass_piece(pass, task_part(pass->task, direct->size, owner), round);
        if (owner != direct->rank && piece.count > 0)
            put_out(pass->direct, pass->task, pass_slot(pass, direct->rank, round, owner),
                    pass->task->send + piece.start * pass->element, piece.count * pass->element);
    }
}

static bool peers_write_recv(const struct task *task, int rank) {
    return task_reduces(task) && task_delivers_to(task, rank);
}

static void expose(struct pass *pass) {
    const struct task *task = pass->task;
    const struct direct *direct = pass->direct;
    /* A peer would read what this rank is overwriting. */
    if (task->kind == CALL_ALLTOALL && task->send == task->recv) return;
    pass->exposures[0] =
        arena_expose(task->send, input_count(task, direct->size, direct->rank) * pass->element);
    pass->flags = pass->exposures[0].length ? SEND_EXPOSED : 0;
    if (!peers_write_recv(task, direct->rank)) return;
    if (task->recv == task->send) {
        if (pass->flags) pass->flags |= RECV_IS_SEND;
        return;
    }
    struct exposure *recv = &pass->exposures[pass->flags ? 1 : 0];
    *recv = arena_expose(task->recv, task->count * pass->element);
    if (recv->length) pass->flags |= RECV_EXPOSED;
}

static gsync_status find_buffers(const struct pass *pass, int peer) {
    struct direct *direct = pass->direct;
    const struct post *post = post_of(direct, peer);
    const struct exposure *exposure = post->exposures;
    struct peer_mapping *windows = &direct->team->segment.windows[peer];
    char *send = NULL, *recv = NULL;
    if (post->flags & SEND_EXPOSED)
        TRY(peer_mapping_find(windows, exposure++,
                              input_count(pass->task, direct->size, peer) * pass->element, &send));
    if (post->flags & RECV_EXPOSED)
        TRY(peer_mapping_find(windows, exposure, pass->task->count * pass->element, &recv));
    direct->views[peer] = (struct view){send, post->flags & RECV_IS_SEND ? send : recv};
    return GSYNC_OK;
}

/* Sets *slots_used if any rank's data passes through its slots. */
static gsync_status find_all_buffers(const struct pass *pass, bool stages, bool *slots_used) {
    struct direct *direct = pass->direct;
    *slots_used = stages;
    for (int peer = 0; peer < direct->size; peer++) {
        if (peer == direct->rank) continue;
        TRY(find_buffers(pass, peer));
        const struct view *view = &direct->views[peer];
        *slots_used |= (!view->send && input_count(pass->task, direct->size, peer) > 0) ||
                       (!view->recv && peers_write_recv(pass->task, peer));
    }
    direct->views[direct->rank] = (struct view){pass->task->send, pass->task->recv};
    return GSYNC_OK;
}

static gsync_status await_all(const struct pass *pass, size_t rounds) {
    struct direct *direct = pass->direct;
    for (int peer = 0; peer < direct->size; peer++)
        if (peer != direct->rank) TRY(meet_await(direct, &pass->task->id, peer, rounds));
    return GSYNC_OK;
}

static gsync_status post_buffers(const struct pass *pass) {
    struct post *post = meet_prepare(pass->direct);
    if (pass->flags) post->exposures[0] = pass->exposures[0];
    if (pass->exposures[1].length) post->exposures[1] = pass->exposures[1];
    return meet(pass->direct, &pass->task->id, pass->flags);
}

static bool can_fuse(const struct pass *pass) {
    return pass->direct->size == 2 &&
           (pass->task->kind == CALL_ALLREDUCE || pass->task->kind == CALL_ALLGATHER);
}

/* The rounds from 1 to below this are fused. Where lines are claimed, separate loops are faster. */
static size_t fused_rounds_end(const struct pass *pass) {
    if (!can_fuse(pass) || cache_kind == CACHE_SHARING) return 0;
    size_t whole =
        min_size(task_part(pass->task, 2, 0).count, task_part(pass->task, 2, 1).count) / pass->piece;
    return whole > 0 ? whole - 1 : 0;
}

/* Having finished round k - 1, a rank has also staged round k, so one counter orders both. Three slots
 * let it stage round k + 1 and collect round k - 1 while slower peers work. They go on turning from call
 * to call, so a rank that has nothing to collect can leave while peers still read its last slot. */
static gsync_status run_rounds(const struct pass *pass, const struct movement *movement) {
    struct direct *direct = pass->direct;
    const struct task *task = pass->task;
    bool stages = !(pass->flags & SEND_EXPOSED) && input_count(task, direct->size, direct->rank) > 0;
    bool collects = peers_write_recv(task, direct->rank) && !(pass->flags & (RECV_EXPOSED | RECV_IS_SEND));

    if (stages) movement->stage(pass, 0);
    TRY(post_buffers(pass));
    if (direct->size == 2 && post_of(direct, !direct->rank)->flags & TRAY_OFFERED) TRY(post_buffers(pass));
    bool in_step;
    TRY(find_all_buffers(pass, stages || collects, &in_step));

    size_t fused_end = stages && (collects || !movement->collect) ? fused_rounds_end(pass) : 0;

    for (size_t round = 0; round < pass->rounds; round++) {
        bool last = round + 1 == pass->rounds, fused = round > 0 && round < fused_end;
        if (stages && !last && !fused) movement->stage(pass, round + 1);
        if (in_step && round > 0) TRY(await_all(pass, round));
        TRY(meet_confirm(direct, &task->id));
        (fused ? movement->fused : movement->work)(pass, round);
        if (in_step || last) meet_publish(direct, round + 1);
        if (collects && round > 0 && !fused) movement->collect(pass, round - 1);
    }
    if (collects || pass->flags) TRY(await_all(pass, pass->rounds));
    if (collects) movement->collect(pass, pass->rounds - 1);
    return meet_confirm(direct, &task->id);
}

/* Another group's failure may have detached an allocation while peers were writing to it for this one. */
static gsync_status check_still_shared(const struct pass *pass) {
    for (const struct exposure *exposure = pass->exposures; exposure < pass->exposures + 2; exposure++)
        if (exposure->length && !arena_expose(exposure->address, 1).length)
            return FAIL(GSYNC_ERR_ABORTED,
                        "%s: another group failed while it used the same shared allocation",
                        call_name(&pass->task->id));
    return GSYNC_OK;
}

/* A taker idles while the first piece is staged, and a giver while the last is read, so one way is cut finer.
 */
static size_t usual_piece_bytes(const struct pass *pass, size_t part_bytes) {
    if (is_one_way(pass->task)) return min_size(max_size(part_bytes / 8, PIECE_BYTES / 8), 2 * PIECE_BYTES);
    return can_fuse(pass) ? FUSED_PIECE_BYTES : PIECE_BYTES;
}

static void cut_into_rounds(struct pass *pass) {
    const struct task *task = pass->task;
    const struct team *team = pass->direct->team;
    size_t part = is_dealt_out(task) ? task_part_length(task, team->size) : task->count;
    size_t room = is_dealt_out(task) ? SLOT_BYTES / team->size : SLOT_BYTES;
    size_t bytes = min_size(team->config.chunk_bytes ? team->config.chunk_bytes
                                                     : usual_piece_bytes(pass, part * pass->element),
                            room);
    bytes = round_up(min_size(max_size(bytes & -(size_t)CACHE_LINE, 1), part * pass->element), CACHE_LINE);
    pass->piece = bytes >> __builtin_ctzl(pass->element);
    pass->rounds = part <= pass->piece ? 1 : divide_up(part, pass->piece);
}

gsync_status run_in_rounds(struct direct *direct, const struct task *task, const struct movement *movement) {
    struct pass pass = {.direct = direct, .task = task, .element = dtype_size(task->dtype)};
    pass.swaps = !task_reduces(task) || task->kind == CALL_REDUCE_SCATTER;
    uint64_t detachments = arena_detachments();
    expose(&pass);
    if (!pass.flags && direct->size == 2 && task->kind == CALL_ALLREDUCE &&
        task->count * pass.element <= within_chunk(direct, OFFERED_BYTES)) {
        bool finished;
        TRY(offer_tray(direct, task, &finished));
        if (finished) return GSYNC_OK;
    }
    cut_into_rounds(&pass);
    gsync_status status = run_rounds(&pass, movement);
    if (status == GSYNC_OK && arena_detachments() != detachments) status = check_still_shared(&pass);
    if (status != GSYNC_OK) return meet_fail(direct, &pass, status);
    for (size_t round = 0; pass.swaps && round < pass.rounds % (2 * SLOTS); round++)
        direct->slots_swapped ^= 1U << (direct->tick + round) % SLOTS;
    direct->tick += pass.rounds;
    return GSYNC_OK;
}
