/* A plan lists what one rank does for one block of a collective, round by round. In a round, all its sends
 * and receives proceed together; then its local steps run, in order. Two ranks agree on the round of each
 * message between them, and on their order within it. */
#ifndef COLLECTIVE_SCHEDULE_PLAN_H
#define COLLECTIVE_SCHEDULE_PLAN_H

#include "collective/args.h"

enum space {
    SPACE_SEND,
    SPACE_RECV,
    SPACE_WORK,  /* scratch that lasts as long as the block */
    SPACE_INBOX, /* scratch that lasts one round */
    SPACE_COUNT
};

struct span {
    enum space space;
    bool wide;            /* holds partial sums: float32 for a 16-bit type */
    size_t offset, bytes; /* both in bytes */
};

enum step_kind {
    STEP_SEND,
    STEP_RECV,
    STEP_OPERAND, /* of the next step that is not one */
    STEP_COPY,
    STEP_REDUCE, /* combines the operands along the sum tree, into a partial sum */
    STEP_FINISH  /* the same, into the result: divided for a mean, and rounded */
};

struct step {
    enum step_kind kind;
    int round, peer;
    struct span span;
};

struct plan {
    struct step *steps;
    size_t count, capacity;
    bool overflowed; /* memory ran out, and steps are missing */
    gsync_dtype dtype;
    int round;
    size_t inbox_used; /* in this round */
};

/* Empties the plan, keeping its memory. */
void plan_reset(struct plan *plan, gsync_dtype dtype);
void plan_destroy(struct plan *plan);

/* Later steps belong to `round`, which never decreases. */
void plan_round(struct plan *plan, int round);

void plan_add(struct plan *plan, enum step_kind kind, int peer, struct span span);

static inline struct span plan_span(const struct plan *plan, enum space space, struct range range,
                                    bool wide) {
    size_t size = dtype_size(wide ? dtype_wide(plan->dtype) : plan->dtype);
    return (struct span){space, wide, range.start * size, range.count * size};
}

static inline struct span in_send(const struct plan *plan, struct range range) {
    return plan_span(plan, SPACE_SEND, range, false);
}
static inline struct span in_recv(const struct plan *plan, struct range range) {
    return plan_span(plan, SPACE_RECV, range, false);
}

static inline void plan_send(struct plan *plan, int peer, struct span span) {
    plan_add(plan, STEP_SEND, peer, span);
}
static inline void plan_recv(struct plan *plan, int peer, struct span span) {
    plan_add(plan, STEP_RECV, peer, span);
}
static inline void plan_operand(struct plan *plan, struct span span) {
    plan_add(plan, STEP_OPERAND, -1, span);
}
static inline void plan_reduce(struct plan *plan, struct span target, bool last) {
    plan_add(plan, last ? STEP_FINISH : STEP_REDUCE, -1, target);
}

void plan_copy(struct plan *plan, struct span from, struct span to);

/* Receives `count` elements into the inbox, and says where they are. */
struct span plan_receive(struct plan *plan, int peer, size_t count, bool wide);

#endif
