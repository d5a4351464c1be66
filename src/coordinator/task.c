/* Checks an operation and copies it into a task, so that the caller's structs need not outlive an
 * asynchronous call. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sized.h"
#include "base/types.h"
#include "coordinator/coordinator.h"

#define REFUSE(...) FAIL(GSYNC_ERR_ARGUMENT, __VA_ARGS__)

/* A split array's rows are already on particular devices, so the task must take the same assignment. */
static gsync_status adopt_ranges(gsync_task *task, const gsync_array *array) {
    if (array->rows != task->workload.count || task->everywhere)
        return REFUSE("a split array of %zu rows needs an operation that splits exactly those", array->rows);
    for (int d = 0; d < task->coordinator->count; d++) {
        if (!task->is_assigned)
            task->assignments[d] =
                (gsync_assignment){.first = array->parts[d].first, .count = array->parts[d].count};
        if (task->assignments[d].count != array->parts[d].count)
            return REFUSE("device %d holds %zu of its rows, but is assigned %zu", d, array->parts[d].count,
                          task->assignments[d].count);
    }
    task->is_assigned = true;
    return GSYNC_OK;
}

static gsync_status read_array(gsync_task *task, struct task_operand *operand) {
    const gsync_array *array = operand->array;
    if (operand->data) return REFUSE("both data and array are set");
    if (array->coordinator != task->coordinator) return REFUSE("the array is another coordinator's");
    bool split = operand->kind == GSYNC_ARGUMENT_SPLIT;
    if (operand->kind == GSYNC_ARGUMENT_SCALAR || (array->is_split && !split))
        return REFUSE("a scalar cannot be an array, and a split array can only be passed as split");
    operand->dtype = array->dtype;
    operand->count = split ? array->width : array->rows * array->width;
    if (split &&
        (operand->first_row > array->rows || task->workload.count > array->rows - operand->first_row))
        return REFUSE("%zu rows from row %zu run past the array's %zu", task->workload.count,
                      operand->first_row, array->rows);
    return array->is_split ? adopt_ranges(task, array) : GSYNC_OK;
}

static gsync_status read_data(const gsync_task *task, struct task_operand *operand) {
    if (!dtype_is_valid(operand->dtype)) return REFUSE("%d is not an element type", operand->dtype);
    bool split = operand->kind == GSYNC_ARGUMENT_SPLIT, scalar = operand->kind == GSYNC_ARGUMENT_SCALAR;
    if (scalar || (split && operand->count == 0)) operand->count = 1;
    size_t rows = split                                     ? task->workload.count
                  : operand->kind == GSYNC_ARGUMENT_REDUCED ? GSYNC_MAX_DEVICES
                                                            : 1;
    if (operand->count == 0) return REFUSE("its count is 0");
    if (operand->count > PTRDIFF_MAX / GSYNC_MAX_ARGUMENTS / dtype_size(operand->dtype) / max_size(rows, 1))
        return REFUSE("its size overflows");
    if (!operand->data && rows > 0) return REFUSE("neither data nor array is set");
    if ((uintptr_t)operand->data % dtype_size(operand->dtype))
        return REFUSE("its data is not aligned to its type");
    if (scalar) memcpy(&operand->scalar, operand->data, dtype_size(operand->dtype));
    return GSYNC_OK;
}

static gsync_status check_reduced(const gsync_task *task, const struct task_operand *operand) {
    if (task->everywhere) return REFUSE("an operation that runs everywhere cannot reduce");
    if ((unsigned)operand->op >= OP_COUNT) return REFUSE("%d is not a reduction", operand->op);
    if ((operand->op == GSYNC_AVG && task->workload.kind != GSYNC_OPERATION_REDUCE) ||
        (operand->op >= GSYNC_BAND && dtype_is_float(operand->dtype)))
        return REFUSE("copies of %s cannot be combined by %s", gsync_dtype_name(operand->dtype),
                      gsync_op_name(operand->op));
    return GSYNC_OK;
}

static gsync_status read_argument(gsync_task *task, const gsync_argument *argument,
                                  struct task_operand *operand) {
    if ((unsigned)argument->kind > GSYNC_ARGUMENT_SCALAR)
        return REFUSE("%d is not a kind of argument", argument->kind);
    *operand = (struct task_operand){.kind = argument->kind,
                                     .dtype = argument->dtype,
                                     .op = argument->op,
                                     .count = argument->count,
                                     .data = (char *)argument->data,
                                     .array = argument->array,
                                     .first_row = argument->first_row,
                                     .reads = !argument->write_only};
    TRY(operand->array ? read_array(task, operand) : read_data(task, operand));
    return operand->kind == GSYNC_ARGUMENT_REDUCED ? check_reduced(task, operand) : GSYNC_OK;
}

static gsync_status read_kernel(gsync_task *task, const gsync_operation *operation) {
    if (!operation->source || !operation->kernel)
        return REFUSE("an operation of your own needs a source and a kernel");
    if (snprintf(task->kernel, sizeof task->kernel, "%s", operation->kernel) >= KERNEL_NAME_MAX)
        return REFUSE("a kernel's name has under %d characters", KERNEL_NAME_MAX);
    task->workload.name = task->kernel;
    task->source = strdup(operation->source);
    return task->source ? GSYNC_OK : FAIL_MEMORY("a task");
}

static gsync_status read_ranges(gsync_task *task, const gsync_operation *operation) {
    if (operation->everywhere && operation->assignments)
        return REFUSE("everywhere and assignments are both set");
    if (operation->assignments)
        TRY(coordinator_check_ranges(task->coordinator, operation->assignments, operation->count));
    task->everywhere = operation->everywhere;
    task->is_assigned = operation->everywhere || operation->assignments;
    for (int d = 0; d < task->coordinator->count && task->is_assigned; d++)
        task->assignments[d] = operation->assignments ? operation->assignments[d]
                                                      : (gsync_assignment){.count = operation->count};
    return GSYNC_OK;
}

static gsync_status read_operation(gsync_task *task, const gsync_operation *operation) {
    task->workload = (gsync_workload){.size = sizeof task->workload,
                                      .count = operation->count,
                                      .kind = operation->kind,
                                      .name = "",
                                      .complexity = operation->complexity,
                                      .shared_per_thread = operation->shared_per_thread,
                                      .policy = operation->policy};
    TRY(coordinator_check_workload(&task->workload));
    TRY(read_ranges(task, operation));
    task->operand_count = operation->argument_count;
    if (task->operand_count < 1 || task->operand_count > GSYNC_MAX_ARGUMENTS || !operation->arguments)
        return REFUSE("an operation takes 1 to %d arguments, not %d", GSYNC_MAX_ARGUMENTS,
                      operation->arguments ? task->operand_count : 0);
    for (int i = 0; i < task->operand_count; i++)
        if (read_argument(task, &operation->arguments[i], &task->operands[i]) != GSYNC_OK)
            return REFUSE("argument %d: %s", i, gsync_last_error());
    return operation->kind == GSYNC_OPERATION_KERNEL ? read_kernel(task, operation) : builtin_lower(task);
}

/* Returns the bytes that an operand covers, as offsets in its array or else as host addresses. */
static struct range bytes_covered(const gsync_task *task, const struct task_operand *operand) {
    size_t bytes = operand->kind == GSYNC_ARGUMENT_SCALAR ? 0 : operand_bytes(operand);
    if (operand->kind != GSYNC_ARGUMENT_SPLIT) return (struct range){(uintptr_t)operand->data, bytes};
    return (struct range){operand->array ? operand->first_row * bytes : (uintptr_t)operand->data,
                          task->workload.count * bytes};
}

/* A kernel may work in place, but GEMM overwrites c before it has read a and b. It is safe only if every
 * device works on copies of host data, and none downloads rows that another has yet to upload. */
static bool can_work_in_place(const gsync_task *task, const struct task_operand *input) {
    if (task->workload.kind != GSYNC_OPERATION_MATMUL) return true;
    for (int d = 0; d < task->coordinator->count; d++)
        if (device_info(task->coordinator->devices[d].device)->backend == GSYNC_DEVICE_HOST) return false;
    return !input->array && (input->kind == GSYNC_ARGUMENT_SPLIT || task->coordinator->count == 1);
}

/* A reduced output is stored only after all kernels have finished, so it may overlap any input. */
gsync_status task_check_overlap(const gsync_task *task, int index) {
    const struct task_operand *output = &task->operands[index];
    bool reduced = output->kind == GSYNC_ARGUMENT_REDUCED;
    if (!output->writes && !reduced) return GSYNC_OK;
    for (int i = 0; i < task->operand_count; i++) {
        const struct task_operand *other = &task->operands[i];
        struct range a = bytes_covered(task, output), b = bytes_covered(task, other);
        if (i == index || other->array != output->array ||
            max_size(a.start, b.start) >= min_size(a.start + a.count, b.start + b.count))
            continue;
        bool same = a.start == b.start && a.count == b.count;
        if (reduced ? other->writes || other->kind == GSYNC_ARGUMENT_REDUCED
                    : !same || !can_work_in_place(task, other))
            return REFUSE("argument %d is an output and overlaps argument %d%s", index, i,
                          same ? ", but cannot be computed in place: pass separate memory"
                               : " in part: pass separate memory, or exactly the same");
    }
    return GSYNC_OK;
}

gsync_status task_create(gsync_coordinator *coordinator, const gsync_operation *operation,
                         gsync_task **task) {
    TRY(coordinator_check(coordinator));
    REQUIRE(operation);
    gsync_operation ours;
    TRY(sized_read("gsync_operation", operation, &ours, sizeof ours));
    gsync_task *made = calloc(1, sizeof *made);
    if (!made) return FAIL_MEMORY("a task");
    made->coordinator = coordinator;
    gsync_status status = read_operation(made, &ours);
    if (status == GSYNC_OK) *task = made;
    else task_destroy(made);
    return status;
}

void task_destroy(gsync_task *task) {
    for (int i = 0; i < GSYNC_MAX_ARGUMENTS; i++) free(task->operands[i].partials);
    free(task->source);
    free(task);
}
