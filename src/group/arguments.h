/* From a user's arguments to a task. */
#ifndef GROUP_ARGUMENTS_H
#define GROUP_ARGUMENTS_H

#include "collective/args.h"

struct call {
    struct task task; /* the caller sets kind, dtype, op, root, count, send and recv as the user gave them */
    bool uneven;      /* and these, for the uneven forms */
    const size_t *counts; /* of `send`, for an all-to-all */
    const size_t *recv_counts;
    char *front; /* where the result moves afterwards: a scatter with send == recv works on its own part */
};

/* Refuses what is wrong, naming the argument; else completes the task but for its number, its algorithm
 * and its `starts`. */
gsync_status call_prepare(struct call *call, int rank, int size);

/* The checks that a message shares with a collective. */
gsync_status check_buffer(enum call_kind kind, const char *name, const void *buffer, size_t count,
                          gsync_dtype dtype);

#endif
