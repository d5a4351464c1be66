#include "group/arguments.h"

#include "base/error.h"
#include "base/hash.h"
#include "group/request.h"

#define REFUSE(kind_, format, ...)                                                                         \
    FAIL(GSYNC_ERR_ARGUMENT, "%s: " format, call_name(&(struct call_signature){.kind = (uint8_t)(kind_)}), \
         __VA_ARGS__)

gsync_status arguments_check_count(enum call_kind kind, const char *name, size_t count, gsync_dtype dtype) {
    if (!dtype_is_valid(dtype)) return REFUSE(kind, "dtype is %d, which is no gsync_dtype", (int)dtype);
    size_t bytes;
    if (!__builtin_mul_overflow(count, dtype_size(dtype), &bytes) && bytes <= PTRDIFF_MAX / 2)
        return GSYNC_OK;
    return REFUSE(kind, "count overflows: %s would hold %zu x %s", name, count, gsync_dtype_name(dtype));
}

gsync_status arguments_check_buffer(enum call_kind kind, const char *name, const void *buffer, size_t count,
                                    gsync_dtype dtype) {
    TRY(arguments_check_count(kind, name, count, dtype));
    if (buffer || count == 0) return GSYNC_OK;
    return REFUSE(kind, "%s is NULL, but must hold %zu x %s", name, count, gsync_dtype_name(dtype));
}

gsync_status arguments_check_op_and_root(enum call_kind kind, gsync_dtype dtype, gsync_op op, int root,
                                         int size, const char *members) {
    if ((unsigned)op >= OP_COUNT) return REFUSE(kind, "op is %d, which is no gsync_op", (int)op);
    if (op >= GSYNC_BAND && dtype_is_valid(dtype) && dtype_is_float(dtype))
        return REFUSE(kind, "op %s needs an integer dtype, not %s", gsync_op_name(op),
                      gsync_dtype_name(dtype));
    if ((unsigned)root < (unsigned)size) return GSYNC_OK;
    return REFUSE(kind, "root is %d, but the %s are 0 to %d", root, members, size - 1);
}

gsync_status arguments_total_count(enum call_kind kind, size_t count, int size, size_t *total) {
    if (!__builtin_mul_overflow(count, (size_t)size, total)) return GSYNC_OK;
    return REFUSE(kind, "count_per_rank overflows: %zu for each of %d ranks", count, size);
}

gsync_status arguments_check_disjoint(enum call_kind kind, uint64_t send, size_t send_bytes, uint64_t recv,
                                      size_t recv_bytes) {
    if (send_bytes == 0 || recv_bytes == 0 || send + send_bytes <= recv || recv + recv_bytes <= send)
        return GSYNC_OK;
    return REFUSE(kind,
                  "send and recv overlap in part, %zu bytes apart: pass separate buffers, or the same one",
                  (size_t)(send < recv ? recv - send : send - recv));
}

/* How a buffer with a part for every rank is laid out. */
struct layout {
    size_t total, longest;
    struct range own;
};

static gsync_status measure(const struct call *call, const char *name, const size_t *counts, int rank,
                            int size, struct layout *layout) {
    const struct task *task = &call->task;
    *layout = (struct layout){.longest = task->count, .own = {task->count * rank, task->count}};
    if (!call->uneven) return arguments_total_count(task->kind, task->count, size, &layout->total);
    if (!counts) return REFUSE(task->kind, "%s is NULL", name);
    for (int i = 0; i < size; i++) {
        if (i == rank) layout->own = (struct range){layout->total, counts[i]};
        layout->longest = max_size(layout->longest, counts[i]);
        if (__builtin_add_overflow(layout->total, counts[i], &layout->total))
            return REFUSE(task->kind, "the sum of %s overflows", name);
    }
    return GSYNC_OK;
}

static gsync_status check_buffers(const struct task *task, size_t send_count, size_t recv_count) {
    TRY(arguments_check_buffer(task->kind, "send", task->send, send_count, task->dtype));
    return arguments_check_buffer(task->kind, "recv", task->recv, recv_count, task->dtype);
}

static gsync_status check_apart(const struct task *task, size_t send_count, size_t recv_count) {
    size_t size = dtype_size(task->dtype);
    return arguments_check_disjoint(task->kind, (uintptr_t)task->send, send_count * size,
                                    (uintptr_t)task->recv, recv_count * size);
}

static gsync_status prepare_whole(struct task *task, int rank) {
    task->id.count = task->count;
    if (task->kind == CALL_BROADCAST)
        return arguments_check_buffer(task->kind, "buffer", task->recv, task->count, task->dtype);
    size_t recv_count = task->kind == CALL_ALLREDUCE || rank == task->root ? task->count : 0;
    TRY(check_buffers(task, task->count, recv_count));
    return task->send == task->recv ? GSYNC_OK : check_apart(task, task->count, recv_count);
}

static gsync_status prepare_gathering(struct task *task, const struct layout *layout, int rank) {
    size_t recv_count = task->kind == CALL_ALLGATHER || rank == task->root ? layout->total : 0;
    TRY(check_buffers(task, layout->own.count, recv_count));
    if (recv_count == 0) return GSYNC_OK;
    size_t own = layout->own.start * dtype_size(task->dtype);
    if (!arguments_in_place((uintptr_t)task->send, (uintptr_t)task->recv, own))
        return check_apart(task, layout->own.count, recv_count);
    task->send = task->recv + own;
    return GSYNC_OK;
}

static gsync_status prepare_scattering(struct call *call, const struct layout *layout, int rank) {
    struct task *task = &call->task;
    size_t send_count = task->kind == CALL_REDUCE_SCATTER || rank == task->root ? layout->total : 0;
    TRY(check_buffers(task, send_count, layout->own.count));
    if (send_count == 0) return GSYNC_OK;
    size_t own = layout->own.start * dtype_size(task->dtype);
    if (!arguments_in_place((uintptr_t)task->recv, (uintptr_t)task->send, own))
        return check_apart(task, send_count, layout->own.count);
    if (task->recv != task->send + own) call->front = task->recv;
    task->recv = (char *)task->send + own;
    return GSYNC_OK;
}

static gsync_status prepare_all_to_all(struct call *call, int rank, int size) {
    struct task *task = &call->task;
    struct layout out, in;
    TRY(measure(call, "send_counts", call->counts, rank, size, &out));
    TRY(measure(call, "recv_counts", call->recv_counts, rank, size, &in));
    TRY(check_buffers(task, out.total, in.total));
    task->id.count = task->count;
    task->count = max_size(out.longest, in.longest);
    if (task->send != task->recv) return check_apart(task, out.total, in.total);
    if (!call->uneven || memcmp(call->counts, call->recv_counts, size * sizeof(size_t)) == 0) return GSYNC_OK;
    return REFUSE(task->kind, "%s", "in place, send_counts and recv_counts must be equal");
}

static gsync_status prepare_parts(struct call *call, int rank, int size) {
    struct task *task = &call->task;
    struct layout layout;
    TRY(measure(call, "counts", call->counts, rank, size, &layout));
    /* Also where this rank holds only its part, so that all ranks refuse alike. */
    TRY(arguments_check_count(task->kind, "the whole buffer", layout.total, task->dtype));
    task->id.count = call->uneven ? layout.total : task->count;
    if (call->uneven) task->id.digest = hash_bytes(call->counts, size * sizeof(size_t), 0) | 1;
    task->count = layout.longest;
    if (task->kind == CALL_ALLGATHER || task->kind == CALL_GATHER)
        return prepare_gathering(task, &layout, rank);
    return prepare_scattering(call, &layout, rank);
}

gsync_status call_prepare(struct call *call, int rank, int size) {
    struct task *task = &call->task;
    TRY(arguments_check_op_and_root(task->kind, task->dtype, task->op, task->root, size, "ranks"));
    task->id = (struct call_signature){.root = task->root,
                                       .kind = (uint8_t)task->kind,
                                       .dtype = (uint8_t)task->dtype,
                                       .op = (uint8_t)task->op};
    if (task_is_whole(task)) return prepare_whole(task, rank);
    if (task->kind == CALL_BARRIER) return GSYNC_OK;
    if (task->kind == CALL_ALLTOALL || task->kind == CALL_ALLTOALLV)
        return prepare_all_to_all(call, rank, size);
    return prepare_parts(call, rank, size);
}
