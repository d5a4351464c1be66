/* One collective, as the algorithms see it. */
#ifndef COLLECTIVE_ARGS_H
#define COLLECTIVE_ARGS_H

#include "base/call.h"
#include "base/types.h"

/* For the gathering kinds `send` is this rank's part alone, and for the scattering kinds `recv` is. In
 * place, that part lies where it belongs in the other buffer. A broadcast has send == recv. */
struct collective_args {
    struct call_signature signature; /* the user's call, which may take several tasks */
    enum call_kind kind;
    gsync_dtype dtype;
    gsync_op op;
    int root;
    size_t count; /* for each rank, in the kinds that have parts; with uneven parts, the longest */
    const char *send;
    char *recv;
    const size_t *starts;      /* of uneven parts, and their end; else NULL. For all-to-all, in `send` */
    const size_t *recv_starts; /* of an uneven all-to-all's parts in `recv` */
};

static inline bool args_reduces(const struct collective_args *args) {
    return args->kind == CALL_ALLREDUCE || args->kind == CALL_REDUCE || args->kind == CALL_REDUCE_SCATTER;
}

/* Whether `count` is that of the whole buffer, which has no parts of its own. */
static inline bool args_is_whole(const struct collective_args *args) {
    return args->kind == CALL_ALLREDUCE || args->kind == CALL_REDUCE || args->kind == CALL_BROADCAST;
}

/* Elements in the buffer that holds the parts of all ranks. */
static inline size_t args_whole_count(const struct collective_args *args, int ranks) {
    return args_is_whole(args) ? args->count : args->starts ? args->starts[ranks] : args->count * ranks;
}

static inline int args_divisor(const struct collective_args *args, int ranks) {
    return args->op == GSYNC_AVG ? ranks : 1;
}

/* The longest part. A whole buffer is cut into equal ones, at cache lines. */
static inline size_t args_part_length(const struct collective_args *args, int ranks) {
    if (!args_is_whole(args)) return args->count;
    /* On older Intel cores, 64-bit divisions would show in a short call. */
    size_t line = (size_t)CACHE_LINE >> __builtin_ctzl(dtype_size(args->dtype));
    size_t even = ranks & (ranks - 1) ? divide_up(args->count, ranks)
                                      : (args->count + ranks - 1) >> __builtin_ctz(ranks);
    return (even + line - 1) & -line;
}

static inline struct range part_in(const size_t *starts, size_t count, int rank) {
    if (starts) return (struct range){starts[rank], starts[rank + 1] - starts[rank]};
    return (struct range){count * rank, count};
}

/* The part that `rank` owns. */
static inline struct range args_part(const struct collective_args *args, int ranks, int rank) {
    if (!args_is_whole(args)) return part_in(args->starts, args->count, rank);
    size_t length = args_part_length(args, ranks);
    return range_clip((struct range){0, args->count}, length * rank, length);
}

#endif
