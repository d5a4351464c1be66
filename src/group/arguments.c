#include "group/arguments.h"

#include "base/error.h"
#include "base/hash.h"

#define REFUSE(kind_, format, ...)                                                                         \
    FAIL(GSYNC_ERR_ARGUMENT, "%s: " format, call_name(&(struct call_signature){.kind = (uint8_t)(kind_)}), \
         __VA_ARGS__)

gsync_status check_buffer(enum call_kind kind, const char *name, const void *buffer, size_t count,
                          gsync_dtype dtype) {
    if (!dtype_is_valid(dtype)) return REFUSE(kind, "dtype is %d, which is no gsync_dtype", (int)dtype);
    size_t bytes;
    if (__builtin_mul_overflow(count, dtype_size(dtype), &bytes) || bytes > PTRDIFF_MAX / 2)
        return REFUSE(kind, "count overflows: %s would hold %zu x %s", name, count, gsync_dtype_name(dtype));
    if (!buffer && count > 0)
        return REFUSE(kind, "%s is NULL, but must hold %zu x %s", name, count, gsync_dtype_name(dtype));
    return GSYNC_OK;
}

static gsync_status check_op_and_root(const struct task *task, int size) {
    if ((unsigned)task->op >= OP_COUNT)
        return REFUSE(task->kind, "op is %d, which is no gsync_op", (int)task->op);
    if (task->op >= GSYNC_BAND && dtype_is_valid(task->dtype) && dtype_is_float(task->dtype))
        return REFUSE(task->kind, "op %s needs an integer dtype, not %s", gsync_op_name(task->op),
                      gsync_dtype_name(task->dtype));
    if ((unsigned)task->root >= (unsigned)size)
        return REFUSE(task->kind, "root is %d, but the ranks are 0 to %d", task->root, size - 1);
    return GSYNC_OK;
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
    if (!call->uneven) {
        if (!__builtin_mul_overflow(task->count, (size_t)size, &layout->total)) return GSYNC_OK;
        return REFUSE(task->kind, "count_per_rank overflows: %zu for each of %d ranks", task->count, size);
    }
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
    TRY(check_buffer(task->kind, "send", task->send, send_count, task->dtype));
    return check_buffer(task->kind, "recv", task->recv, recv_count, task->dtype);
}

static gsync_status check_apart(const struct task *task, size_t send_count, size_t recv_count) {
    uintptr_t send = (uintptr_t)task->send, recv = (uintptr_t)task->recv, size = dtype_size(task->dtype);
    if (send_count == 0 || recv_count == 0 || send + send_count * size <= recv ||
        recv + recv_count * size <= send)
        return GSYNC_OK;
    return REFUSE(task->kind,
                  "send and recv overlap in part, %zu bytes apart: pass separate buffers, or the same one",
                  send < recv ? recv - send : send - recv);
}

static gsync_status prepare_whole(struct task *task, int rank) {
    task->id.count = task->count;
    if (task->kind == CALL_BROADCAST)
        return check_buffer(task->kind, "buffer", task->recv, task->count, task->dtype);
    size_t recv_count = task->kind == CALL_ALLREDUCE || rank == task->root ? task->count : 0;
    TRY(check_buffers(task, task->count, recv_count));
    return task->send == task->recv ? GSYNC_OK : check_apart(task, task->count, recv_count);
}

static gsync_status prepare_gathering(struct task *task, const struct layout *layout, int rank) {
    size_t recv_count = task->kind == CALL_ALLGATHER || rank == task->root ? layout->total : 0;
    TRY(check_buffers(task, layout->own.count, recv_count));
    if (recv_count == 0) return GSYNC_OK;
    const char *own = task->recv + layout->own.start * dtype_size(task->dtype);
    if (task->send == task->recv) task->send = own;
    return task->send == own ? GSYNC_OK : check_apart(task, layout->own.count, recv_count);
}

static gsync_status prepare_scattering(struct call *call, const struct layout *layout, int rank) {
    struct task *task = &call->task;
    size_t send_count = task->kind == CALL_REDUCE_SCATTER || rank == task->root ? layout->total : 0;
    TRY(check_buffers(task, send_count, layout->own.count));
    if (send_count == 0) return GSYNC_OK;
    char *own = (char *)task->send + layout->own.start * dtype_size(task->dtype);
    if (task->recv == task->send && task->recv != own) {
        call->front = task->recv;
        task->recv = own;
    }
    return task->recv == own ? GSYNC_OK : check_apart(task, send_count, layout->own.count);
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
    TRY(check_buffer(task->kind, "the whole buffer", "", layout.total, task->dtype));
    task->id.count = call->uneven ? layout.total : task->count;
    if (call->uneven) task->id.digest = hash_bytes(call->counts, size * sizeof(size_t), 0) | 1;
    task->count = layout.longest;
    if (task->kind == CALL_ALLGATHER || task->kind == CALL_GATHER)
        return prepare_gathering(task, &layout, rank);
    return prepare_scattering(call, &layout, rank);
}

gsync_status call_prepare(struct call *call, int rank, int size) {
    struct task *task = &call->task;
    TRY(check_op_and_root(task, size));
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
