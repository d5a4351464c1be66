/* Lowers each built-in operation to a call of a kernel in builtin.kernel, or to a matrix product. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/types.h"
#include "coordinator/coordinator.h"
#include "kernels/reduce.h"

/* A form has a letter for each argument: Split, rePlicated, Reduced or sCalar. LETTERS is indexed by
 * gsync_argument_kind. */
static const char LETTERS[] = "SPRC";
static const struct {
    const char *name, *arguments, *usage;
} FORMS[] = {
    [GSYNC_OPERATION_ADD] = {"add", "SSS", "out, a and b split"},
    [GSYNC_OPERATION_SUBTRACT] = {"subtract", "SSS", "out, a and b split"},
    [GSYNC_OPERATION_MULTIPLY] = {"multiply", "SSS", "out, a and b split"},
    [GSYNC_OPERATION_DIVIDE] = {"divide", "SSS", "out, a and b split"},
    [GSYNC_OPERATION_SCALE] = {"scale", "SSC", "out and a split, and a scalar"},
    [GSYNC_OPERATION_AXPY] = {"axpy", "SSSC", "out, a and b split, and a scalar"},
    [GSYNC_OPERATION_RELU] = {"relu", "SS", "out and a split"},
    [GSYNC_OPERATION_REDUCE] = {"reduce", "RS", "out reduced, and a split"},
    [GSYNC_OPERATION_DOT] = {"dot", "RSS", "out reduced, and a and b split"},
    [GSYNC_OPERATION_MATMUL] = {"matmul", "SSP", "c and a split, and b replicated"},
};

#define REFUSE(format, ...) \
    FAIL(GSYNC_ERR_ARGUMENT, "%s " format, FORMS[task->workload.kind].name, __VA_ARGS__)

static gsync_status check_form(const gsync_task *task) {
    char kinds[GSYNC_MAX_ARGUMENTS + 1] = "";
    for (int i = 0; i < task->operand_count; i++) kinds[i] = LETTERS[task->operands[i].kind];
    if (strcmp(kinds, FORMS[task->workload.kind].arguments) != 0)
        return REFUSE("takes %s", FORMS[task->workload.kind].usage);
    for (int i = 0; i < task->operand_count; i++) {
        const struct task_operand *operand = &task->operands[i];
        if (!dtype_is_float(operand->dtype) ||
            (operand->kind != GSYNC_ARGUMENT_SCALAR && operand->dtype != task->operands[0].dtype))
            return REFUSE("takes floats of one type, but argument %d is %s", i,
                          gsync_dtype_name(operand->dtype));
    }
    return GSYNC_OK;
}

static gsync_status check_widths(const gsync_task *task, int first) {
    for (int i = first; i < task->operand_count; i++)
        if (task->operands[i].kind == GSYNC_ARGUMENT_SPLIT &&
            task->operands[i].count != task->operands[first].count)
            return REFUSE("takes rows of one width, not %zu and %zu", task->operands[first].count,
                          task->operands[i].count);
    return GSYNC_OK;
}

static void add_scalar(gsync_task *task, gsync_dtype dtype, uint64_t bits) {
    task->operands[task->operand_count++] =
        (struct task_operand){.kind = GSYNC_ARGUMENT_SCALAR, .dtype = dtype, .scalar = bits};
}

/* Both kernels take three pointers, of which the last may be unused. */
static void keep_three_pointers(gsync_task *task) {
    if (task->operand_count < 3 || task->operands[2].kind == GSYNC_ARGUMENT_SCALAR)
        task->operands[2] = (struct task_operand){.kind = GSYNC_ARGUMENT_REPLICATED};
    task->operand_count = 3;
}

static gsync_status lower_map(gsync_task *task, gsync_dtype dtype) {
    TRY(check_widths(task, 0));
    const struct task_operand *last = &task->operands[task->operand_count - 1];
    uint64_t alpha = 0;
    if (last->kind == GSYNC_ARGUMENT_SCALAR)
        kernel_convert(&last->scalar, last->dtype, 1, &alpha, dtype_wide(dtype));
    keep_three_pointers(task);
    add_scalar(task, GSYNC_U64, alpha);
    add_scalar(task, GSYNC_U32, task->workload.kind);
    add_scalar(task, GSYNC_U32, dtype);
    snprintf(task->kernel, sizeof task->kernel, "map");
    return GSYNC_OK;
}

static gsync_status lower_reduction(gsync_task *task, gsync_dtype dtype, gsync_dtype totals_type) {
    TRY(check_widths(task, 1));
    bool dot = task->workload.kind == GSYNC_OPERATION_DOT;
    task->total = task->operands[0];
    if (task->total.count != 1) return REFUSE("gives 1 element, not %zu", task->total.count);
    if (dot && task->total.op != GSYNC_SUM)
        return REFUSE("reduces by sum, not %s", gsync_op_name(task->total.op));
    gsync_op op = task->total.op == GSYNC_AVG ? GSYNC_SUM : task->total.op;
    task->operands[0] = (struct task_operand){
        .kind = GSYNC_ARGUMENT_REDUCED, .dtype = totals_type, .op = op, .count = REDUCTION_BLOCKS};
    keep_three_pointers(task);
    add_scalar(task, GSYNC_U32, dot);
    add_scalar(task, GSYNC_U32, op);
    add_scalar(task, GSYNC_U32, dtype);
    add_scalar(task, GSYNC_U32, totals_type);
    snprintf(task->kernel, sizeof task->kernel, "fold");
    return GSYNC_OK;
}

static gsync_status check_matmul(const gsync_task *task, gsync_dtype dtype) {
    size_t n = task->operands[0].count, k = task->operands[1].count;
    if (dtype_is_half(dtype)) return REFUSE("takes f32 or f64, not %s", gsync_dtype_name(dtype));
    if (n > INT_MAX || k > INT_MAX || task->workload.count > INT_MAX)
        return REFUSE("takes sides of at most %d", INT_MAX);
    if (task->operands[2].count != k * n)
        return REFUSE("needs %zu x %zu elements in b, not %zu", k, n, task->operands[2].count);
    return GSYNC_OK;
}

gsync_status builtin_lower(gsync_task *task) {
    TRY(check_form(task));
    gsync_dtype dtype = task->operands[0].dtype;
    bool wide = true;
    for (int d = 0; d < task->coordinator->count; d++) {
        TRY(coordinator_blame(d, device_check_dtype(task->coordinator->devices[d].device, dtype)));
        wide &= device_info(task->coordinator->devices[d].device)->has_f64;
    }
    for (int i = 0; i < task->operand_count; i++) {
        task->operands[i].reads = i > 0;
        task->operands[i].writes = i == 0;
    }
    if (task->workload.kind == GSYNC_OPERATION_MATMUL) return check_matmul(task, dtype);
    task->workload.complexity = (double)task->operands[1].count;
    if (task->operands[0].kind == GSYNC_ARGUMENT_SPLIT) return lower_map(task, dtype);
    return lower_reduction(task, dtype, wide ? GSYNC_F64 : GSYNC_F32);
}
