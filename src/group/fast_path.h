/* The fast path for a barrier or a small all-reduce in shared memory, where validation and dispatch would
 * take much of the time. These functions handle the usual case directly. In any other case, which includes
 * every bad argument, they do nothing and return false. */
#ifndef GROUP_FAST_PATH_H
#define GROUP_FAST_PATH_H

#include "group/state.h"

/* Takes the progress lock, and numbers the call. */
static inline bool fast_path_begin(gsync_group *group, size_t bytes, struct call_signature *call) {
    if (!group || !group_is_ours(group) || bytes >= group->comm.shm.small_below ||
        atomic_load_explicit(&group->health->status, memory_order_relaxed) != GSYNC_OK ||
        atomic_load_explicit(&group->algorithm, memory_order_relaxed) != GSYNC_ALGORITHM_AUTO ||
        !progress_try_lock_idle(&group->collectives))
        return false;
    call->number = group_start_call(group);
    return true;
}

static inline void fast_path_end(gsync_group *group, const struct call_signature *call, gsync_status status) {
    if (status == GSYNC_OK) group_finish_call(group, call->number);
    progress_unlock(&group->collectives);
}

static inline bool fast_path_barrier(gsync_group *group, gsync_status *status) {
    struct call_signature call = {.kind = CALL_BARRIER};
    if (!fast_path_begin(group, 0, &call)) return false;
    *status = shm_barrier(&group->comm, &call);
    fast_path_end(group, &call, *status);
    return true;
}

static inline bool fast_path_allreduce(gsync_group *group, const void *send, void *recv, size_t count,
                                       gsync_dtype dtype, gsync_op op, gsync_status *status) {
    if (!dtype_is_valid(dtype) || (unsigned)op > GSYNC_MAX || is_narrow_mean(dtype, op) || !send || !recv ||
        count > UINT16_MAX)
        return false;
    size_t bytes = count * dtype_size(dtype), gap = (uintptr_t)send - (uintptr_t)recv;
    if (gap != 0 && min_size(gap, -gap) < bytes) return false;
    /* Every field is given, or GCC would first clear the struct with a slow string instruction. */
    struct call_signature signature = {0, count, 0, 0, CALL_ALLREDUCE, (uint8_t)dtype, (uint8_t)op, 0};
    struct collective_args args = {signature, CALL_ALLREDUCE, dtype, op, 0, count, send, recv, NULL, NULL};
    if (!fast_path_begin(group, bytes, &args.signature)) return false;
    atomic_store_explicit(&group->comm.last_algorithm, GSYNC_ALGORITHM_DIRECT, memory_order_relaxed);
    group->comm.timing->output = recv;
    *status = shm_small_allreduce(&group->comm, &args);
    fast_path_end(group, &args.signature, *status);
    return true;
}

#endif
