/* Devices: host threads, OpenCL and CUDA behind one set of calls. Drivers are loaded on first use, so a
 * backend without one merely has no devices. All calls are thread-safe, and their errors name the device.
 * A forked child cannot use its parent's devices, and destroying them there does nothing.
 * A kernel cannot be interrupted, so the waits here have no deadline. */
#ifndef GRADSYNC_DEVICE_H
#define GRADSYNC_DEVICE_H

#include "core.h"

typedef enum gsync_device_backend {
    GSYNC_DEVICE_HOST = 0,
    GSYNC_DEVICE_OPENCL = 1,
    GSYNC_DEVICE_CUDA = 2
} gsync_device_backend;

/* "host", "opencl" or "cuda". Never NULL. */
GSYNC_API const char *gsync_device_backend_name(gsync_device_backend backend);

/* Its ordinals are those below this. */
GSYNC_API int gsync_device_backend_count(gsync_device_backend backend);

/* What was found of the backend's driver, or why it has no devices. Never NULL, and always valid. */
GSYNC_API const char *gsync_device_backend_report(gsync_device_backend backend);

/* Every figure is the driver's, or for the host the kernel's. One that it does not give is 0. */
typedef struct gsync_device_info {
    size_t size;
    gsync_device_backend backend;
    int ordinal; /* within the backend; for CUDA, the number that cudaSetDevice takes */
    char name[128], driver[64];
    uint8_t uuid[16]; /* equal wherever the same hardware is seen, in any process or backend */
    bool is_gpu, has_f64;
    bool memory_free_known; /* OpenCL has no way to ask */
    int compute_units, clock_mhz;
    int lanes; /* float32 operations that a compute unit starts at once */
    uint64_t memory_total, memory_free, max_allocation;
    size_t max_grid_size, max_block_size, max_shared_bytes;
} gsync_device_info;

/* The devices of this host: CUDA's, then OpenCL's, then the host itself. A GPU that both CUDA and OpenCL
 * show is listed once, under CUDA. Asking CUDA for free memory briefly opens the device. */
GSYNC_API int gsync_device_count(void);
GSYNC_API gsync_status gsync_device_describe(int index, gsync_device_info *info);

typedef struct gsync_device gsync_device;

/* A queue runs its work in order. For CUDA it is a CUstream or cudaStream_t, and for OpenCL an in-order
 * cl_command_queue of the device's context, so your own can be cast to it. NULL is the device's default
 * queue, which for CUDA is the legacy default stream. */
typedef struct gsync_queue gsync_queue;

/* A place in a device's memory, ours or your own: a pointer (host, cudaMalloc) or a cl_mem, and bytes
 * past its start. */
typedef struct gsync_memory {
    void *handle;
    size_t offset;
} gsync_memory;

typedef struct gsync_device_config {
    size_t size;
    gsync_device_backend backend;
    int ordinal;
    uint64_t memory_limit; /* the most that may be allocated through this handle; all of it */
    int threads;           /* host: worker threads; one for each usable core */
    const int *cpus;       /* host: pins thread t to core cpus[t]; needs `threads`; not pinned */
    void *opencl_queue;    /* OpenCL: use the device and context of this cl_command_queue, in place of
                              `ordinal`, and make it the default queue; it is retained */
} gsync_device_config;

/* Opening the same hardware again gives another logical device, with its own queues and accounting.
 * CUDA devices use the primary context, as the CUDA runtime does. A NULL config opens the host. */
GSYNC_API gsync_status gsync_device_create(const gsync_device_config *config, gsync_device **device);

/* Waits for its work, and frees any memory still allocated. Destroy its queues, events and programs first. */
GSYNC_API void gsync_device_destroy(gsync_device *device);

GSYNC_API gsync_status gsync_device_get_info(gsync_device *device, gsync_device_info *info);

/* The CUcontext or cl_context, which the device keeps. NULL for the host. */
GSYNC_API void *gsync_device_context(const gsync_device *device);

/* The contents are undefined. Fails with GSYNC_ERR_MEMORY past the device's memory or the limit. */
GSYNC_API gsync_status gsync_device_alloc(gsync_device *device, size_t bytes, gsync_memory *memory);

/* Host memory that the device copies to and from fastest, and without blocking. */
GSYNC_API gsync_status gsync_device_alloc_pinned(gsync_device *device, size_t bytes, void **pinned);

/* Frees a `memory.handle` or pinned memory, which no queued work may still use. Ignores anything else. */
GSYNC_API void gsync_device_free(gsync_device *device, void *handle);

GSYNC_API gsync_status gsync_queue_create(gsync_device *device, gsync_queue **queue);
GSYNC_API void gsync_queue_destroy(gsync_device *device, gsync_queue *queue); /* after its work */
GSYNC_API gsync_status gsync_queue_synchronize(gsync_device *device, gsync_queue *queue);

/* Copies are queued: host memory must stay as it is until they are done. Ranges must not overlap, and one
 * that runs past the end of its allocation is refused where the allocation is known. */
GSYNC_API gsync_status gsync_device_write(gsync_device *device, gsync_queue *queue, gsync_memory to,
                                          const void *from, size_t bytes);
GSYNC_API gsync_status gsync_device_read(gsync_device *device, gsync_queue *queue, void *to,
                                         gsync_memory from, size_t bytes);
GSYNC_API gsync_status gsync_device_zero(gsync_device *device, gsync_queue *queue, gsync_memory to,
                                         size_t bytes);

/* `from` belongs to `source`, which may be `device` or any other, and must be ready by the queue's turn.
 * Where the two cannot reach each other's memory, the copy goes through the host and blocks. */
GSYNC_API gsync_status gsync_device_copy(gsync_device *device, gsync_queue *queue, gsync_memory to,
                                         gsync_device *source, gsync_memory from, size_t bytes);

/* An event is done when all that was queued before it is. */
typedef struct gsync_event gsync_event;

GSYNC_API gsync_status gsync_event_record(gsync_device *device, gsync_queue *queue, gsync_event **event);
GSYNC_API gsync_status gsync_event_synchronize(gsync_event *event);
GSYNC_API void gsync_event_destroy(gsync_event *event); /* done or not */

/* Later work of the queue waits for the event. If the device cannot wait for it itself, as with an event
 * of another backend, this call does. */
GSYNC_API gsync_status gsync_queue_wait_event(gsync_device *device, gsync_queue *queue, gsync_event *event);

/* Waits for two events of one device, and gives the time between them on its clock. With your own
 * cl_command_queue, that needs CL_QUEUE_PROFILING_ENABLE. */
GSYNC_API gsync_status gsync_event_get_seconds(gsync_event *start, gsync_event *end, double *seconds);

/* Kernels are written once for all backends, in the dialect of docs/devices.md:
 *
 *     KERNEL(scale, GLOBAL f32 *y, GLOBAL const f32 *x, f32 factor) {
 *         FOR_EACH(i) y[i] = factor * x[i];
 *     }
 *
 * A source that does not compile is GSYNC_ERR_DEVICE, with the compiler's log in the message. The host
 * compiles with the program that CC names, or else cc. */
typedef struct gsync_program gsync_program;

GSYNC_API gsync_status gsync_program_create(gsync_device *device, const char *source,
                                            gsync_program **program);
GSYNC_API void gsync_program_destroy(gsync_program *program); /* no launch of it may still be queued */

#define GSYNC_MAX_ARGUMENTS 24

typedef struct gsync_launch {
    size_t size;
    const char *kernel;
    size_t count, first;          /* the kernel's COUNT and FIRST */
    size_t grid_size, block_size; /* chosen for the device and the count */
    size_t shared_bytes;          /* of SHARED, for each block */
    int argument_count;
    const void *const *arguments; /* each points to a gsync_memory or a scalar, and is copied */
} gsync_launch;

GSYNC_API gsync_status gsync_program_launch(gsync_program *program, gsync_queue *queue,
                                            const gsync_launch *launch);

#endif
