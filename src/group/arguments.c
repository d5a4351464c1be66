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

/* The layout of a buffer that has a part for every rank, in elements. */
struct part_layout {
    size_t total, longest;
    struct range own;
};

static gsync_status measure(const struct collective_call *call, const char *name, const size_t *counts,
                            int rank, int size, struct part_layout *layout) {
    const struct collective_args *args = &call->args;
    *layout = (struct part_layout){.longest = args->count, .own = {args->count * rank, args->count}};
    if (!call->uneven) return arguments_total_count(args->kind, args->count, size, &layout->total);
    if (!counts) return REFUSE(args->kind, "%s is NULL", name);
    for (int i = 0; i < size; i++) {
        if (i == rank) layout->own = (struct range){layout->total, counts[i]};
        layout->longest = max_size(layout->longest, counts[i]);
        if (__builtin_add_overflow(layout->total, counts[i], &layout->total))
            return REFUSE(args->kind, "the sum of %s overflows", name);
    }
    return GSYNC_OK;
}

static gsync_status check_buffers(const struct collective_args *args, size_t send_count, size_t recv_count) {
    TRY(arguments_check_buffer(args->kind, "send", args->send, send_count, args->dtype));
    return arguments_check_buffer(args->kind, "recv", args->recv, recv_count, args->dtype);
}

static gsync_status check_apart(const struct collective_args *args, size_t send_count, size_t recv_count) {
    size_t size = dtype_size(args->dtype);
    return arguments_check_disjoint(args->kind, (uintptr_t)args->send, send_count * size,
                                    (uintptr_t)args->recv, recv_count * size);
}

static gsync_status prepare_whole(struct collective_args *args, int rank) {
    args->signature.count = args->count;
    if (args->kind == CALL_BROADCAST)
        return arguments_check_buffer(args->kind, "buffer", args->recv, args->count, args->dtype);
    size_t recv_count = args->kind == CALL_ALLREDUCE || rank == args->root ? args->count : 0;
    TRY(check_buffers(args, args->count, recv_count));
    return args->send == args->recv ? GSYNC_OK : check_apart(args, args->count, recv_count);
}

static gsync_status prepare_gathering(struct collective_args *args, const struct part_layout *layout,
                                      int rank) {
    size_t recv_count = args->kind == CALL_ALLGATHER || rank == args->root ? layout->total : 0;
    TRY(check_buffers(args, layout->own.count, recv_count));
    if (recv_count == 0) return GSYNC_OK;
    size_t own = layout->own.start * dtype_size(args->dtype);
    if (!arguments_in_place((uintptr_t)args->send, (uintptr_t)args->recv, own))
        return check_apart(args, layout->own.count, recv_count);
    args->send = args->recv + own;
    return GSYNC_OK;
}

static gsync_status prepare_scattering(struct collective_call *call, const struct part_layout *layout,
                                       int rank) {
    struct collective_args *args = &call->args;
    size_t send_count = args->kind == CALL_REDUCE_SCATTER || rank == args->root ? layout->total : 0;
    TRY(check_buffers(args, send_count, layout->own.count));
    if (send_count == 0) return GSYNC_OK;
    size_t own = layout->own.start * dtype_size(args->dtype);
    if (!arguments_in_place((uintptr_t)args->recv, (uintptr_t)args->send, own))
        return check_apart(args, send_count, layout->own.count);
    if (args->recv != args->send + own) call->front = args->recv;
    args->recv = (char *)args->send + own;
    return GSYNC_OK;
}

static gsync_status prepare_all_to_all(struct collective_call *call, int rank, int size) {
    struct collective_args *args = &call->args;
    struct part_layout out, in;
    TRY(measure(call, "send_counts", call->counts, rank, size, &out));
    TRY(measure(call, "recv_counts", call->recv_counts, rank, size, &in));
    TRY(check_buffers(args, out.total, in.total));
    args->signature.count = args->count;
    args->count = max_size(out.longest, in.longest);
    if (args->send != args->recv) return check_apart(args, out.total, in.total);
    if (!call->uneven || memcmp(call->counts, call->recv_counts, size * sizeof(size_t)) == 0) return GSYNC_OK;
    return REFUSE(args->kind, "%s", "in place, send_counts and recv_counts must be equal");
}

static gsync_status prepare_parts(struct collective_call *call, int rank, int size) {
    struct collective_args *args = &call->args;
    struct part_layout layout;
    TRY(measure(call, "counts", call->counts, rank, size, &layout));
    /* A rank that holds only its own part checks the total too, so that all ranks refuse the same calls. */
    TRY(arguments_check_count(args->kind, "the whole buffer", layout.total, args->dtype));
    args->signature.count = call->uneven ? layout.total : args->count;
    if (call->uneven) args->signature.digest = hash_bytes(call->counts, size * sizeof(size_t), 0) | 1;
    args->count = layout.longest;
    if (args->kind == CALL_ALLGATHER || args->kind == CALL_GATHER)
        return prepare_gathering(args, &layout, rank);
    return prepare_scattering(call, &layout, rank);
}

gsync_status call_prepare(struct collective_call *call, int rank, int size) {
    struct collective_args *args = &call->args;
    TRY(arguments_check_op_and_root(args->kind, args->dtype, args->op, args->root, size, "ranks"));
    args->signature = (struct call_signature){.root = args->root,
                                              .kind = (uint8_t)args->kind,
                                              .dtype = (uint8_t)args->dtype,
                                              .op = (uint8_t)args->op};
    if (args_is_whole(args)) return prepare_whole(args, rank);
    if (args->kind == CALL_BARRIER) return GSYNC_OK;
    if (args->kind == CALL_ALLTOALL || args->kind == CALL_ALLTOALLV)
        return prepare_all_to_all(call, rank, size);
    return prepare_parts(call, rank, size);
}
