#include <stdlib.h>

#include "base/copy.h"
#include "collective/direct/pass.h"

enum {
    PIECE_BYTES = 64 << 10,
    /* Past this, in all that a rank reads, sharing out the sums is worth a second hand-off. */
    POSTED_SUM_BYTES = 4 << 10,
    POSTED_COPY_BYTES = 8 << 10
};

gsync_status direct_create(struct team *team, struct direct **direct) {
    struct direct *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("a group");
    *made = (struct direct){.team = team,
                            .memory = team->segment.memory,
                            .rank = team->rank,
                            .size = team->size,
                            .views = calloc(team->size, sizeof *made->views),
                            .inputs = calloc(team->size, sizeof *made->inputs),
                            .outputs = calloc(team->size, sizeof *made->outputs)};
    if (made->views && made->inputs && made->outputs) {
        *direct = made;
        return GSYNC_OK;
    }
    direct_destroy(made);
    return FAIL_MEMORY("a group");
}

void direct_destroy(struct direct *direct) {
    if (!direct) return;
    free(direct->views);
    free(direct->inputs);
    free(direct->outputs);
    free(direct);
}

/* Whether an input holds a part for each rank, rather than the same for all. */
static bool is_dealt_out(const struct task *task) {
    return task_reduces(task) || task->kind == CALL_SCATTER || task->kind == CALL_ALLTOALL;
}

static size_t longest_input(const struct task *task, int size) {
    if (task_is_whole(task) || !is_dealt_out(task)) return task->count;
    return task->starts ? task->starts[size] : task->count * size;
}

/* Elements of the input of `rank` that others may need. */
static size_t input_count(const struct task *task, int size, int rank) {
    switch (task->kind) {
    case CALL_BROADCAST:
    case CALL_SCATTER: return rank == task->root ? longest_input(task, size) : 0;
    case CALL_GATHER: return rank == task->root ? 0 : task_part(task, size, rank).count;
    case CALL_ALLGATHER: return task_part(task, size, rank).count;
    default: return longest_input(task, size);
    }
}

static size_t elements_passed_on(const struct task *task, int size, int rank, bool posted) {
    size_t input = input_count(task, size, rank), own = task_part(task, size, rank).count;
    switch (task->kind) {
    case CALL_ALLREDUCE: return posted ? input * (size - 1) : input + own * (size - 2);
    case CALL_REDUCE: return rank != task->root ? input : posted ? 0 : input - own;
    case CALL_GATHER: return input;
    default: return is_dealt_out(task) ? input - min_size(own, input) : input * (size - 1);
    }
}

/* Whether ranks only give or only take, so that no lines come back to a giver in exchange. */
static bool is_one_way(const struct task *task) {
    return task->kind == CALL_BROADCAST || task->kind == CALL_SCATTER || task->kind == CALL_GATHER;
}

void put_out(struct direct *direct, const struct task *task, void *to, const void *from, size_t bytes) {
    if (is_one_way(task) && bytes > TINY_BYTES) copy_bytes_away(to, from, bytes, &direct->distance);
    else copy_bytes(to, from, bytes);
}

static char *payload_of(const struct direct *direct, int rank, bool in_tray) {
    if (!in_tray) return post_of(direct, rank)->payload;
    return desk_of(direct, rank, direct->trays_used / 2)->trays[direct->trays_used % 2];
}

static gsync_status run_in_posts(struct direct *direct, const struct task *task,
                                 const struct movement *movement, size_t longest_bytes) {
    size_t bytes = input_count(task, direct->size, direct->rank) * dtype_size(task->dtype);
    bool in_tray = longest_bytes > TINY_BYTES;
    meet_prepare(direct);
    direct->trays_used += in_tray;
    if (bytes > 0) put_out(direct, task, payload_of(direct, direct->rank, in_tray), task->send, bytes);
    TRY(meet(direct, &task->id, 0));
    if (longest_bytes == 0) return GSYNC_OK;
    for (int rank = 0; rank < direct->size; rank++)
        direct->views[rank].send = payload_of(direct, rank, in_tray);
    /* An all-to-all in place overwrites its input, but never the part that it keeps. */
    direct->views[direct->rank].send = task->send;
    movement->from_posts(direct, task);
    return GSYNC_OK;
}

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
    struct windows *windows = &direct->team->segment.windows[peer];
    char *send = NULL, *recv = NULL;
    if (post->flags & SEND_EXPOSED)
        TRY(windows_find(windows, exposure++, input_count(pass->task, direct->size, peer) * pass->element,
                         &send));
    if (post->flags & RECV_EXPOSED)
        TRY(windows_find(windows, exposure, pass->task->count * pass->element, &recv));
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

/* Having finished round k - 1, a rank has also staged round k, so one counter orders both. Three slots
 * let it stage round k + 1 and collect round k - 1 while slower peers work. They go on turning from call
 * to call, so a rank that has nothing to collect can leave while peers still read its last slot. */
static gsync_status run_rounds(const struct pass *pass, const struct movement *movement) {
    struct direct *direct = pass->direct;
    const struct task *task = pass->task;
    bool stages = !(pass->flags & SEND_EXPOSED) && input_count(task, direct->size, direct->rank) > 0;
    bool collects = peers_write_recv(task, direct->rank) && !(pass->flags & (RECV_EXPOSED | RECV_IS_SEND));

    struct post *post = meet_prepare(direct);
    if (stages) movement->stage(pass, 0);
    if (pass->flags) post->exposures[0] = pass->exposures[0];
    if (pass->exposures[1].length) post->exposures[1] = pass->exposures[1];
    TRY(meet(direct, &task->id, pass->flags));
    bool in_step;
    TRY(find_all_buffers(pass, stages || collects, &in_step));

    for (size_t round = 0; round < pass->rounds; round++) {
        bool last = round + 1 == pass->rounds;
        if (stages && !last) movement->stage(pass, round + 1);
        if (in_step && round > 0) TRY(await_all(pass, round));
        TRY(meet_confirm(direct, &task->id));
        movement->work(pass, round);
        if (in_step || last) meet_publish(direct, round + 1);
        if (collects && round > 0) movement->collect(pass, round - 1);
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
static size_t usual_piece_bytes(const struct task *task, size_t part_bytes) {
    return is_one_way(task) ? min_size(max_size(part_bytes / 8, PIECE_BYTES / 8), 2 * PIECE_BYTES)
                            : PIECE_BYTES;
}

static void cut_into_rounds(struct pass *pass) {
    const struct task *task = pass->task;
    const struct team *team = pass->direct->team;
    size_t part = is_dealt_out(task) ? task_part_length(task, team->size) : task->count;
    size_t room = is_dealt_out(task) ? SLOT_BYTES / team->size : SLOT_BYTES;
    size_t bytes = min_size(team->config.chunk_bytes ? team->config.chunk_bytes
                                                     : usual_piece_bytes(task, part * pass->element),
                            room);
    bytes = round_up(min_size(max_size(bytes & -(size_t)CACHE_LINE, 1), part * pass->element), CACHE_LINE);
    pass->piece = bytes >> __builtin_ctzl(pass->element);
    pass->rounds = part <= pass->piece ? 1 : divide_up(part, pass->piece);
}

static gsync_status fail(struct direct *direct, const struct pass *pass, gsync_status status) {
    watch_fail(direct->team->watch, status);
    meet_retreat(direct, pass);
    return watch_error(direct->team->watch);
}

static gsync_status run_in_rounds(struct direct *direct, const struct task *task,
                                  const struct movement *movement) {
    struct pass pass = {.direct = direct, .task = task, .element = dtype_size(task->dtype)};
    pass.swaps = !task_reduces(task) || task->kind == CALL_REDUCE_SCATTER;
    cut_into_rounds(&pass);
    uint64_t detachments = arena_detachments();
    expose(&pass);
    gsync_status status = run_rounds(&pass, movement);
    if (status == GSYNC_OK && arena_detachments() != detachments) status = check_still_shared(&pass);
    if (status != GSYNC_OK) return fail(direct, &pass, status);
    for (size_t round = 0; pass.swaps && round < pass.rounds % (2 * SLOTS); round++)
        direct->slots_swapped ^= 1U << (direct->tick + round) % SLOTS;
    direct->tick += pass.rounds;
    return GSYNC_OK;
}

static bool fits_in_posts(const struct direct *direct, const struct task *task, size_t bytes) {
    size_t chunk = direct->team->config.chunk_bytes;
    if (chunk && bytes > chunk) return false;
    return bytes <= (task_reduces(task) ? POSTED_SUM_BYTES : POSTED_COPY_BYTES);
}

gsync_status direct_run(struct direct *direct, const struct task *task) {
    if (task->kind == CALL_BARRIER) return direct_check(direct, &task->id);
    const struct movement *movement = task_reduces(task) ? &REDUCING : &COPYING;
    size_t element = dtype_size(task->dtype), longest = longest_input(task, direct->size) * element;
    bool posted = fits_in_posts(direct, task, longest);
    if (posted) {
        gsync_status status = run_in_posts(direct, task, movement, longest);
        if (status != GSYNC_OK) return fail(direct, NULL, status);
    } else {
        TRY(run_in_rounds(direct, task, movement));
    }
    tally(&direct->team->sent_bytes, elements_passed_on(task, direct->size, direct->rank, posted) * element);
    return GSYNC_OK;
}

gsync_status direct_check(struct direct *direct, const struct call_id *call) {
    meet_prepare(direct);
    gsync_status status = meet(direct, call, 0);
    return status == GSYNC_OK ? status : fail(direct, NULL, status);
}
