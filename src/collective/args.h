/* The arguments of one collective, after validation, as the algorithms see them. */
#ifndef COLLECTIVE_ARGS_H
#define COLLECTIVE_ARGS_H

#include "base/call.h"
#include "base/types.h"

/* A buffer that holds something for every rank is made of parts, one for each rank. In a gather or all-gather
 * `send` is this rank's part alone, and in a scatter or reduce-scatter `recv` is. If the call is in place,
 * that pointer is at the part's own position in the other buffer. A broadcast has send == recv. */
struct collective_args {
    struct call_signature signature; /* of the user's call, which may run as several collectives */
    enum call_kind kind;
    gsync_dtype dtype;
    gsync_op op;
    int root;
    size_t count; /* for each rank, if the kind has parts; the longest, if they are uneven */
    const char *send;
    char *recv;
    const size_t *starts;      /* offsets of uneven parts and their end, or NULL; in `send` for all-to-all */
    const size_t *recv_starts; /* of an uneven all-to-all's parts in `recv` */
};

static inline bool args_reduces(const struct collective_args *args) {
    return args->kind == CALL_ALLREDUCE || args->kind == CALL_REDUCE || args->kind == CALL_REDUCE_SCATTER;
}

/* Returns whether `count` is that of the whole buffer, rather than of each rank's part. */
static inline bool args_is_whole(const struct collective_args *args) {
    return args->kind == CALL_ALLREDUCE || args->kind == CALL_REDUCE || args->kind == CALL_BROADCAST;
}

/* Returns the elements in the buffer that holds the parts of all ranks. */
static inline size_t args_whole_count(const struct collective_args *args, int ranks) {
    return args_is_whole(args) ? args->count : args->starts ? args->starts[ranks] : args->count * ranks;
}

static inline int args_divisor(const struct collective_args *args, int ranks) {
    return args->op == GSYNC_AVG ? ranks : 1;
}

/* Returns the length of the longest part. A whole buffer is cut into equal parts, at cache lines. */
static inline size_t args_part_length(const struct collective_args *args, int ranks) {
    if (!args_is_whole(args)) return args->count;
    /* These use shifts where they can, because on older Intel cores a 64-bit division shows in a short
     * call. */
    size_t line = (size_t)CACHE_LINE >> __builtin_ctzl(dtype_size(args->dtype));
    size_t even = ranks & (ranks - 1) ? divide_up(args->count, ranks)
                                      : (args->count + ranks - 1) >> __builtin_ctz(ranks);
    return (even + line - 1) & -line;
}

static inline struct range part_in(const size_t *starts, size_t count, int rank) {
    if (starts) return (struct range){starts[rank], starts[rank + 1] - starts[rank]};
    return (struct range){count * rank, count};
}

/* Returns the part that `rank` owns. */
static inline struct range args_part(const struct collective_args *args, int ranks, int rank) {
    if (!args_is_whole(args)) return part_in(args->starts, args->count, rank);
    size_t length = args_part_length(args, ranks);
    return range_clip((struct range){0, args->count}, length * rank, length);
}

#endif
