#include "collective/schedule/plan.h"

#include "base/array.h"

void plan_reset(struct block_plan *plan, gsync_dtype dtype) {
    *plan = (struct block_plan){.steps = plan->steps, .capacity = plan->capacity, .dtype = dtype};
}

void plan_destroy(struct block_plan *plan) { free(plan->steps); }

void plan_round(struct block_plan *plan, int round) {
    if (round != plan->round) plan->inbox_used = 0;
    plan->round = round;
}

void plan_add(struct block_plan *plan, enum plan_step_kind kind, int peer, struct plan_span span) {
    if (ARRAY_RESERVE(plan->steps, plan->capacity, plan->count + 1))
        plan->steps[plan->count++] = (struct plan_step){kind, plan->round, peer, span};
    else plan->out_of_memory = true;
}

void plan_copy(struct block_plan *plan, struct plan_span from, struct plan_span to) {
    plan_operand(plan, from);
    plan_add(plan, STEP_COPY, -1, to);
}

struct plan_span plan_receive(struct block_plan *plan, int peer, size_t count, bool wide) {
    struct plan_span span = plan_span(plan, SPAN_IN_INBOX, (struct range){0, count}, wide);
    span.offset = plan->inbox_used;
    /* Narrow and wide operands share the inbox, so each is aligned for the wide type. */
    size_t alignment = dtype_size(dtype_wide(plan->dtype));
    plan->inbox_used += (span.bytes + alignment - 1) & -alignment;
    plan_recv(plan, peer, span);
    return span;
}
