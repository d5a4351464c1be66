/* A DLPack tensor, checked and split in two: its shape, which ranks must share, and its view, which says
 * where it lies. */
#ifndef REDUCER_VIEW_H
#define REDUCER_VIEW_H

#include "base/types.h"
#include "reducer/backend/backend.h"

struct shape {
    gsync_dtype dtype;
    int dimensions;
    size_t count;
    int64_t extents[GSYNC_MAX_DIMENSIONS];
};

/* Adjacent dimensions that one stride can walk are merged, and a contiguous view has no dimensions. */
struct tensor_view {
    gsync_memory memory; /* the handle is NULL if there is no data */
    gsync_dtype dtype;
    int dimensions;
    int64_t extents[GSYNC_MAX_DIMENSIONS], strides[GSYNC_MAX_DIMENSIONS];
};

enum { SHAPE_TEXT_MAX = 360 };

/* The limit on any array, so that sizes in bytes, and sums of a few of them, cannot overflow. */
#define ELEMENTS_MAX ((size_t)1 << 48)

static inline size_t shape_bytes(const struct shape *shape) {
    return shape->count * dtype_size(shape->dtype);
}

/* Sets the count from the extents. The errors of this file name the tensor by its `index`. */
gsync_status shape_measure(struct shape *shape, size_t index);
gsync_status shape_read(const gsync_tensor *tensor, size_t index, struct shape *shape);

/* Writes a text such as "f32[64, 3, 7, 7]", and returns `text`. */
const char *shape_describe(const struct shape *shape, char text[SHAPE_TEXT_MAX]);

/* Makes the view of a tensor whose shape has been read. It refuses data that is not on `device`. */
gsync_status view_read(const gsync_tensor *tensor, size_t index, const struct shape *shape,
                       struct memory_backend *backend, int device, struct tensor_view *view);

/* Makes the same checks of the caller's flat buffer, which must have data unless it is empty. */
gsync_status check_flat_buffer(gsync_memory memory, size_t count, gsync_dtype dtype,
                               struct memory_backend *backend, int device);

static inline struct vector view_vector(const struct tensor_view *view, size_t first) {
    const int64_t *strides = view->dimensions ? view->strides : NULL;
    return (struct vector){view->memory, view->dtype, view->dimensions, view->extents, strides, first};
}

/* Makes a DLPack tensor, which keeps a pointer to `extents`. */
gsync_tensor tensor_of(gsync_memory memory, DLDevice where, gsync_dtype dtype, int dimensions,
                       const int64_t *extents);

#endif
