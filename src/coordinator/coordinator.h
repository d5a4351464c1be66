/* The coordinator splits one operation among the devices of a process. task.c checks the operation,
 * assign.c gives each device a share of its rows, share.c runs one share, and execute.c drives these steps
 * and combines the results. This header has what they share. */
#ifndef COORDINATOR_COORDINATOR_H
#define COORDINATOR_COORDINATOR_H

#include <gradsync/coordinator.h>
#include <pthread.h>
#include <sys/queue.h>

#include "base/error.h"
#include "device/device.h"
#include "device/threads.h"

/* Host data is double-buffered: two tiles are in flight, each with its own queue and scratch area. A third
 * area holds the arguments that a device needs whole. */
enum { TILE_BUFFERS = 2, SCRATCH_WHOLE = TILE_BUFFERS, SCRATCH_AREAS, SCRATCH_ALIGNMENT = 256 };

struct coordinator_device {
    gsync_device *device;
    gsync_queue *queues[TILE_BUFFERS];
    /* Scratch memory is kept between operations, because allocating stalls a GPU. */
    struct {
        gsync_memory memory;
        size_t bytes;
    } scratch[SCRATCH_AREAS];
};

/* The rate of each device on one kind of operation, in elements a second. It is 0 until it is measured. */
struct measured_throughput {
    gsync_operation_kind kind;
    char name[KERNEL_NAME_MAX];
    double rates[GSYNC_MAX_DEVICES];
    int runs;
};

struct compiled_source {
    char *text;
    gsync_program *programs[GSYNC_MAX_DEVICES];
};

enum { THROUGHPUTS_MAX = 256, SOURCES_MAX = 64 };

struct gsync_coordinator {
    gsync_coordinator_config config;
    uint64_t process;
    int count;
    struct coordinator_device devices[GSYNC_MAX_DEVICES];
    struct thread_pool *device_threads; /* a thread for each device */
    struct job_queue *dispatcher;       /* runs the asynchronous tasks, in order */
    LIST_HEAD(, gsync_array) arrays;
    pthread_mutex_t task_lock; /* protects `tasks`, and the error of the running task */
    LIST_HEAD(, gsync_task) tasks;

    /* Both tables are caches, which evict their oldest entry when they are full. */
    pthread_mutex_t throughput_lock;
    struct measured_throughput throughputs[THROUGHPUTS_MAX];
    size_t throughputs_added;
    struct compiled_source sources[SOURCES_MAX];
    size_t sources_added;
};

struct gsync_array {
    gsync_coordinator *coordinator;
    gsync_dtype dtype;
    size_t rows, width;
    bool is_split;
    gsync_assignment parts[GSYNC_MAX_DEVICES];
    gsync_memory memory[GSYNC_MAX_DEVICES];
    LIST_ENTRY(gsync_array) link;
};

/* A checked argument. It is host memory (`data`), an array on the devices (`array`) or a scalar. */
struct task_operand {
    gsync_argument_kind kind;
    gsync_dtype dtype;
    gsync_op op;
    size_t count; /* elements in a row if split, and else in all; 0 for a pointer that a built-in ignores */
    char *data;
    gsync_array *array;
    size_t first_row;
    bool reads, writes;
    uint64_t scalar;
    char *partials; /* for a reduced argument, one partial result for each device */
};

/* A checked operation. A built-in one has been lowered to a call of a built-in kernel or to a matrix
 * product. */
struct gsync_task {
    struct queued_job job;
    gsync_coordinator *coordinator;
    gsync_workload workload;
    char *source;
    char kernel[KERNEL_NAME_MAX];
    int operand_count;
    struct task_operand operands[GSYNC_MAX_ARGUMENTS];
    struct task_operand
        total; /* a built-in reduction's result; operands[0] then holds one value for each block */
    bool everywhere, is_assigned;
    gsync_assignment assignments[GSYNC_MAX_DEVICES];
    gsync_program *programs[GSYNC_MAX_DEVICES];

    gsync_operation_result result;
    struct saved_error error;
    uint64_t ticket;
    LIST_ENTRY(gsync_task) link;
};

static inline size_t operand_bytes(const struct task_operand *operand) {
    return operand->count * gsync_dtype_size(operand->dtype);
}

/* Puts the device's index before the message, if `status` is a failure, and returns `status`. */
gsync_status coordinator_blame(int index, gsync_status status);
void coordinator_release_scratch(struct coordinator_device *local);

gsync_status
coordinator_check(const gsync_coordinator *coordinator); /* not inherited by a fork, and has devices */
gsync_status coordinator_check_policy(gsync_policy policy);
gsync_status coordinator_check_workload(const gsync_workload *workload);
gsync_status coordinator_check_ranges(const gsync_coordinator *coordinator,
                                      const gsync_assignment *assignments, size_t count);
gsync_status assign_geometry(gsync_coordinator *coordinator, const gsync_workload *workload,
                             gsync_assignment *assignments);
void throughput_record(gsync_coordinator *coordinator, const gsync_workload *workload,
                       const gsync_operation_result *result);

/* Copies the whole array to the host memory `to` or from `from`, of which the other is NULL. It does not wait
 * for tasks. A replicated array is read from device 0. */
gsync_status array_transfer(gsync_array *array, void *to, const void *from);

gsync_status task_create(gsync_coordinator *coordinator, const gsync_operation *operation, gsync_task **task);
/* Refuses an output that overlaps another argument, unless it is exactly in place. Only a compiled kernel's
 * signature says which arguments are outputs, so task_create cannot check this. */
gsync_status task_check_overlap(const gsync_task *task, int index);
void task_destroy(gsync_task *task);
void compiled_source_clear(struct compiled_source *source);

/* Checks the operands of a built-in operation, and rewrites them for its kernel. */
gsync_status builtin_lower(gsync_task *task);
extern const struct builtin COORDINATOR_KERNELS;
enum { REDUCTION_BLOCKS = 1024 };

/* Runs one device's share, and fills in its result. */
gsync_status share_run(gsync_task *task, int index);

#endif
