/* Compression of gradients that lie on a device: the compressor's source, the residual, and top-k. Only
 * encoded data crosses to the host. The bits are those of the host's kernels. */
#ifndef COMPRESS_DEVICE_H
#define COMPRESS_DEVICE_H

#include "compress/source.h"
#include "device/device.h"

/* Room on a device for a selection of up to some k. */
struct device_selection {
    gsync_device *device;
    gsync_memory counts, values, indices;
};

gsync_status device_selection_create(gsync_device *device, size_t k, struct device_selection *selection);
void device_selection_destroy(struct device_selection *selection); /* even if zeroed or half made */

/* gsync_topk from the device to the host. With `take`, what is selected is zeroed. Waits for the queue. */
gsync_status device_topk(const struct device_selection *selection, gsync_queue *queue, gsync_memory values,
                         size_t count, gsync_dtype dtype, size_t k, bool take, void *out_values,
                         int32_t *out_indices);

/* As in compress/residual.h. A step writes to `next`, which starts as a copy of `kept`. */
struct device_residual {
    gsync_device *device;
    gsync_queue *queue; /* all its work goes here */
    size_t count;
    gsync_memory kept, next;
    struct device_selection wire; /* what is on its way to or from the host */
    bool is_open, is_zero;

    /* Pinned. A bucket is encoded whole, and uploads are only queued, so a sync waits for the device once. */
    char *encoded, *outbox;
    size_t outbox_bytes, outbox_used;
    bool is_encoded;
};

/* `bucket_count` is the most that one source holds. */
gsync_status device_residual_create(gsync_device *device, gsync_queue *queue, size_t count,
                                    size_t bucket_count, struct device_residual *residual);
void device_residual_destroy(struct device_residual *residual); /* even if zeroed or half made */

/* to = from + the residual from `first` on, which becomes zero. `to` may be `from`. */
gsync_status device_residual_flush(struct device_residual *residual, size_t first, gsync_memory from,
                                   gsync_memory to, size_t count, gsync_dtype dtype);
void device_residual_settle(struct device_residual *residual, bool commit);

/* Between steps. */
gsync_status device_residual_read(struct device_residual *residual, size_t first, size_t count, void *values);
gsync_status device_residual_clear(struct device_residual *residual);
gsync_status device_residual_add(struct device_residual *residual, size_t first, size_t count,
                                 const void *values);

/* The gradient may be of a wider type than the result, which has the source's. */
struct device_source {
    struct source source;
    struct device_residual *residual;
    size_t position; /* of its first element in the residual */
    gsync_memory gradient, result;
    gsync_dtype gradient_type;
};

/* Readies a source whose other fields are set. */
gsync_status device_source_open(struct device_source *source);

extern const struct builtin CODEC_KERNELS;

/* Shared with device.kernel. */
enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS, TALLY_BLOCKS = DIGITS / 2 };

#endif
