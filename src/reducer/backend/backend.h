/* Where gradients lie: host memory, or the devices of an exchange. Reducers and optimizers reach them only
 * through this table, so both kinds share one bucket logic.
 *
 * On a device, work is queued on one of two lanes: the caller's queue, or a queue of the space's own, which
 * carries the buckets. One thread may work on the own lane while others work on the caller's. */
#ifndef REDUCER_BACKEND_BACKEND_H
#define REDUCER_BACKEND_BACKEND_H

#include <gradsync/reducer.h>

#include "base/types.h"
#include "compress/compressor.h"
#include "device/device.h"
#include "exchange/vector.h"

enum { SPACE_DEVICES_MAX = 64 };

/* For the parameters that one entry of a table has no need of. */
#ifndef UNUSED
#define UNUSED __attribute__((unused))
#endif

enum lane { LANE_CALLER, LANE_OWN };

/* What to allocate for. */
struct space_needs {
    bool shared;           /* host memory is from gsync_alloc, so the space must be attached to allocate */
    size_t gather_bytes;   /* one copy of the largest bucket of the all-gather strategy; else 0 */
    bool show_gathered;    /* the gathered copies must be readable on the host */
    size_t residual_count; /* 0 without compression */
    size_t bucket_count;   /* elements of the largest compressed bucket */
    size_t topk_count, k;  /* the most that `topk` is given; 0 without top-k */
};

/* One bucket, on the own lane. `from` and `to` have an entry for each device, and are equal or apart. */
struct transfer {
    const gsync_memory *from, *to;
    size_t count;
    gsync_dtype dtype;
    bool sum;        /* rather than the mean over all devices of all ranks */
    size_t position; /* of its first element in the residual */
};

struct space;

struct space_calls {
    void (*destroy)(struct space *space);

    /* Collective. Starts to use `group`, a private one, and allocates what depends on its size. `detach`
     * undoes it, also after a failure or if it was never called. Memory and residual outlive both. */
    gsync_status (*attach)(struct space *space, gsync_group *group);
    void (*detach)(struct space *space);

    /* Refuses a tensor that does not lie on the device. `bytes` reach from `lowest` past its last element. */
    gsync_status (*accept)(struct space *space, int device, DLDevice where, gsync_memory lowest,
                           size_t bytes);
    DLDevice (*where)(const struct space *space, int device);

    /* Zeroed by the time it returns. `release` ignores a NULL handle. */
    gsync_status (*alloc)(struct space *space, int device, size_t bytes, gsync_memory *memory);
    void (*release)(struct space *space, int device, gsync_memory memory);

    /* Queued. `move` is as vector_move, with up to GSYNC_MAX_DIMENSIONS dimensions. */
    gsync_status (*zero)(struct space *space, int device, enum lane lane, gsync_memory to, size_t bytes);
    gsync_status (*move)(struct space *space, int device, enum lane lane, struct vector to,
                         struct vector from, size_t count, struct vector_step step);

    /* On the caller's lane; these wait. */
    gsync_status (*read)(struct space *space, int device, void *to, gsync_memory from, size_t bytes);
    gsync_status (*write)(struct space *space, int device, gsync_memory to, const void *from, size_t bytes);
    gsync_status (*sum_squares)(struct space *space, int device, struct vector from, size_t count,
                                double *sum);
    gsync_status (*topk)(struct space *space, gsync_memory values, size_t count, gsync_dtype dtype, size_t k,
                         void *out_values, int32_t *out_indices); /* of device 0, to the host */

    /* `record` marks the caller's lane as it is now, and may give NULL. `await` has the own lane wait for a
     * mark that is not NULL, and destroys it whatever happens. `finish` waits for the own lanes. */
    gsync_status (*record)(struct space *space, int device, gsync_event **event);
    gsync_status (*await)(struct space *space, int device, gsync_event *event);
    gsync_status (*finish)(struct space *space);

    /* Collective, all with the bits of the sum tree. Shards are those of shard_of. */
    gsync_status (*allreduce)(struct space *space, const struct transfer *transfer);
    /* Reduce-scatter. With `whole` the shards are then gathered; without, there is only one device. */
    gsync_status (*reduce_shards)(struct space *space, const struct transfer *transfer, bool whole);
    /* In place in `to`, with one device. */
    gsync_status (*gather_shards)(struct space *space, const struct transfer *transfer);
    /* With show_gathered, sets *copies to those of all devices of all ranks, back to back on the host. */
    gsync_status (*gather_and_reduce)(struct space *space, const struct transfer *transfer,
                                      const void **copies);
    gsync_status (*compress)(struct space *space, const struct transfer *transfer,
                             struct compressor *compressor, enum codec codec,
                             struct compressor_outcome *outcome);

    /* The residual, as in compress/residual.h. `flush` comes before a dense transfer: if anything is left in
     * its range, it writes `from` plus that to `to` on every device, and sets *flushed. */
    gsync_status (*residual_flush)(struct space *space, const struct transfer *transfer, bool *flushed);
    void (*residual_settle)(struct space *space, bool commit); /* may follow a step that wrote nothing */
    gsync_status (*residual_read)(struct space *space, size_t first, size_t count, void *values);
    gsync_status (*residual_clear)(struct space *space);
    gsync_status (*residual_add)(struct space *space, size_t first, size_t count, const void *values);

    /* For the statistics. Any thread may call it, but not during attach or detach. */
    gsync_device_path (*path)(const struct space *space);
};

/* The first member of a larger struct. */
struct space {
    const struct space_calls *calls;
    int devices;
    bool is_host;                           /* plain pointers, so that neighbouring arrays are one */
    size_t slab_bytes;                      /* that a step moves on the caller's lane; a hint */
    gsync_queue *queues[SPACE_DEVICES_MAX]; /* the caller's lane */
};

/* Both are local. A host space that is never attached can do all but the collective calls. */
gsync_status space_create_host(const struct space_needs *needs, struct space **space);
gsync_status space_create_device(const gsync_exchange *exchange, const struct space_needs *needs,
                                 struct space **space);

/* Shards are even, and the last rank also has what is left over. */
static inline struct range shard_of(size_t count, int rank, int ranks) {
    size_t even = count / (size_t)ranks, first = even * (size_t)rank;
    return (struct range){first, rank == ranks - 1 ? count - first : even};
}

static inline struct vector vector_of(gsync_memory memory, gsync_dtype dtype, size_t first) {
    return (struct vector){.memory = memory, .dtype = dtype, .first = first};
}

#endif
