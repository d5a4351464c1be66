#include "reducer/flat_buffer.h"

gsync_status flat_buffer_reserve(struct memory_backend *backend, size_t bytes, struct flat_buffer *buffer) {
    if (buffer->bytes >= max_size(bytes, 1)) return GSYNC_OK;
    struct flat_buffer other = {.bytes = max_size(bytes, CACHE_LINE)};
    gsync_status status = GSYNC_OK;
    for (int device = 0; status == GSYNC_OK && device < backend->devices; device++)
        status = backend_alloc(backend, device, other.bytes, &other.on[device]);
    flat_buffer_release(backend, status == GSYNC_OK ? buffer : &other);
    if (status == GSYNC_OK) *buffer = other;
    return status;
}

void flat_buffer_release(struct memory_backend *backend, struct flat_buffer *buffer) {
    for (int device = 0; device < backend->devices; device++)
        backend_free(backend, device, buffer->on[device]);
    *buffer = (struct flat_buffer){0};
}

gsync_status flat_buffer_move(struct memory_backend *backend, const struct bucket_layout *layout,
                              enum backend_stream stream, const struct flat_buffer *to,
                              const struct flat_buffer *from, const struct range *fragment,
                              struct vector_step step) {
    for (int device = 0; device < backend->devices; device++)
        for (const struct bucket *bucket = layout->buckets; bucket < layout->buckets + layout->bucket_count;
             bucket++) {
            struct range range = layout_bucket_fragment(layout, bucket, fragment);
            TRY(backend_move(backend, device, stream, flat_buffer_vector(to, device, bucket, range.start),
                             flat_buffer_vector(from, device, bucket, range.start), range.count, step));
        }
    return GSYNC_OK;
}

gsync_status flat_buffer_zero(struct memory_backend *backend, const struct flat_buffer *buffer,
                              size_t bytes) {
    for (int device = 0; device < backend->devices; device++)
        TRY(backend_zero(backend, device, STREAM_CALLER, buffer->on[device], bytes));
    return GSYNC_OK;
}

gsync_status flat_buffer_pack(struct memory_backend *backend, const struct bucket_layout *layout,
                              const struct flat_buffer *buffer, size_t index, const struct tensor_view *view,
                              struct vector_step step) {
    size_t tensor = index % layout->tensor_count;
    int device = (int)(index / layout->tensor_count);
    const struct shape *shape = &layout->tensors[tensor].shape;
    gsync_memory to = layout_address(layout, tensor, buffer->on[device]);
    if (view && view->memory.handle)
        return backend_move(backend, device, STREAM_CALLER, vector_of(to, shape->dtype, 0),
                            view_vector(view, 0), shape->count, step);
    return step.add ? GSYNC_OK : backend_zero(backend, device, STREAM_CALLER, to, shape_bytes(shape));
}

gsync_status flat_buffer_unpack(struct memory_backend *backend, const struct bucket_layout *layout,
                                const struct flat_buffer *buffer, size_t index,
                                const struct tensor_view *view, struct range range, struct vector_step step) {
    if (!view->memory.handle || range.count == 0) return GSYNC_OK;
    size_t tensor = index % layout->tensor_count;
    int device = (int)(index / layout->tensor_count);
    struct vector from = vector_of(layout_address(layout, tensor, buffer->on[device]),
                                   layout->tensors[tensor].shape.dtype, range.start);
    return backend_move(backend, device, STREAM_CALLER, view_vector(view, range.start), from, range.count,
                        step);
}

gsync_status double_buffer_reserve(struct memory_backend *backend, size_t bytes, int count,
                                   struct double_buffer *buffers) {
    backend->flat_bytes = bytes;
    for (int i = 0; i < count; i++) TRY(flat_buffer_reserve(backend, bytes, &buffers->sums[i].buffer));
    return GSYNC_OK;
}

void double_buffer_release(struct memory_backend *backend, struct double_buffer *buffers) {
    for (int i = 0; i < BUFFER_ROLES; i++) flat_buffer_release(backend, &buffers->sums[i].buffer);
}

void double_buffer_clear(struct double_buffer *buffers, enum buffer_role role) {
    buffers->sums[role].totals = (struct batch_totals){0};
    buffers->sums[role].filled = false;
    if (role == BUFFER_IN_FLIGHT) buffers->pending = false;
}

void double_buffer_swap(struct double_buffer *buffers) {
    struct flat_buffer spare = buffers->sums[BUFFER_IN_FLIGHT].buffer;
    buffers->sums[BUFFER_IN_FLIGHT] = buffers->sums[BUFFER_COLLECTING];
    buffers->sums[BUFFER_COLLECTING] = (struct gradient_buffer){.buffer = spare};
    buffers->pending = true;
}
