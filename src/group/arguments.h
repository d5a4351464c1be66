/* The one validator of a collective's arguments. These checks never touch a buffer and take addresses as
 * integers, so they serve host and device memory alike. Each returns GSYNC_ERR_ARGUMENT with a message that
 * starts with the name of the call and names the argument. */
#ifndef GROUP_ARGUMENTS_H
#define GROUP_ARGUMENTS_H

#include "base/call.h"

/* Checks that `op` exists and suits `dtype`, and that `root` is below `size`. `members` is what the message
 * calls the participants: "ranks" or "devices". A call without an op or a root passes 0 for it. */
gsync_status arguments_check_op_and_root(enum call_kind kind, gsync_dtype dtype, gsync_op op, int root,
                                         int size, const char *members);

/* Sets *total to the elements of a buffer that holds `count` for each of `size` ranks, unless it overflows.
 */
gsync_status arguments_total_count(enum call_kind kind, size_t count, int size, size_t *total);

/* Checks that `dtype` exists and that `count` such elements fit in the buffer called `name`. */
gsync_status arguments_check_count(enum call_kind kind, const char *name, size_t count, gsync_dtype dtype);

/* The same, and that `buffer` is not NULL unless `count` is 0. */
gsync_status arguments_check_buffer(enum call_kind kind, const char *name, const void *buffer, size_t count,
                                    gsync_dtype dtype);

/* The in-place rule. `part` is the buffer that holds only this rank's elements, and these belong `own_offset`
 * bytes into `whole`. A call is in place if `part` is at that offset, as in NCCL, or equals `whole`. An
 * all-reduce has an offset of 0. */
static inline bool arguments_in_place(uint64_t part, uint64_t whole, size_t own_offset) {
    return part == whole || part == whole + own_offset;
}

/* For a call that is not in place: checks that two buffers in one address space do not overlap. */
gsync_status arguments_check_disjoint(enum call_kind kind, uint64_t send, size_t send_bytes, uint64_t recv,
                                      size_t recv_bytes);

#endif
