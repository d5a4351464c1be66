/* The calls that both memory backends share. Host memory does not go through the host device, whose queues
 * are threads: a hand-off for each copy would cost more than most copies do. */
#include "reducer/backend/backend.h"

#include <stdlib.h>
#include <string.h>

#include "base/copy.h"
#include "reducer/backend/host_vector.h"

DLDevice backend_dlpack_device(const struct memory_backend *backend, int device) {
    static const DLDeviceType TYPES[] = {
        [GSYNC_DEVICE_HOST] = kDLCPU, [GSYNC_DEVICE_OPENCL] = kDLOpenCL, [GSYNC_DEVICE_CUDA] = kDLCUDA};
    if (backend->is_host) return (DLDevice){kDLCPU, 0};
    const gsync_device_info *info = device_info(backend->on[device].device);
    return (DLDevice){TYPES[info->backend], info->ordinal};
}

gsync_status backend_check_tensor(const struct memory_backend *backend, int device, DLDevice given,
                                  gsync_memory lowest, size_t bytes) {
    if (backend->is_host && (given.device_type == kDLCPU || given.device_type == kDLCUDAHost))
        return GSYNC_OK;
    if (backend->is_host)
        return FAIL(GSYNC_ERR_ARGUMENT,
                    "it lies on DLPack device type %d, not the host: that needs config.exchange",
                    (int)given.device_type);
    /* Each program numbers OpenCL devices in its own way, so there the context of the cl_mem decides. */
    DLDevice ours = backend_dlpack_device(backend, device);
    if (given.device_type == ours.device_type &&
        (given.device_type != kDLCUDA || given.device_id == ours.device_id))
        return device_check_memory(backend->on[device].device, lowest, bytes);
    return device_blame(backend->on[device].device,
                        FAIL(GSYNC_ERR_ARGUMENT, "it lies elsewhere, on DLPack device %d of type %d",
                             given.device_id, (int)given.device_type));
}

gsync_status backend_refuse_capture(const struct memory_backend *backend) {
    for (int d = 0; d < backend->devices && !backend->is_host; d++)
        TRY(queue_refuse_capture(backend->on[d].device, backend->on[d].queues[STREAM_CALLER],
                                 "a gradient sync"));
    return GSYNC_OK;
}

/* A reducer's host buffers come from gsync_alloc, so that ranks on one host reduce them with zero copies. */
gsync_status backend_alloc(struct memory_backend *backend, int device, size_t bytes, gsync_memory *memory) {
    *memory = (gsync_memory){0};
    if (backend->is_host && backend->needs.shared) return gsync_alloc(backend->group, bytes, &memory->handle);
    if (backend->is_host)
        return (memory->handle = calloc(bytes, 1)) ? GSYNC_OK : FAIL_MEMORY("the gradients");
    struct backend_device *on = &backend->on[device];
    TRY(gsync_device_alloc(on->device, bytes, memory));
    TRY(backend_zero(backend, device, STREAM_REDUCER, *memory, bytes));
    return gsync_queue_synchronize(on->device, on->queues[STREAM_REDUCER]);
}

void backend_free(struct memory_backend *backend, int device, gsync_memory memory) {
    struct backend_device *on = &backend->on[device];
    if (backend->is_host && backend->needs.shared) gsync_free(NULL, memory.handle);
    else if (backend->is_host) free(memory.handle);
    if (backend->is_host || !memory.handle) return;
    pthread_mutex_lock(&backend->lock);
    if (on->last_event) gsync_event_synchronize(on->last_event);
    pthread_mutex_unlock(&backend->lock);
    gsync_queue_synchronize(on->device, on->queues[STREAM_REDUCER]);
    gsync_device_free(on->device, memory.handle);
}

/* Keeps an event behind all our work on the caller's queues so far, which backend_free can wait for. */
static gsync_status track_work(struct memory_backend *backend, struct backend_device *on,
                               enum backend_stream stream) {
    if (stream == STREAM_REDUCER) return GSYNC_OK;
    gsync_queue *queue = on->queues[STREAM_CALLER];
    gsync_status status = GSYNC_OK;
    pthread_mutex_lock(&backend->lock);
    if (on->last_event && on->last_queue != queue)
        status = gsync_queue_wait_event(on->device, queue, on->last_event);
    if (status == GSYNC_OK) status = queue_mark(on->device, queue, &on->last_event);
    on->last_queue = queue;
    pthread_mutex_unlock(&backend->lock);
    return status;
}

gsync_status backend_zero(struct memory_backend *backend, int device, enum backend_stream stream,
                          gsync_memory to, size_t bytes) {
    if (backend->is_host && bytes) memset(host_address(to), 0, bytes);
    if (backend->is_host || !bytes) return GSYNC_OK;
    struct backend_device *on = &backend->on[device];
    TRY(gsync_device_zero(on->device, on->queues[stream], to, bytes));
    return track_work(backend, on, stream);
}

gsync_status backend_move(struct memory_backend *backend, int device, enum backend_stream stream,
                          struct vector to, struct vector from, size_t count, struct vector_step step) {
    struct backend_device *on = &backend->on[device];
    if (on->device) {
        TRY(vector_move(on->device, on->queues[stream], to, from, count, step));
        return track_work(backend, on, stream);
    }
    if (stream == STREAM_CALLER && backend->flat_bytes >= UNCACHED_BYTES)
        host_move_uncached(to, from, count, step);
    else host_move(to, from, count, step);
    return GSYNC_OK;
}

gsync_status backend_flag_non_finite(struct memory_backend *backend, struct vector from, size_t count,
                                     gsync_memory flag, uint32_t value) {
    struct backend_device *on = backend->on;
    if (on->device) {
        TRY(vector_flag_non_finite(on->device, on->queues[STREAM_CALLER], from, count, flag, value));
        return track_work(backend, on, STREAM_CALLER);
    }
    uint32_t *flagged = memory_pointer(flag);
    if (*flagged == 0 && !host_is_finite(from, count)) *flagged = value;
    return GSYNC_OK;
}

gsync_status backend_read(struct memory_backend *backend, int device, enum backend_stream stream, void *to,
                          gsync_memory from, size_t bytes) {
    struct backend_device *on = &backend->on[device];
    if (on->device) return device_read_now(on->device, on->queues[stream], to, from, bytes);
    memcpy(to, memory_pointer(from), bytes);
    return GSYNC_OK;
}

gsync_status backend_write(struct memory_backend *backend, int device, gsync_memory to, const void *from,
                           size_t bytes) {
    struct backend_device *on = &backend->on[device];
    if (on->device) return device_write_now(on->device, on->queues[STREAM_CALLER], to, from, bytes);
    memcpy(memory_pointer(to), from, bytes);
    return GSYNC_OK;
}

gsync_status backend_record_event(struct memory_backend *backend, int device, gsync_event **event) {
    struct backend_device *on = &backend->on[device];
    return on->device ? gsync_event_record(on->device, on->queues[STREAM_CALLER], event) : GSYNC_OK;
}

gsync_status backend_wait_event(struct memory_backend *backend, int device, gsync_event **event) {
    if (!*event) return GSYNC_OK;
    struct backend_device *on = &backend->on[device];
    gsync_status status = gsync_queue_wait_event(on->device, on->queues[STREAM_REDUCER], *event);
    gsync_event_destroy(*event);
    *event = NULL;
    return status;
}

gsync_status backend_synchronize(struct memory_backend *backend) {
    if (backend->is_host) return GSYNC_OK;
    gsync_exchange *exchange = backend->exchange;
    gsync_status status = GSYNC_OK;
    for (int d = 0; d < backend->devices; d++) {
        gsync_event *event = NULL;
        TRY(queue_mark(backend->on[d].device, backend->on[d].queues[STREAM_REDUCER], &event));
        if (status == GSYNC_OK)
            status = exchange ? exchange_wait(exchange, event) : gsync_event_synchronize(event);
        if (status != GSYNC_OK) exchange_drain_event(event);
        gsync_event_destroy(event);
    }
    TRY(status);
    return exchange ? exchange_check_completed(exchange) : GSYNC_OK;
}

gsync_status backend_flush_residual(struct memory_backend *backend, struct bucket_collective *args) {
    struct compression_operand operand = operand_of(args);
    bool flushed;
    TRY(backend->residual->flush(backend->residual, &operand, &flushed));
    for (int d = 1; flushed && d < backend->devices; d++)
        TRY(backend_move(backend, d, STREAM_REDUCER, vector_of(args->to[d], args->dtype, 0),
                         vector_of(args->from[d], args->dtype, 0), args->count, VECTOR_COPY));
    if (flushed) args->from = args->to;
    return GSYNC_OK;
}
