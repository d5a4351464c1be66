/* What the files of the exchange share. */
#ifndef EXCHANGE_STATE_H
#define EXCHANGE_STATE_H

#include <stdatomic.h>

#include "base/deadline.h"
#include "device/device.h"
#include "exchange/path.h"

/* What the exchange keeps on each of this rank's devices, for all paths to use. */
struct exchange_device {
    gsync_device *device;
    /* A path queues all its work on these. With two, data can leave the device while a result comes in. */
    gsync_queue *outbound, *inbound;
    gsync_memory trees; /* the sum tree over the local devices, and then the one over all devices */
};

struct open_path {
    const struct device_path *path;
    void *state;
};

struct gsync_exchange {
    struct exchange_recipe recipe;
    gsync_group *group; /* NULL for a process on its own */
    bool owns_group;
    int rank, ranks, devices, path_count;
    size_t chunk_bytes;
    struct exchange_device local[EXCHANGE_DEVICES_MAX];
    struct open_path paths[DEVICE_PATHS_MAX]; /* the fallback first */
    gsync_event *last;                        /* completes when all calls so far have */

    /* Any thread may read the statistics. */
    _Atomic gsync_device_path last_path;
    _Atomic uint64_t call_count;
};

/* The status of the group, if there is one. */
gsync_status exchange_status(gsync_exchange *exchange);

/* Fails the group, if there is one, with this thread's last error. */
gsync_status exchange_fail(gsync_exchange *exchange, gsync_status status);

/* Lets a little time pass. Fails once the group has, at its timeout, or on an interrupt. */
gsync_status exchange_pause(gsync_exchange *exchange, struct deadline *deadline, const char *awaited);

gsync_status local_devices_open(gsync_exchange *exchange);
void local_devices_close(gsync_exchange *exchange);

/* out = the inputs combined along a tree, over `divisor`. Input `own` is at `mine`, and input i at
 * others + i x stride elements. */
struct tree_reduction {
    gsync_memory out, mine, others, tree;
    uint64_t stride;
    uint32_t own, inputs, in_type, out_type, op, divisor;
};

gsync_status vector_combine(gsync_device *device, gsync_queue *queue, const struct tree_reduction *reduction,
                            size_t count);

/* A tree is its inputs in order, each with the number of combinations that follow it. */
enum { TREE_INDEX_SHIFT = 8 };

extern const struct builtin VECTOR_KERNELS;

#endif
