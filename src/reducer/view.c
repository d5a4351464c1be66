#include "reducer/view.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/error.h"
#include "base/types.h"

static DLDataType dlpack_type(gsync_dtype dtype) {
    return (DLDataType){dtype == GSYNC_BF16 ? kDLBfloat : kDLFloat, (uint8_t)(8 * dtype_size(dtype)), 1};
}

static gsync_status read_type(DLDataType given, size_t index, gsync_dtype *dtype) {
    for (*dtype = GSYNC_F32; dtype_is_float(*dtype); ++*dtype) {
        DLDataType known = dlpack_type(*dtype);
        if (given.code == known.code && given.bits == known.bits && given.lanes == 1) return GSYNC_OK;
    }
    return FAIL(GSYNC_ERR_ARGUMENT,
                "tensor %zu has DLPack type code %d, %d bits and %d lanes: expected f16, bf16, f32 or f64",
                index, given.code, given.bits, given.lanes);
}

static gsync_status check_gradient_type(gsync_dtype dtype) {
    if (dtype_is_valid(dtype) && dtype_is_float(dtype)) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "dtype is %s: gradients are f16, bf16, f32 or f64",
                gsync_dtype_name(dtype));
}

gsync_status shape_measure(struct shape *shape, size_t index) {
    size_t count = 1;
    bool empty = false;
    for (int i = 0; i < shape->dimensions; i++) {
        int64_t extent = shape->extents[i];
        if (extent < 0)
            return FAIL(GSYNC_ERR_ARGUMENT, "tensor %zu has extent %" PRId64 " in dimension %d", index,
                        extent, i);
        if (extent == 0) empty = true;
        else if (__builtin_mul_overflow(count, (size_t)extent, &count) || count > ELEMENTS_MAX)
            return FAIL(GSYNC_ERR_ARGUMENT, "tensor %zu has more than 2^48 elements", index);
    }
    shape->count = empty ? 0 : count;
    return GSYNC_OK;
}

gsync_status shape_read(const gsync_tensor *tensor, size_t index, struct shape *shape) {
    TRY(read_type(tensor->dtype, index, &shape->dtype));
    if (tensor->ndim < 0 || tensor->ndim > GSYNC_MAX_DIMENSIONS)
        return FAIL(GSYNC_ERR_ARGUMENT, "tensor %zu has %d dimensions: the limit is %d", index, tensor->ndim,
                    GSYNC_MAX_DIMENSIONS);
    if (tensor->ndim && !tensor->shape)
        return FAIL(GSYNC_ERR_ARGUMENT, "the shape of tensor %zu is NULL", index);
    shape->dimensions = tensor->ndim;
    for (int i = 0; i < tensor->ndim; i++) shape->extents[i] = tensor->shape[i];
    return shape_measure(shape, index);
}

const char *shape_describe(const struct shape *shape, char text[SHAPE_TEXT_MAX]) {
    int length = sprintf(text, "%s[", gsync_dtype_name(shape->dtype));
    for (int i = 0; i < shape->dimensions; i++)
        length += sprintf(text + length, "%s%" PRId64, i ? ", " : "", shape->extents[i]);
    sprintf(text + length, "]");
    return text;
}

/* Also sets `reach` to the offsets of the lowest and the highest element, counted from the first. */
static gsync_status merge_dimensions(const gsync_tensor *tensor, size_t index, struct tensor_view *view,
                                     int64_t reach[2]) {
    int kept = 0;
    for (int i = 0; i < tensor->ndim; i++) {
        int64_t extent = tensor->shape[i], stride = tensor->strides[i], span;
        if (extent == 1) continue;
        if (stride == 0)
            return FAIL(GSYNC_ERR_ARGUMENT,
                        "tensor %zu has stride 0 in dimension %d, so its elements overlap", index, i);
        if (__builtin_mul_overflow(extent, stride, &span) || span > (int64_t)ELEMENTS_MAX ||
            span < -(int64_t)ELEMENTS_MAX)
            return FAIL(GSYNC_ERR_ARGUMENT,
                        "tensor %zu has stride %" PRId64 " in dimension %d, past any memory", index, stride,
                        i);
        reach[stride > 0] += span - stride;
        if (kept && view->strides[kept - 1] == span) extent *= view->extents[--kept];
        view->extents[kept] = extent;
        view->strides[kept++] = stride;
    }
    view->dimensions = kept == 1 && view->strides[0] == 1 ? 0 : kept;
    return GSYNC_OK;
}

static gsync_status check_memory(struct tensor_view *view, const int64_t reach[2], DLDevice where,
                                 struct memory_backend *backend, int device) {
    size_t size = dtype_size(view->dtype);
    if (((uintptr_t)view->memory.handle + view->memory.offset) % size)
        return FAIL(GSYNC_ERR_ARGUMENT, "its data is not aligned to its %zu-byte elements", size);
    /* A negative stride reaches before the first element. A pointer can be moved back, but an OpenCL offset
     * cannot go below zero. */
    size_t before = (size_t)-reach[0] * size;
    if (before > view->memory.offset && where.device_type == kDLOpenCL)
        return FAIL(GSYNC_ERR_ARGUMENT, "its strides reach before the start of its buffer");
    if (before > view->memory.offset)
        view->memory = (gsync_memory){(char *)view->memory.handle - (before - view->memory.offset), before};
    gsync_memory lowest = memory_at(view->memory, (size_t)reach[0] * size);
    return backend_check_tensor(backend, device, where, lowest, (size_t)(reach[1] - reach[0] + 1) * size);
}

gsync_status view_read(const gsync_tensor *tensor, size_t index, const struct shape *shape,
                       struct memory_backend *backend, int device, struct tensor_view *view) {
    view->memory = (gsync_memory){shape->count ? tensor->data : NULL, tensor->byte_offset};
    view->dtype = shape->dtype;
    view->dimensions = 0;
    if (!view->memory.handle) return GSYNC_OK;
    int64_t reach[2] = {0, tensor->strides ? 0 : (int64_t)shape->count - 1};
    if (tensor->strides) TRY(merge_dimensions(tensor, index, view, reach));
    gsync_status status = check_memory(view, reach, tensor->device, backend, device);
    return status == GSYNC_OK ? GSYNC_OK : FAIL(status, "tensor %zu: %s", index, gsync_last_error());
}

gsync_status check_flat_buffer(gsync_memory memory, size_t count, gsync_dtype dtype,
                               struct memory_backend *backend, int device) {
    TRY(check_gradient_type(dtype));
    if (count == 0) return GSYNC_OK;
    if (!memory.handle) return FAIL(GSYNC_ERR_ARGUMENT, "the buffer of %zu elements is NULL", count);
    struct tensor_view view = {.memory = memory, .dtype = dtype};
    int64_t reach[2] = {0, (int64_t)count - 1};
    gsync_status status = check_memory(&view, reach, backend_dlpack_device(backend, device), backend, device);
    return status == GSYNC_OK ? GSYNC_OK : FAIL(status, "the buffer: %s", gsync_last_error());
}

gsync_tensor tensor_of(gsync_memory memory, DLDevice where, gsync_dtype dtype, int dimensions,
                       const int64_t *extents) {
    /* Many consumers of DLPack ignore byte_offset, so we use it only for OpenCL, whose data is not a pointer.
     */
    if (where.device_type != kDLOpenCL && memory.handle)
        memory = (gsync_memory){(char *)memory.handle + memory.offset, 0};
    return (gsync_tensor){.data = memory.handle,
                          .byte_offset = memory.offset,
                          .device = where,
                          .dtype = dlpack_type(dtype),
                          .ndim = dimensions,
                          .shape = (int64_t *)extents};
}

gsync_status gsync_tensor_wrap(void *data, gsync_dtype dtype, int ndim, const int64_t *shape,
                               gsync_tensor *tensor) {
    if (!tensor) return FAIL(GSYNC_ERR_ARGUMENT, "the tensor to fill in is NULL");
    TRY(check_gradient_type(dtype));
    gsync_tensor wrapped = tensor_of((gsync_memory){data, 0}, (DLDevice){kDLCPU, 0}, dtype, ndim, shape);
    struct shape checked;
    TRY(shape_read(&wrapped, 0, &checked));
    *tensor = wrapped;
    return GSYNC_OK;
}
