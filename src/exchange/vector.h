/* Arithmetic on float arrays in a device's memory, for reducers and optimizers. Work is queued. */
#ifndef EXCHANGE_VECTOR_H
#define EXCHANGE_VECTOR_H

#include <gradsync/device.h>

/* Elements in row-major order. With no strides they are contiguous, and the shape is not read. */
struct vector {
    gsync_memory memory;
    gsync_dtype dtype;
    int dimensions;
    const int64_t *shape, *strides; /* as in DLPack: in elements, of any sign */
    size_t first;                   /* the element to start at */
};

/* to = from * factor / divisor, or with `add`, to + that. Each step rounds to float32, or to float64 if
 * either side is that, and then once to the type of `to`. `to` may be `from`. */
struct vector_step {
    double factor, divisor;
    bool add;
};

#define VECTOR_COPY ((struct vector_step){.factor = 1, .divisor = 1})

/* Packs, unpacks, converts, scales or accumulates `count` elements. At most one side has strides. */
gsync_status vector_move(gsync_device *device, gsync_queue *queue, struct vector to, struct vector from,
                         size_t count, struct vector_step step);

enum { VECTOR_SCRATCH_BYTES = 8192 };

/* The sum of squares of contiguous elements, in an order fixed by the count and the device. It is not
 * finite exactly if an element is not, or the sum overflows the device's widest float. Waits for the queue.
 */
gsync_status vector_sum_squares(gsync_device *device, gsync_queue *queue, struct vector from, size_t count,
                                gsync_memory scratch, double *sum);

/* Compiles the kernels now, rather than at their first use. */
gsync_status vector_prepare(gsync_device *device);

#endif
