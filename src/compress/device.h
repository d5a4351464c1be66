/* Top-k and the kernels of compression on a device. They give the same bits as the host's. */
#ifndef COMPRESS_DEVICE_H
#define COMPRESS_DEVICE_H

#include "device/device.h"

/* Device memory for selecting up to k elements. */
struct device_selection {
    gsync_device *device;
    gsync_memory counts, values, indices;
};

gsync_status device_selection_create(gsync_device *device, size_t k, struct device_selection *selection);
void device_selection_destroy(
    struct device_selection *selection); /* also if it is zeroed or only partly created */

/* gsync_topk of device memory, with the outputs on the host. With `take`, it zeroes the elements that it
 * selects. It waits for the queue. */
gsync_status device_topk(const struct device_selection *selection, gsync_queue *queue, gsync_memory values,
                         size_t count, gsync_dtype dtype, size_t k, bool take, void *out_values,
                         int32_t *out_indices);

extern const struct builtin COMPRESSION_KERNELS;

/* The radix select takes DIGIT_BITS of a key at a time. device.kernel has the same constants. */
enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS, SELECT_BLOCKS_MAX = DIGITS / 2 };

#endif
