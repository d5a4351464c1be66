/* Turns a ladder into the plan of one block. */
#include "collective/schedule/reduction_tree.h"

struct climb {
    const struct ladder *ladder;
    const struct task *task;
    int rank;
    struct range block;
    struct plan *plan;
    bool summed; /* this rank holds a partial sum, no longer its own input */
};

static int descent_height(const struct ladder *ladder) {
    return ladder->kind == LADDER_DOUBLING ? ladder->drop_height : ladder->height;
}

int ladder_rounds(const struct ladder *ladder, enum call_kind kind) {
    return ladder->height + (kind == CALL_REDUCE ? 1 : descent_height(ladder));
}

/* Partial sums lie in the output where they can: not if they are wider, nor if only the root has one. */
static bool sums_in_output(const struct task *task) {
    return task->kind == CALL_ALLREDUCE && !dtype_is_half(task->dtype);
}

size_t ladder_inbox_bytes(const struct task *task, size_t count) {
    return count * dtype_size(dtype_wide(task->dtype));
}

size_t ladder_work_bytes(const struct task *task, size_t count) {
    if (sums_in_output(task)) return 0;
    return ladder_inbox_bytes(task, count) +
           (task->kind == CALL_REDUCE ? count * dtype_size(task->dtype) : 0);
}

static struct range share(const struct climb *climb, int index, int holders) {
    if (climb->ladder->kind != LADDER_HALVING) return climb->block;
    int shift = __builtin_ctz(holders);
    size_t start = climb->block.count * index >> shift, end = climb->block.count * (index + 1) >> shift;
    return (struct range){climb->block.start + start, end - start};
}

static struct span in_work(const struct climb *climb, struct range range, bool wide) {
    return plan_span(climb->plan, SPACE_WORK, (struct range){range.start - climb->block.start, range.count},
                     wide);
}

static struct span partial(const struct climb *climb, struct range range) {
    return sums_in_output(climb->task) ? in_recv(climb->plan, range) : in_work(climb, range, true);
}

static struct span held(const struct climb *climb, struct range range) {
    return climb->summed ? partial(climb, range) : in_send(climb->plan, range);
}

static struct span result(const struct climb *climb, struct range range) {
    if (climb->task->kind == CALL_ALLREDUCE || climb->rank == climb->task->root)
        return in_recv(climb->plan, range);
    struct span span = in_work(climb, range, false);
    span.offset += ladder_inbox_bytes(climb->task, climb->block.count);
    return span;
}

static struct range kept_at(const struct climb *climb, const struct rung *rung) {
    if (rung->kind == RUNG_SWAP) return share(climb, 2 * rung->index + !rung->left, 2 * rung->holders);
    return share(climb, rung->index, rung->holders);
}

static struct range swapped_at(const struct climb *climb, const struct rung *rung) {
    return share(climb, 2 * rung->index + rung->left, 2 * rung->holders);
}

static struct range given_at(const struct climb *climb, const struct rung *rung, int taker) {
    return share(climb, rung->index * rung->fan + taker, rung->holders * rung->fan);
}

static void step_up(struct climb *climb, const struct rung *rung) {
    struct plan *plan = climb->plan;
    plan_round(plan, rung->round);
    if (rung->kind == RUNG_GIVE) {
        for (int i = 0; i < rung->fan; i++)
            plan_send(plan, climb->ladder->takers[i], held(climb, given_at(climb, rung, i)));
        return;
    }
    if (rung->kind == RUNG_SWAP) plan_send(plan, rung->peer, held(climb, swapped_at(climb, rung)));
    struct range kept = kept_at(climb, rung);
    struct span mine = held(climb, kept),
                theirs = plan_receive(plan, rung->peer, kept.count, !rung->theirs_is_raw);
    plan_operand(plan, rung->left ? mine : theirs);
    plan_operand(plan, rung->left ? theirs : mine);
    bool top = rung->round == climb->ladder->height - 1;
    plan_reduce(plan, top ? result(climb, kept) : partial(climb, kept), top);
    climb->summed = true;
}

/* Where each holder has the whole result, nobody swaps, and a giver needs it from one taker only. */
static void step_down(const struct climb *climb, const struct rung *rung) {
    struct plan *plan = climb->plan;
    const struct ladder *ladder = climb->ladder;
    bool whole = ladder->kind != LADDER_HALVING;
    if (whole && (rung->kind == RUNG_SWAP || (rung->kind == RUNG_TAKE && rung->index % rung->fan != 0)))
        return;
    plan_round(plan, ladder->height + descent_height(ladder) - 1 - rung->round);
    if (rung->kind == RUNG_GIVE) {
        for (int i = 0; i < (whole ? 1 : rung->fan); i++)
            plan_recv(plan, ladder->takers[i], in_recv(plan, given_at(climb, rung, i)));
        return;
    }
    plan_send(plan, rung->peer, in_recv(plan, kept_at(climb, rung)));
    if (rung->kind == RUNG_SWAP) plan_recv(plan, rung->peer, in_recv(plan, swapped_at(climb, rung)));
}

static void deliver_to_root(const struct climb *climb) {
    const struct ladder *ladder = climb->ladder;
    int root = climb->task->root;
    plan_round(climb->plan, ladder->height);
    for (int i = 0; i < ladder->holder_count; i++) {
        int holder = ladder->holders[i];
        if (holder == root || (climb->rank != root && climb->rank != holder)) continue;
        struct span span = result(climb, share(climb, i, ladder->holder_count));
        if (climb->rank == root) plan_recv(climb->plan, holder, span);
        else plan_send(climb->plan, root, span);
    }
}

void ladder_plan(const struct ladder *ladder, const struct task *task, int rank, struct range block,
                 struct plan *plan) {
    struct climb climb = {ladder, task, rank, block, plan, false};
    for (int i = 0; i < ladder->rung_count; i++) step_up(&climb, &ladder->rungs[i]);
    if (task->kind == CALL_REDUCE) deliver_to_root(&climb);
    else
        for (int i = ladder->rung_count; i-- > 0;) step_down(&climb, &ladder->rungs[i]);
}
