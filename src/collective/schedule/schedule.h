/* A schedule is a network algorithm, written as pure functions of the arguments and the topology, with no
 * transport code. It cuts the buffer into independent blocks, so that the executor can keep several in
 * flight.
 *
 * Each schedule's file opens with its cost in the alpha-beta model of struct network_model. There p is the
 * number of ranks, n is the bytes of the whole buffer, and logarithms are to base 2. */
#ifndef COLLECTIVE_SCHEDULE_SCHEDULE_H
#define COLLECTIVE_SCHEDULE_SCHEDULE_H

#include <gradsync/group.h>

#include "collective/schedule/reduction_tree.h"

/* These are all that one rank plans from. The group has at least two ranks. */
struct schedule_args {
    const struct collective_args *args;
    int rank;
    const struct topology *topology;
    const struct reduction_tree *trees; /* by kind */
    size_t chunk_bytes;                 /* the size of message to aim for */
    size_t window;                      /* the most ticks in flight; see pipeline.h */
};

/* The shape says how a call is cut up. It is the same on every rank, except that the ranks of an uneven
 * all-to-all may differ in `blocks`. */
struct schedule_shape {
    size_t blocks;                     /* at least 1 */
    size_t piece;                      /* elements of a block, or of each part in it */
    int rounds;                        /* of each block */
    size_t work_bytes, inbox_bytes;    /* for each block; together at most BLOCK_SCRATCH_BYTES */
    bool synchronizes;                 /* no rank can finish before all have started, as in a barrier */
    const struct reduction_tree *tree; /* that the plans follow, if any */
};

enum { BLOCK_BYTES_MAX = 2 << 20, BLOCK_SCRATCH_BYTES = 8 << 20 };

/* A round takes `latency`, plus `overhead` for each message of a rank and `per_byte` for each byte that
 * leaves a host. `per_sum` is the cost of each byte that a rank sums redundantly. `delay` is added for each
 * trip between hosts on the critical path, which the formulas at the top of the files leave out. All are in
 * nanoseconds. */
struct network_model {
    double latency, overhead, per_byte, per_sum, delay;
};

struct schedule {
    gsync_algorithm algorithm;
    unsigned kinds; /* the KIND_BIT of each collective that it implements */
    struct schedule_shape (*shape)(const struct schedule_args *params);
    void (*plan)(const struct schedule_args *params, const struct schedule_shape *shape, size_t block,
                 struct block_plan *plan);
    double (*cost)(const struct schedule_args *params, const struct network_model *network);
};

extern const struct schedule DISSEMINATION, DOUBLING, HALVING, TREE, BINOMIAL, RING, CHAIN, HIERARCHICAL,
    PAIRWISE, ONE_SHOT;

#define KIND_BIT(name) (1U << CALL_##name)

/* Returns the elements in a piece of about `bytes`, such that `pieces` of them fit in a block. */
static inline size_t schedule_piece(const struct collective_args *args, size_t bytes, size_t pieces) {
    size_t size = dtype_size(args_reduces(args) ? dtype_wide(args->dtype) : args->dtype);
    size_t piece = min_size(bytes, BLOCK_BYTES_MAX / pieces) / size;
    return piece > CACHE_LINE ? piece & -(size_t)CACHE_LINE : max_size(piece, 1);
}

/* Returns the number of pieces in `count` elements. An empty call has one, because it must still be
 * checked. */
static inline size_t schedule_blocks(size_t count, size_t piece) {
    return count <= piece ? 1 : divide_up(count, piece);
}

/* These return piece `block` of the whole buffer, and of the part of `rank`. */
static inline struct range schedule_block(const struct schedule_args *params,
                                          const struct schedule_shape *shape, size_t block) {
    return range_clip((struct range){0, params->args->count}, block * shape->piece, shape->piece);
}
static inline struct range schedule_part(const struct schedule_args *params,
                                         const struct schedule_shape *shape, size_t block, int rank) {
    return range_clip(args_part(params->args, params->topology->size, rank), block * shape->piece,
                      shape->piece);
}

/* Returns piece `block` in a buffer that holds this rank's part alone. */
static inline struct range schedule_own_part(const struct schedule_args *params,
                                             const struct schedule_shape *shape, size_t block) {
    struct range part = args_part(params->args, params->topology->size, params->rank);
    return range_clip((struct range){0, part.count}, block * shape->piece, shape->piece);
}

/* These are the shape and the plan of the schedules that follow a reduction tree. */
struct schedule_shape schedule_tree_shape(const struct schedule_args *params, enum reduction_tree_kind kind,
                                          size_t block_bytes);
void schedule_tree_plan(const struct schedule_args *params, const struct schedule_shape *shape, size_t block,
                        struct block_plan *plan);

/* These return the bytes of the whole buffer, and how many times larger its partial sums are. */
static inline double schedule_bytes(const struct schedule_args *params) {
    const struct collective_args *args = params->args;
    return (double)args_whole_count(args, params->topology->size) * (double)dtype_size(args->dtype);
}
static inline double schedule_widening(const struct schedule_args *params) {
    return dtype_is_half(params->args->dtype) ? 2 : 1;
}

/* Returns the trips between hosts of data that passes through all ranks in order. */
static inline int schedule_ring_trips(const struct topology *topology) {
    return topology->hosts - (topology->hosts == topology->size);
}

static inline int log2_up(int value) { return value <= 1 ? 0 : 32 - __builtin_clz((unsigned)value - 1); }

#endif
