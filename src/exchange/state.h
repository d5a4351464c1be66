/* What the files of the exchange share. */
#ifndef EXCHANGE_STATE_H
#define EXCHANGE_STATE_H

#include <stdatomic.h>

#include "base/call.h"
#include "device/device.h"
#include "exchange/exchange.h"

/* One chunk leaves a device while another crosses between ranks and a third returns. */
enum { STAGED_SLOTS = 3 };

struct exchange_device {
    gsync_device *device;
    gsync_queue *outbound, *inbound;
    gsync_memory trees;    /* the sum tree of the local devices, and then that of all */
    gsync_memory gathered; /* a chunk of each local device */
    gsync_memory partials; /* by slot: their sum, on its way to and from the other ranks */
    char *staging;         /* by slot, on the host */
    bool shared, pinned;   /* staging is the group's memory; and we pinned it */
};

struct gsync_exchange {
    struct exchange_recipe recipe;
    gsync_group *group;
    bool owns_group;
    int rank, ranks, devices;
    size_t chunk_bytes;
    struct exchange_device local[EXCHANGE_DEVICES_MAX];
    gsync_event *slot_events[STAGED_SLOTS]; /* the last use of each */
    gsync_event *last;                      /* the end of the last call */
    struct nccl_path *nccl;                 /* NULL on our own path */

    _Atomic gsync_device_path path;
    _Atomic uint64_t call_count, peer_bytes, staged_bytes, nccl_bytes;
};

/* A checked call. `call.count` is of one device's part where there are parts. */
struct device_call {
    struct call_signature call;
    gsync_memory send[EXCHANGE_DEVICES_MAX], recv[EXCHANGE_DEVICES_MAX];
    gsync_queue *queues[EXCHANGE_DEVICES_MAX];
};

/* The status of the group, if there is one. */
gsync_status exchange_status(gsync_exchange *exchange);

/* Fails the group, if there is one, with this thread's last error. */
gsync_status exchange_fail(gsync_exchange *exchange, gsync_status status);

/* A wait for something that can only be polled. Zero it first. */
struct patience {
    int64_t since;
};

/* Lets a little time pass. Fails once the group has, at its timeout, or on an interrupt. */
gsync_status exchange_pause(gsync_exchange *exchange, struct patience *patience, const char *awaited);

gsync_status local_devices_open(gsync_exchange *exchange);
void local_devices_close(gsync_exchange *exchange);

gsync_status staged_run(gsync_exchange *exchange, const struct device_call *call);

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

gsync_status nccl_load(void);
gsync_status nccl_open(gsync_exchange *exchange); /* collective */
void nccl_close(gsync_exchange *exchange);
bool nccl_can_run(const struct call_signature *call);
gsync_status nccl_run(gsync_exchange *exchange, const struct device_call *call);

#endif
