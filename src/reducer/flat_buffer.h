/* A flat buffer holds all buckets of a layout back to back, once on each device. */
#ifndef REDUCER_FLAT_BUFFER_H
#define REDUCER_FLAT_BUFFER_H

#include "reducer/bucket_layout.h"

struct flat_buffer {
    gsync_memory on[EXCHANGE_DEVICES_MAX];
    size_t bytes;
};

/* Replaces a buffer of less than `bytes` with a zeroed one. A failure changes nothing. */
gsync_status flat_buffer_reserve(struct memory_backend *backend, size_t bytes, struct flat_buffer *buffer);
void flat_buffer_release(struct memory_backend *backend, struct flat_buffer *buffer);

/* A bucket's elements on one device, from `first` on. */
static inline struct vector flat_buffer_vector(const struct flat_buffer *buffer, int device,
                                               const struct bucket *bucket, size_t first) {
    return vector_of(memory_at(buffer->on[device], bucket->offset), bucket->dtype, first);
}

/* Applies `step` from one buffer to another on every device, over a fragment; see bucket_layout.h. */
gsync_status flat_buffer_move(struct memory_backend *backend, const struct bucket_layout *layout,
                              enum backend_stream stream, const struct flat_buffer *to,
                              const struct flat_buffer *from, const struct range *fragment,
                              struct vector_step step);

/* The rest work on the caller's stream. `index` counts through a list, which holds the tensors of each device
 * in turn. */
gsync_status flat_buffer_zero(struct memory_backend *backend, const struct flat_buffer *buffer, size_t bytes);

/* Copies or adds a tensor into the buffer. A NULL view, or one without data, stands for zeros. */
gsync_status flat_buffer_pack(struct memory_backend *backend, const struct bucket_layout *layout,
                              const struct flat_buffer *buffer, size_t index, const struct tensor_view *view,
                              struct vector_step step);

/* Copies `range` of a tensor out of the buffer, unless the view has no data. */
gsync_status flat_buffer_unpack(struct memory_backend *backend, const struct bucket_layout *layout,
                                const struct flat_buffer *buffer, size_t index,
                                const struct tensor_view *view, struct range range, struct vector_step step);

/* Double buffering, for the asynchronous steps of both the reducer and the optimizer: one buffer collects a
 * step's gradients while the other holds the step in flight. The reducer reduces the one in flight in place.
 * The optimizer reduces it into a third buffer, so that a failure loses nothing; when it is synchronous it
 * uses only the first. */
enum buffer_role { BUFFER_COLLECTING, BUFFER_IN_FLIGHT, BUFFER_ROLES };

/* This is part of the saved format. Only an optimizer counts; a reducer leaves it zero. */
struct batch_totals {
    double weight;
    uint64_t micro_batches;
};

struct gradient_buffer {
    struct flat_buffer buffer;
    struct batch_totals totals;
    bool filled; /* if not, it stands for zeros, whatever the memory holds */
};

struct double_buffer {
    struct gradient_buffer sums[BUFFER_ROLES];
    bool pending; /* a step is in flight, and the caller has not received its result */
};

/* Reserves the first `count` of the two buffers. */
gsync_status double_buffer_reserve(struct memory_backend *backend, size_t bytes, int count,
                                   struct double_buffer *buffers);
void double_buffer_release(struct memory_backend *backend, struct double_buffer *buffers);

/* Empties one buffer, without touching its memory. Emptying the one in flight ends that step. */
void double_buffer_clear(struct double_buffer *buffers, enum buffer_role role);

/* Makes what was collected the step in flight. The previous step's memory becomes the empty collecting
 * buffer. */
void double_buffer_swap(struct double_buffer *buffers);

#endif
