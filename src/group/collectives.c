/* The public collectives. Each gathers its arguments, validates them, and runs or queues the call. */
#include "group/fast_path.h"

static inline gsync_status run(gsync_group *group, struct collective_call *call) {
    TRY(group_check_healthy(group));
    TRY(call_prepare(call, group->comm.base.rank, group->comm.base.size));
    return queue_run(group, call);
}

static gsync_status start(gsync_group *group, struct collective_call *call, gsync_request **request) {
    TRY(group_check_healthy(group));
    if (!request) return FAIL(GSYNC_ERR_ARGUMENT, "request is NULL");
    TRY(call_prepare(call, group->comm.base.rank, group->comm.base.size));
    return queue_start(group, call, request);
}

#define CALL(...) (&(struct collective_call){__VA_ARGS__})
#define ARGS(name, from, to, ...) \
    { .kind = CALL_##name, .send = from, .recv = to, .dtype = dtype, __VA_ARGS__ }
#define EVEN(name, ...) CALL(.args = ARGS(name, send, recv, __VA_ARGS__))
#define UNEVEN(name, ...) CALL(ARGS(name, send, recv, __VA_ARGS__), .uneven = true, .counts = counts)
#define BARRIER CALL(.args.kind = CALL_BARRIER)
#define BROADCAST CALL(.args = ARGS(BROADCAST, buffer, buffer, .count = count, .root = root))
#define ALLTOALLV                                                                        \
    CALL(ARGS(ALLTOALLV, send, recv, .count = 0), .uneven = true, .counts = send_counts, \
         .recv_counts = recv_counts)

gsync_status gsync_barrier(gsync_group *group) {
    gsync_status status;
    return fast_path_barrier(group, &status) ? status : run(group, BARRIER);
}

gsync_status gsync_ibarrier(gsync_group *group, gsync_request **request) {
    return start(group, BARRIER, request);
}

gsync_status gsync_broadcast(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype, int root) {
    return run(group, BROADCAST);
}

gsync_status gsync_ibroadcast(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype, int root,
                              gsync_request **request) {
    return start(group, BROADCAST, request);
}

gsync_status gsync_allreduce(gsync_group *group, const void *send, void *recv, size_t count,
                             gsync_dtype dtype, gsync_op op) {
    gsync_status status;
    if (fast_path_allreduce(group, send, recv, count, dtype, op, &status)) return status;
    return run(group, EVEN(ALLREDUCE, .count = count, .op = op));
}

gsync_status gsync_iallreduce(gsync_group *group, const void *send, void *recv, size_t count,
                              gsync_dtype dtype, gsync_op op, gsync_request **request) {
    return start(group, EVEN(ALLREDUCE, .count = count, .op = op), request);
}

gsync_status gsync_reduce(gsync_group *group, const void *send, void *recv, size_t count, gsync_dtype dtype,
                          gsync_op op, int root) {
    return run(group, EVEN(REDUCE, .count = count, .op = op, .root = root));
}

gsync_status gsync_ireduce(gsync_group *group, const void *send, void *recv, size_t count, gsync_dtype dtype,
                           gsync_op op, int root, gsync_request **request) {
    return start(group, EVEN(REDUCE, .count = count, .op = op, .root = root), request);
}

gsync_status gsync_allgather(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                             gsync_dtype dtype) {
    return run(group, EVEN(ALLGATHER, .count = count_per_rank));
}

gsync_status gsync_iallgather(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                              gsync_dtype dtype, gsync_request **request) {
    return start(group, EVEN(ALLGATHER, .count = count_per_rank), request);
}

gsync_status gsync_allgatherv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                              gsync_dtype dtype) {
    return run(group, UNEVEN(ALLGATHER, .count = 0));
}

gsync_status gsync_iallgatherv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                               gsync_dtype dtype, gsync_request **request) {
    return start(group, UNEVEN(ALLGATHER, .count = 0), request);
}

gsync_status gsync_gather(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                          gsync_dtype dtype, int root) {
    return run(group, EVEN(GATHER, .count = count_per_rank, .root = root));
}

gsync_status gsync_igather(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                           gsync_dtype dtype, int root, gsync_request **request) {
    return start(group, EVEN(GATHER, .count = count_per_rank, .root = root), request);
}

gsync_status gsync_gatherv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                           gsync_dtype dtype, int root) {
    return run(group, UNEVEN(GATHER, .root = root));
}

gsync_status gsync_igatherv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                            gsync_dtype dtype, int root, gsync_request **request) {
    return start(group, UNEVEN(GATHER, .root = root), request);
}

gsync_status gsync_reduce_scatter(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                                  gsync_dtype dtype, gsync_op op) {
    return run(group, EVEN(REDUCE_SCATTER, .count = count_per_rank, .op = op));
}

gsync_status gsync_ireduce_scatter(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                                   gsync_dtype dtype, gsync_op op, gsync_request **request) {
    return start(group, EVEN(REDUCE_SCATTER, .count = count_per_rank, .op = op), request);
}

gsync_status gsync_reduce_scatterv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                                   gsync_dtype dtype, gsync_op op) {
    return run(group, UNEVEN(REDUCE_SCATTER, .op = op));
}

gsync_status gsync_ireduce_scatterv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                                    gsync_dtype dtype, gsync_op op, gsync_request **request) {
    return start(group, UNEVEN(REDUCE_SCATTER, .op = op), request);
}

gsync_status gsync_scatter(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                           gsync_dtype dtype, int root) {
    return run(group, EVEN(SCATTER, .count = count_per_rank, .root = root));
}

gsync_status gsync_iscatter(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                            gsync_dtype dtype, int root, gsync_request **request) {
    return start(group, EVEN(SCATTER, .count = count_per_rank, .root = root), request);
}

gsync_status gsync_scatterv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                            gsync_dtype dtype, int root) {
    return run(group, UNEVEN(SCATTER, .root = root));
}

gsync_status gsync_iscatterv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                             gsync_dtype dtype, int root, gsync_request **request) {
    return start(group, UNEVEN(SCATTER, .root = root), request);
}

gsync_status gsync_alltoall(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                            gsync_dtype dtype) {
    return run(group, EVEN(ALLTOALL, .count = count_per_rank));
}

gsync_status gsync_ialltoall(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                             gsync_dtype dtype, gsync_request **request) {
    return start(group, EVEN(ALLTOALL, .count = count_per_rank), request);
}

gsync_status gsync_alltoallv(gsync_group *group, const void *send, const size_t *send_counts, void *recv,
                             const size_t *recv_counts, gsync_dtype dtype) {
    return run(group, ALLTOALLV);
}

gsync_status gsync_ialltoallv(gsync_group *group, const void *send, const size_t *send_counts, void *recv,
                              const size_t *recv_counts, gsync_dtype dtype, gsync_request **request) {
    return start(group, ALLTOALLV, request);
}
