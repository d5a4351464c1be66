#include "collective/schedule/plan.h"

#include "base/array.h"

void plan_reset(struct plan *plan, gsync_dtype dtype) {
    *plan = (struct plan){.steps = plan->steps, .capacity = plan->capacity, .dtype = dtype};
}

void plan_destroy(struct plan *plan) {
    free(plan->steps);
    *plan = (struct plan){0};
}

void plan_round(struct plan *plan, int round) {
    if (round != plan->round) plan->inbox_used = 0;
    plan->round = round;
}

void plan_add(struct plan *plan, enum step_kind kind, int peer, struct span span) {
    if (ARRAY_RESERVE(plan->steps, plan->capacity, plan->count + 1))
        plan->steps[plan->count++] = (struct step){kind, plan->round, peer, span};
    else plan->overflowed = true;
}

void plan_copy(struct plan *plan, struct span from, struct span to) {
    plan_operand(plan, from);
    plan_add(plan, STEP_COPY, -1, to);
}

struct span plan_receive(struct plan *plan, int peer, size_t count, bool wide) {
    struct span span = plan_span(plan, SPACE_INBOX, (struct range){0, count}, wide);
    span.offset = plan->inbox_used;
    /* Narrow and wide operands alternate, and each must be aligned. */
    size_t alignment = dtype_size(dtype_wide(plan->dtype));
    plan->inbox_used += (span.bytes + alignment - 1) & -alignment;
    plan_recv(plan, peer, span);
    return span;
}
