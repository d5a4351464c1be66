/* The coordinator splits an operation among the devices of this process and runs it on all at once.
 *
 * One thread at a time may use a coordinator. Whatever fails, the error names the device, nothing leaks
 * and the coordinator stays usable; what the operation was to write is undefined.
 * A kernel cannot be interrupted, so the waits here have no deadline. */
#ifndef GRADSYNC_COORDINATOR_H
#define GRADSYNC_COORDINATOR_H

#include "device.h"
#include "group.h"

#define GSYNC_MAX_DEVICES 64

typedef struct gsync_coordinator gsync_coordinator;

typedef enum gsync_policy {
    GSYNC_POLICY_DEFAULT = 0,     /* the coordinator's, and for that GSYNC_POLICY_MEASURED */
    GSYNC_POLICY_ROUND_ROBIN = 1, /* equal shares; what does not divide goes to each device in turn */
    GSYNC_POLICY_COMPUTE = 2,     /* in proportion to compute units x lanes x clock */
    GSYNC_POLICY_MEMORY = 3,      /* in proportion to free memory */
    GSYNC_POLICY_MEASURED = 4     /* by the throughput of earlier runs; at first, by compute */
} gsync_policy;

typedef struct gsync_coordinator_config {
    size_t size;
    gsync_policy policy;
    uint64_t memory_limit; /* for each device that gsync_coordinator_initialize opens */
    size_t tile_bytes;     /* the most host data that streams through a device at a time; 32 MiB */
} gsync_coordinator_config;

/* It has no devices yet. `config` may be NULL. */
GSYNC_API gsync_status gsync_coordinator_create(const gsync_coordinator_config *config,
                                                gsync_coordinator **coordinator);

/* Waits for what is running, then destroys its tasks, arrays and devices too. */
GSYNC_API void gsync_coordinator_destroy(gsync_coordinator *coordinator);

/* Adds devices, all or none. NULL or "all" adds every listed device. Otherwise `devices` is a list, with
 * commas, of "BACKEND" for all of that backend and "BACKEND:ORDINAL" for one; "*N" after either opens
 * each as N logical devices, as in "cuda:0*2,host". Devices cannot be added while arrays exist. */
GSYNC_API gsync_status gsync_coordinator_initialize(gsync_coordinator *coordinator, const char *devices);
GSYNC_API gsync_status gsync_coordinator_add_device(gsync_coordinator *coordinator,
                                                    const gsync_device_config *config);

/* The devices stay the coordinator's, which works on their default queues. NULL if there is no such one. */
GSYNC_API int gsync_coordinator_device_count(const gsync_coordinator *coordinator);
GSYNC_API gsync_device *gsync_coordinator_device(const gsync_coordinator *coordinator, int index);

/* Waits for every operation started, and for all else on the devices' default queues. */
GSYNC_API gsync_status gsync_coordinator_synchronize(gsync_coordinator *coordinator);

/* ---- Assignment ---- */

/* Each takes the arguments shown, all of one float type; 16-bit floats are computed in float32. */
typedef enum gsync_operation_kind {
    GSYNC_OPERATION_KERNEL = 0, /* your own */
    GSYNC_OPERATION_ADD = 1,    /* out, a, b: all split */
    GSYNC_OPERATION_SUBTRACT = 2,
    GSYNC_OPERATION_MULTIPLY = 3,
    GSYNC_OPERATION_DIVIDE = 4,
    GSYNC_OPERATION_SCALE = 5,  /* out, a: split; alpha: a scalar. out = alpha * a */
    GSYNC_OPERATION_AXPY = 6,   /* out, a, b: split; alpha: a scalar. out = alpha * a + b */
    GSYNC_OPERATION_RELU = 7,   /* out, a: split */
    GSYNC_OPERATION_REDUCE = 8, /* out: reduced, 1 element, by SUM, AVG, PROD, MIN or MAX; a: split */
    GSYNC_OPERATION_DOT = 9,    /* out: reduced, 1 element, by SUM; a, b: split */
    /* Row-major c = a b over the operation's `count` rows, in f32 or f64.
     * c: split, width n; a: split, width k; b: replicated, k x n elements. */
    GSYNC_OPERATION_MATMUL = 10
} gsync_operation_kind;

typedef struct gsync_workload {
    size_t size;
    size_t count; /* elements of the range to split */
    gsync_operation_kind kind;
    const char *name;         /* with the kind, what throughput is learnt under: a kernel's name */
    uint64_t memory_bytes;    /* that the whole range needs; a share is kept to what fits, if all do */
    double complexity;        /* arithmetic operations for each element; 1 */
    size_t shared_per_thread; /* bytes of SHARED */
    gsync_policy policy;
} gsync_workload;

/* A device's share: `count` elements from `first`, which may be none. */
typedef struct gsync_assignment {
    size_t first, count;
    size_t grid_size, block_size, shared_bytes;
} gsync_assignment;

/* Fills in one assignment for each device. Their ranges follow each other and cover the work once. */
GSYNC_API gsync_status gsync_coordinator_assign(gsync_coordinator *coordinator,
                                                const gsync_workload *workload,
                                                gsync_assignment *assignments);

/* ---- Data that stays on the devices ---- */

typedef struct gsync_array gsync_array;

/* `rows` rows of `width` elements, zeroed. Each device holds the rows that `split` assigns it, or with a
 * NULL `split` its own copy of all. */
GSYNC_API gsync_status gsync_array_create(gsync_coordinator *coordinator, gsync_dtype dtype, size_t rows,
                                          size_t width, const gsync_assignment *split, gsync_array **array);

/* These wait for the operations started. A write fills every copy; a read takes the first device's. */
GSYNC_API gsync_status gsync_array_write(gsync_array *array, const void *from);
GSYNC_API gsync_status gsync_array_read(gsync_array *array, void *to);
GSYNC_API void gsync_array_destroy(gsync_array *array);

/* Each device's part, in the coordinator's order, for an exchange or a reducer. The array keeps them. */
GSYNC_API const gsync_memory *gsync_array_memory(const gsync_array *array);

/* ---- Execution ---- */

typedef enum gsync_argument_kind {
    GSYNC_ARGUMENT_SPLIT = 0,      /* a row for each element of the range; a kernel sees only its rows */
    GSYNC_ARGUMENT_REPLICATED = 1, /* all of it on every device; only an array's copies may be written */
    GSYNC_ARGUMENT_REDUCED = 2,    /* each device adds to its own copy, which starts as the identity of `op`;
                                      the copies are then combined along the sum tree */
    GSYNC_ARGUMENT_SCALAR = 3
} gsync_argument_kind;

/* Either `data` and `dtype`, or `array`. A kernel writes the parameters that it does not declare const.
 * A split array decides the ranges. A replicated array passed as split gives each device those rows of its
 * own copy, counted from `first_row`. */
typedef struct gsync_argument {
    gsync_argument_kind kind;
    gsync_dtype dtype;
    const void *data; /* host memory; written despite the const where the operation writes */
    size_t count;     /* of `data`. Split: elements in a row; 1. Replicated or reduced: elements in all */
    gsync_array *array;
    size_t first_row;
    gsync_op op;     /* reduced */
    bool write_only; /* split data that the kernel does not read, and so is not sent */
} gsync_argument;

typedef struct gsync_operation {
    size_t size;
    gsync_operation_kind kind;
    size_t count;
    int argument_count;
    const gsync_argument *arguments;
    const char *source, *kernel; /* your own kernel; each source is compiled once */
    double complexity;           /* as in gsync_workload */
    size_t shared_per_thread;
    gsync_policy policy;
    const gsync_assignment *assignments; /* one for each device, in place of the policy's */
    bool everywhere; /* every device runs the whole range; it may write only replicated arrays */
} gsync_operation;

typedef struct gsync_device_result {
    size_t first, count;
    size_t tiles;
    double seconds;               /* from the device's start to its end, without compiling */
    double kernel_seconds;        /* on the device's clock */
    double communication_seconds; /* in copies, on the device's clock; they may overlap kernels */
} gsync_device_result;

typedef struct gsync_operation_result {
    size_t size;
    double seconds;
    double communication_seconds; /* the longest of any device, plus combining reduced arguments */
    int device_count;
    gsync_device_result devices[GSYNC_MAX_DEVICES];
} gsync_operation_result;

/* Host data streams through each device in tiles, so it may be larger than their memory.
 * `result` may be NULL. */
GSYNC_API gsync_status gsync_coordinator_execute(gsync_coordinator *coordinator,
                                                 const gsync_operation *operation,
                                                 gsync_operation_result *result);

/* The non-blocking form. Operations run in the order of the calls. The operation and its scalars are
 * copied; other host data is the library's until the task is done. Give every task to gsync_task_wait,
 * once, which frees it and returns its outcome. Any thread may test a task or wait for it. */
typedef struct gsync_task gsync_task;

GSYNC_API gsync_status gsync_coordinator_start(gsync_coordinator *coordinator,
                                               const gsync_operation *operation, gsync_task **task);
GSYNC_API bool gsync_task_test(const gsync_task *task);
GSYNC_API gsync_status gsync_task_wait(gsync_task *task, gsync_operation_result *result);

/* ---- Memory ---- */

typedef struct gsync_memory_stats {
    size_t size;
    uint64_t total;     /* the driver's */
    uint64_t allocated; /* tracked: what these devices have allocated through this library */
    uint64_t free;      /* the driver's if `free_from_driver`, and else total less allocated */
    bool free_from_driver;
    int memories; /* distinct memories counted */
} gsync_memory_stats;

GSYNC_API gsync_status gsync_device_get_memory_stats(gsync_device *device, gsync_memory_stats *stats);

/* The sum over the coordinator's devices, and if `group` is not NULL, collectively over all its ranks.
 * Memory that devices share counts once: logical devices, ranks on one GPU, and a host's CPU devices. */
GSYNC_API gsync_status gsync_coordinator_get_memory_stats(gsync_coordinator *coordinator, gsync_group *group,
                                                          gsync_memory_stats *stats);

#endif
