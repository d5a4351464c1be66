/* Runs a task by fork and join. It compiles the kernel, assigns a share of the rows to each device, runs
 * all shares at once with a thread for each, and combines the reduced arguments on the host. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/sized.h"
#include "base/types.h"
#include "coordinator/coordinator.h"
#include "kernels/reduce.h"
#include "os/fd.h"

void compiled_source_clear(struct compiled_source *source) {
    for (int d = 0; d < GSYNC_MAX_DEVICES; d++) gsync_program_destroy(source->programs[d]);
    free(source->text);
    *source = (struct compiled_source){0};
}

/* Looks the task's source up in the cache of programs. On a miss, the cache takes over the task's copy of
 * the text. */
static struct compiled_source *find_source(gsync_task *task) {
    gsync_coordinator *coordinator = task->coordinator;
    for (int s = 0; s < SOURCES_MAX && coordinator->sources[s].text; s++)
        if (strcmp(coordinator->sources[s].text, task->source) == 0) return &coordinator->sources[s];
    struct compiled_source *source = &coordinator->sources[coordinator->sources_added++ % SOURCES_MAX];
    compiled_source_clear(source);
    source->text = task->source;
    task->source = NULL;
    return source;
}

static gsync_status bind_parameter(const char *kernel, const struct kernel_parameter *parameter,
                                   struct task_operand *operand) {
    if (parameter->is_pointer == (operand->kind == GSYNC_ARGUMENT_SCALAR) ||
        (parameter->has_dtype && parameter->dtype != operand->dtype))
        return FAIL(GSYNC_ERR_ARGUMENT, "kernel %s declares %s %s, but is given %s %s", kernel,
                    parameter->type, parameter->name,
                    operand->kind == GSYNC_ARGUMENT_SCALAR ? "a scalar of" : "elements of",
                    gsync_dtype_name(operand->dtype));
    operand->writes = parameter->is_pointer && !parameter->is_const;
    if (operand->writes && operand->kind == GSYNC_ARGUMENT_REPLICATED && !operand->array)
        return FAIL(GSYNC_ERR_ARGUMENT, "kernel %s must declare %s const, since it is replicated host data",
                    kernel, parameter->name);
    return GSYNC_OK;
}

static gsync_status compile_own(gsync_task *task) {
    gsync_coordinator *coordinator = task->coordinator;
    struct compiled_source *source = find_source(task);
    for (int d = 0; d < coordinator->count; d++) {
        if (!source->programs[d])
            TRY(coordinator_blame(
                d, gsync_program_create(coordinator->devices[d].device, source->text, &source->programs[d])));
        task->programs[d] = source->programs[d];
    }
    const struct kernel_signature *kernel;
    TRY(coordinator_blame(0, program_signature(task->programs[0], task->kernel, &kernel)));
    if (kernel->parameter_count != task->operand_count)
        return FAIL(GSYNC_ERR_ARGUMENT, "kernel %s takes %d arguments, not %d", kernel->name,
                    kernel->parameter_count, task->operand_count);
    for (int i = 0; i < task->operand_count; i++)
        TRY(bind_parameter(kernel->name, &kernel->parameters[i], &task->operands[i]));
    return GSYNC_OK;
}

static gsync_status compile(gsync_task *task) {
    if (task->workload.kind == GSYNC_OPERATION_KERNEL) return compile_own(task);
    for (int d = 0; d < task->coordinator->count && task->workload.kind != GSYNC_OPERATION_MATMUL; d++)
        TRY(coordinator_blame(d, device_builtin(task->coordinator->devices[d].device, &COORDINATOR_KERNELS,
                                                &task->programs[d])));
    return GSYNC_OK;
}

/* Grid and block sizes that the caller assigned apply only to the caller's own kernels. */
static gsync_status assign(gsync_task *task) {
    if (!task->is_assigned)
        return gsync_coordinator_assign(task->coordinator, &task->workload, task->assignments);
    gsync_assignment shaped[GSYNC_MAX_DEVICES];
    memcpy(shaped, task->assignments, sizeof shaped);
    TRY(assign_geometry(task->coordinator, &task->workload, shaped));
    for (int d = 0; d < task->coordinator->count; d++)
        if (task->workload.kind != GSYNC_OPERATION_KERNEL || task->assignments[d].block_size == 0)
            task->assignments[d] = shaped[d];
    return GSYNC_OK;
}

/* Returns the identity element of the operation, with which each device's partial result starts. */
static uint64_t identity_bits(gsync_dtype dtype, gsync_op op) {
    uint64_t bits = 0;
    if (dtype_is_float(dtype)) {
        double value = op == GSYNC_PROD ? 1 : op == GSYNC_MIN ? INFINITY : op == GSYNC_MAX ? -INFINITY : 0;
        kernel_convert(&value, GSYNC_F64, 1, &bits, dtype);
        return bits;
    }
    bool is_signed = dtype == GSYNC_I8 || dtype == GSYNC_I16 || dtype == GSYNC_I32 || dtype == GSYNC_I64;
    uint64_t sign = (uint64_t)is_signed << (8 * dtype_size(dtype) - 1);
    return op == GSYNC_MIN    ? ~sign
           : op == GSYNC_MAX  ? sign
           : op == GSYNC_BAND ? UINT64_MAX
                              : op == GSYNC_PROD;
}

static gsync_status prepare_operand(const gsync_task *task, int index, struct task_operand *operand) {
    if (task->everywhere && operand->writes && !operand->array)
        return FAIL(GSYNC_ERR_ARGUMENT,
                    "argument %d: an operation that runs everywhere cannot write host data", index);
    TRY(task_check_overlap(task, index));
    if (operand->kind != GSYNC_ARGUMENT_REDUCED) return GSYNC_OK;
    size_t size = dtype_size(operand->dtype), count = operand->count * task->coordinator->count;
    operand->partials = calloc(max_size(count, 1), size);
    if (!operand->partials) return FAIL_MEMORY("a reduced argument");
    uint64_t identity = identity_bits(operand->dtype, operand->op);
    for (size_t i = 0; i < count && identity; i++) memcpy(operand->partials + i * size, &identity, size);
    return GSYNC_OK;
}

/* Reduces the first `arrays` arrays of `count` elements in the operand's partial results into the first. */
static void reduce_partials(const struct task_operand *operand, int arrays, size_t count) {
    const void *inputs[GSYNC_MAX_DEVICES];
    for (int i = 0; i < arrays; i++) inputs[i] = operand->partials + i * count * dtype_size(operand->dtype);
    kernel_reduce(&(struct reduction){.dtype = operand->dtype,
                                      .op = operand->op,
                                      .input_count = arrays,
                                      .output_count = 1,
                                      .inputs = inputs,
                                      .outputs = (void *[]){operand->partials}},
                  count);
}

/* A built-in reduction leaves one value for each block. This reduces those pairwise, divides for a mean, and
 * rounds once to the result's type. */
static void finish_builtin_reduction(const gsync_task *task, const struct task_operand *blocks) {
    for (size_t half = REDUCTION_BLOCKS / 2; half > 0; half /= 2) reduce_partials(blocks, 2, half);
    double result;
    kernel_convert(blocks->partials, blocks->dtype, 1, &result, GSYNC_F64);
    if (task->total.op == GSYNC_AVG) result /= (double)(task->workload.count * task->operands[1].count);
    kernel_convert(&result, GSYNC_F64, 1, blocks->partials, task->total.dtype);
}

static gsync_status combine(const gsync_task *task, const struct task_operand *operand) {
    const void *result = operand->partials;
    reduce_partials(operand, task->coordinator->count, operand->count);
    if (task->total.count) {
        finish_builtin_reduction(task, operand);
        operand = &task->total;
    }
    if (operand->array) return array_transfer(operand->array, NULL, result);
    memcpy(operand->data, result, operand_bytes(operand));
    return GSYNC_OK;
}

/* The first share to fail sets the task's error. */
static void run_share(void *context, size_t index, int thread) {
    (void)thread;
    gsync_task *task = context;
    gsync_status status = coordinator_blame((int)index, share_run(task, (int)index));
    pthread_mutex_lock(&task->coordinator->task_lock);
    if (status != GSYNC_OK && task->error.status == GSYNC_OK) error_save(status, &task->error);
    pthread_mutex_unlock(&task->coordinator->task_lock);
}

static gsync_status run_shares(gsync_task *task) {
    gsync_coordinator *coordinator = task->coordinator;
    thread_pool_run(coordinator->device_threads, coordinator->count, run_share, task);
    if (task->error.status == GSYNC_OK) return GSYNC_OK;
    for (int d = 0; d < coordinator->count; d++) coordinator_release_scratch(&coordinator->devices[d]);
    return error_restore(&task->error);
}

static gsync_status run(gsync_task *task) {
    gsync_operation_result *result = &task->result;
    TRY(compile(task));
    int64_t start = clock_ns();
    TRY(assign(task));
    for (int i = 0; i < task->operand_count; i++) TRY(prepare_operand(task, i, &task->operands[i]));
    TRY(run_shares(task));
    result->device_count = task->coordinator->count;
    for (int d = 0; d < result->device_count; d++)
        result->communication_seconds =
            fmax(result->communication_seconds, result->devices[d].communication_seconds);
    for (int i = 0; i < task->operand_count; i++) {
        if (!task->operands[i].partials) continue;
        int64_t combining = clock_ns();
        TRY(combine(task, &task->operands[i]));
        result->communication_seconds += (double)(clock_ns() - combining) / NS_PER_S;
    }
    result->seconds = (double)(clock_ns() - start) / NS_PER_S;
    throughput_record(task->coordinator, &task->workload, result);
    return GSYNC_OK;
}

static void run_job(struct queued_job *job) {
    gsync_task *task = (gsync_task *)job;
    error_save(run(task), &task->error);
}

static gsync_status write_result(const gsync_operation_result *ours, gsync_operation_result *theirs) {
    return theirs ? sized_write("gsync_operation_result", ours, sizeof *ours, theirs) : GSYNC_OK;
}

static gsync_status end_task(gsync_task *task, gsync_status status, gsync_operation_result *result) {
    if (status == GSYNC_OK) status = write_result(&task->result, result);
    task_destroy(task);
    return status;
}

gsync_status gsync_coordinator_execute(gsync_coordinator *coordinator, const gsync_operation *operation,
                                       gsync_operation_result *result) {
    if (result && result->size < sizeof result->size)
        return write_result(&GSYNC_INIT(gsync_operation_result), result);
    gsync_task *task;
    TRY(task_create(coordinator, operation, &task));
    job_queue_drain(coordinator->dispatcher);
    return end_task(task, run(task), result);
}

gsync_status gsync_coordinator_start(gsync_coordinator *coordinator, const gsync_operation *operation,
                                     gsync_task **task) {
    REQUIRE(task);
    gsync_task *made;
    TRY(task_create(coordinator, operation, &made));
    made->job.run = run_job;
    pthread_mutex_lock(&coordinator->task_lock);
    LIST_INSERT_HEAD(&coordinator->tasks, made, link);
    pthread_mutex_unlock(&coordinator->task_lock);
    made->ticket = job_queue_post(coordinator->dispatcher, &made->job);
    *task = made;
    return GSYNC_OK;
}

bool gsync_task_test(const gsync_task *task) {
    return !task || task->coordinator->process != process_token() ||
           job_queue_is_done(task->coordinator->dispatcher, task->ticket);
}

gsync_status gsync_task_wait(gsync_task *task, gsync_operation_result *result) {
    REQUIRE(task);
    gsync_coordinator *coordinator = task->coordinator;
    TRY(coordinator_check(coordinator));
    job_queue_wait(coordinator->dispatcher, task->ticket);
    pthread_mutex_lock(&coordinator->task_lock);
    LIST_REMOVE(task, link);
    pthread_mutex_unlock(&coordinator->task_lock);
    return end_task(task, error_restore(&task->error), result);
}
