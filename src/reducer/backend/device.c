/* The space of an exchange's devices. The residual lies on the first: with several, they are summed there
 * before compression, since copies within a process are too fast for compression to pay. */
#include <pthread.h>
#include <stdlib.h>

#include "base/types.h"
#include "compress/device.h"
#include "exchange/exchange.h"
#include "reducer/backend/backend.h"

struct device_space {
    struct space space;
    struct space_needs needs;
    struct exchange_recipe recipe;
    gsync_queue *own[SPACE_DEVICES_MAX];
    gsync_memory totals[SPACE_DEVICES_MAX]; /* of sums of squares */
    struct device_selection selection;
    struct device_residual residual;
    gsync_memory local_sum;

    /* The end of our work on the caller's lane, whose queue may be replaced or destroyed before it is done.
     */
    pthread_mutex_t lock;
    struct {
        gsync_queue *queue;
        gsync_event *event;
    } trails[SPACE_DEVICES_MAX];

    gsync_exchange *exchange;
    int rank, ranks;
    gsync_memory gathered[SPACE_DEVICES_MAX];
    void *shown; /* the gathered copies, on the host */
};

static struct device_space *self_of(struct space *space) { return (struct device_space *)space; }

static gsync_device *device_of(const struct space *space, int device) {
    return ((const struct device_space *)space)->recipe.devices[device];
}

static gsync_queue *queue_of(struct space *space, int device, enum lane lane) {
    return lane == LANE_OWN ? self_of(space)->own[device] : space->queues[device];
}

static gsync_status leave_trail(struct space *space, int device, enum lane lane) {
    if (lane == LANE_OWN) return GSYNC_OK;
    struct device_space *self = self_of(space);
    gsync_queue *queue = space->queues[device];
    gsync_status status = GSYNC_OK;
    pthread_mutex_lock(&self->lock);
    gsync_event **event = &self->trails[device].event;
    if (*event && self->trails[device].queue != queue)
        status = gsync_queue_wait_event(device_of(space, device), queue, *event);
    if (status == GSYNC_OK) status = queue_mark(device_of(space, device), queue, event);
    self->trails[device].queue = queue;
    pthread_mutex_unlock(&self->lock);
    return status;
}

/* After a failure our queues may still hold kernels that read the exchange's memory. They may lie behind
 * NCCL, which only the exchange's wait can give up on. */
static void detach(struct space *space) {
    struct device_space *self = self_of(space);
    if (self->exchange) gsync_exchange_synchronize(self->exchange);
    for (int d = 0; d < space->devices; d++)
        if (self->own[d]) gsync_queue_synchronize(device_of(space, d), self->own[d]);
    gsync_exchange_destroy(self->exchange);
    for (int d = 0; d < space->devices; d++) {
        gsync_device_free(device_of(space, d), self->gathered[d].handle);
        self->gathered[d] = (gsync_memory){0};
    }
    free(self->shown);
    self->exchange = NULL;
    self->shown = NULL;
}

static gsync_status attach(struct space *space, gsync_group *group) {
    struct device_space *self = self_of(space);
    self->rank = gsync_rank(group);
    self->ranks = gsync_world_size(group);
    TRY(exchange_open(&self->recipe, group, &self->exchange));
    size_t bytes = self->needs.gather_bytes * self->ranks * space->devices;
    for (int d = 0; d < space->devices && bytes; d++)
        TRY(gsync_device_alloc(device_of(space, d), bytes, &self->gathered[d]));
    if (bytes && self->needs.show_gathered && !(self->shown = malloc(bytes)))
        return FAIL_MEMORY("the gathered copies");
    return GSYNC_OK;
}

static void destroy(struct space *space) {
    struct device_space *self = self_of(space);
    detach(space);
    device_selection_destroy(&self->selection);
    device_residual_destroy(&self->residual);
    gsync_device_free(device_of(space, 0), self->local_sum.handle);
    for (int d = 0; d < space->devices; d++) {
        gsync_event_destroy(self->trails[d].event);
        gsync_queue_destroy(device_of(space, d), self->own[d]);
        gsync_device_free(device_of(space, d), self->totals[d].handle);
    }
    free(self);
}

static DLDevice where(const struct space *space, int device) {
    static const DLDeviceType TYPES[] = {
        [GSYNC_DEVICE_HOST] = kDLCPU, [GSYNC_DEVICE_OPENCL] = kDLOpenCL, [GSYNC_DEVICE_CUDA] = kDLCUDA};
    const gsync_device_info *info = device_info(device_of(space, device));
    return (DLDevice){TYPES[info->backend], info->ordinal};
}

/* Programs number OpenCL's devices in their own ways, so there the cl_mem's context decides. */
static gsync_status accept_tensor(struct space *space, int device, DLDevice given, gsync_memory lowest,
                                  size_t bytes) {
    DLDevice ours = where(space, device);
    if (given.device_type == ours.device_type &&
        (given.device_type != kDLCUDA || given.device_id == ours.device_id))
        return device_check_memory(device_of(space, device), lowest, bytes);
    return device_blame(device_of(space, device),
                        FAIL(GSYNC_ERR_ARGUMENT, "it lies elsewhere, on DLPack device %d of type %d",
                             given.device_id, (int)given.device_type));
}

static void release(struct space *space, int device, gsync_memory memory) {
    if (!memory.handle) return;
    struct device_space *self = self_of(space);
    pthread_mutex_lock(&self->lock);
    if (self->trails[device].event) gsync_event_synchronize(self->trails[device].event);
    pthread_mutex_unlock(&self->lock);
    gsync_queue_synchronize(device_of(space, device), self->own[device]);
    gsync_device_free(device_of(space, device), memory.handle);
}

static gsync_status zero(struct space *space, int device, enum lane lane, gsync_memory to, size_t bytes) {
    TRY(gsync_device_zero(device_of(space, device), queue_of(space, device, lane), to, bytes));
    return leave_trail(space, device, lane);
}

static gsync_status alloc(struct space *space, int device, size_t bytes, gsync_memory *memory) {
    gsync_memory made;
    TRY(gsync_device_alloc(device_of(space, device), bytes, &made));
    gsync_status status = zero(space, device, LANE_OWN, made, bytes);
    if (status == GSYNC_OK)
        status = gsync_queue_synchronize(device_of(space, device), queue_of(space, device, LANE_OWN));
    if (status == GSYNC_OK) *memory = made;
    else gsync_device_free(device_of(space, device), made.handle);
    return status;
}

static gsync_status move(struct space *space, int device, enum lane lane, struct vector to,
                         struct vector from, size_t count, struct vector_step step) {
    TRY(vector_move(device_of(space, device), queue_of(space, device, lane), to, from, count, step));
    return leave_trail(space, device, lane);
}

static gsync_status read_memory(struct space *space, int device, void *to, gsync_memory from, size_t bytes) {
    return device_read_now(device_of(space, device), space->queues[device], to, from, bytes);
}

static gsync_status write_memory(struct space *space, int device, gsync_memory to, const void *from,
                                 size_t bytes) {
    return device_write_now(device_of(space, device), space->queues[device], to, from, bytes);
}

static gsync_status sum_squares(struct space *space, int device, struct vector from, size_t count,
                                double *sum) {
    gsync_exchange *exchange = self_of(space)->exchange;
    if (exchange) TRY(exchange_wait_queue(exchange, device_of(space, device), space->queues[device]));
    return vector_sum_squares(device_of(space, device), space->queues[device], from, count,
                              self_of(space)->totals[device], sum);
}

static gsync_status topk(struct space *space, gsync_memory values, size_t count, gsync_dtype dtype, size_t k,
                         void *out_values, int32_t *out_indices) {
    return device_topk(&self_of(space)->selection, space->queues[0], values, count, dtype, k, false,
                       out_values, out_indices);
}

static gsync_status record(struct space *space, int device, gsync_event **event) {
    return gsync_event_record(device_of(space, device), space->queues[device], event);
}

static gsync_status await(struct space *space, int device, gsync_event *event) {
    gsync_status status =
        gsync_queue_wait_event(device_of(space, device), queue_of(space, device, LANE_OWN), event);
    gsync_event_destroy(event);
    return status;
}

static gsync_status finish(struct space *space) {
    gsync_exchange *exchange = self_of(space)->exchange;
    gsync_status status = GSYNC_OK;
    for (int d = 0; d < space->devices; d++) {
        gsync_event *event = NULL;
        TRY(queue_mark(device_of(space, d), queue_of(space, d, LANE_OWN), &event));
        if (status == GSYNC_OK)
            status = exchange ? exchange_wait(exchange, event) : gsync_event_synchronize(event);
        if (status != GSYNC_OK) exchange_let_end(event);
        gsync_event_destroy(event);
    }
    TRY(status);
    /* An aborted NCCL ends its kernels as if they had succeeded. */
    return exchange && exchange_path(exchange) == GSYNC_DEVICE_PATH_NCCL
               ? gsync_exchange_synchronize(exchange)
               : GSYNC_OK;
}

/* The same elements of each device's buffer. */
struct places {
    gsync_memory at[SPACE_DEVICES_MAX];
};

/* Device d's start at element `first` + d x `step`. */
static struct places places_in(const struct space *space, const gsync_memory *buffers, gsync_dtype dtype,
                               size_t first, size_t step) {
    struct places places = {0};
    for (int d = 0; d < space->devices; d++)
        places.at[d] = memory_at(buffers[d], (first + d * step) * dtype_size(dtype));
    return places;
}

static gsync_op op_of(const struct transfer *transfer) { return transfer->sum ? GSYNC_SUM : GSYNC_AVG; }

static int divisor_of(const struct device_space *self, const struct transfer *transfer) {
    return transfer->sum ? 1 : self->ranks * self->space.devices;
}

static gsync_status allreduce_from(struct space *space, const struct transfer *transfer, size_t first) {
    struct places from = places_in(space, transfer->from, transfer->dtype, first, 0);
    struct places to = places_in(space, transfer->to, transfer->dtype, first, 0);
    return gsync_exchange_allreduce(self_of(space)->exchange, from.at, to.at, transfer->count - first,
                                    transfer->dtype, op_of(transfer), self_of(space)->own);
}

static gsync_status allreduce(struct space *space, const struct transfer *transfer) {
    return allreduce_from(space, transfer, 0);
}

/* Shards are even here. What is left over goes apart. */
static gsync_status reduce_shards(struct space *space, const struct transfer *transfer, bool whole) {
    struct device_space *self = self_of(space);
    size_t all = (size_t)self->ranks * space->devices, even = transfer->count / all;
    struct places shards =
        places_in(space, transfer->to, transfer->dtype, even * self->rank * space->devices, even);
    TRY(gsync_exchange_reduce_scatter(self->exchange, transfer->from, shards.at, even, transfer->dtype,
                                      op_of(transfer), self->own));
    if (whole)
        TRY(gsync_exchange_allgather(self->exchange, shards.at, transfer->to, even, transfer->dtype,
                                     self->own));
    return transfer->count % all ? allreduce_from(space, transfer, even * all) : GSYNC_OK;
}

static gsync_status gather_shards(struct space *space, const struct transfer *transfer) {
    struct device_space *self = self_of(space);
    size_t even = transfer->count / self->ranks, left = transfer->count % self->ranks;
    gsync_memory rest = memory_at(*transfer->to, (transfer->count - left) * dtype_size(transfer->dtype));
    TRY(gsync_exchange_allgather(self->exchange, transfer->to, transfer->to, even, transfer->dtype,
                                 self->own));
    return left ? gsync_exchange_broadcast(self->exchange, &rest, left, transfer->dtype, self->ranks - 1,
                                           self->own)
                : GSYNC_OK;
}

static gsync_status gather_and_reduce(struct space *space, const struct transfer *transfer,
                                      const void **copies) {
    struct device_space *self = self_of(space);
    TRY(gsync_exchange_allgather(self->exchange, transfer->from, self->gathered, transfer->count,
                                 transfer->dtype, self->own));
    /* A lone copy is not summed, which would rewrite its NaNs. */
    bool alone = self->ranks * space->devices == 1;
    if (alone) TRY(allreduce(space, transfer));
    for (int d = 0; !alone && d < space->devices; d++)
        TRY(exchange_sum_gathered(self->exchange, d, self->own[d], self->gathered[d], transfer->count,
                                  transfer->dtype, divisor_of(self, transfer), transfer->to[d]));
    *copies = self->shown;
    size_t bytes = transfer->count * dtype_size(transfer->dtype) * self->ranks * space->devices;
    if (!self->shown) return GSYNC_OK;
    TRY(exchange_wait_queue(self->exchange, device_of(space, 0), self->own[0]));
    return device_read_now(device_of(space, 0), self->own[0], self->shown, self->gathered[0], bytes);
}

static gsync_status compress(struct space *space, const struct transfer *transfer,
                             struct compressor *compressor, enum codec codec,
                             struct compressor_outcome *outcome) {
    struct device_space *self = self_of(space);
    bool several = space->devices > 1;
    struct device_source source = {{.count = transfer->count, .dtype = transfer->dtype},
                                   &self->residual,
                                   transfer->position,
                                   several ? self->local_sum : *transfer->from,
                                   *transfer->to,
                                   several ? dtype_wide(transfer->dtype) : transfer->dtype};
    exchange_note_own_path(self->exchange);
    if (several)
        TRY(exchange_sum_locally(self->exchange, transfer->from, transfer->count, transfer->dtype,
                                 self->local_sum, self->own));
    TRY(exchange_wait_queue(self->exchange, device_of(space, 0), self->own[0]));
    TRY(device_source_open(&source));
    TRY(compressor_allreduce(compressor, codec, &source.source, divisor_of(self, transfer), outcome));
    return several ? exchange_spread_locally(self->exchange, transfer->to, transfer->count, transfer->dtype,
                                             self->own)
                   : GSYNC_OK;
}

static gsync_status flush_residual(struct space *space, const struct transfer *transfer, bool *flushed) {
    struct device_space *self = self_of(space);
    *flushed = !self->residual.is_zero;
    if (!*flushed) return GSYNC_OK;
    for (int d = 1; d < space->devices; d++)
        TRY(move(space, d, LANE_OWN, vector_of(transfer->to[d], transfer->dtype, 0),
                 vector_of(transfer->from[d], transfer->dtype, 0), transfer->count, VECTOR_COPY));
    return device_residual_flush(&self->residual, transfer->position, *transfer->from, *transfer->to,
                                 transfer->count, transfer->dtype);
}

static void settle_residual(struct space *space, bool commit) {
    device_residual_settle(&self_of(space)->residual, commit);
}

static gsync_status read_residual(struct space *space, size_t first, size_t count, void *values) {
    return device_residual_read(&self_of(space)->residual, first, count, values);
}

static gsync_status clear_residual(struct space *space) {
    return device_residual_clear(&self_of(space)->residual);
}

static gsync_status add_residual(struct space *space, size_t first, size_t count, const void *values) {
    return device_residual_add(&self_of(space)->residual, first, count, values);
}

static gsync_device_path path(const struct space *space) {
    const gsync_exchange *exchange = ((const struct device_space *)space)->exchange;
    return exchange ? exchange_path(exchange) : GSYNC_DEVICE_PATH_AUTO;
}

static const struct space_calls DEVICE_CALLS = {
    .destroy = destroy,
    .attach = attach,
    .detach = detach,
    .accept = accept_tensor,
    .where = where,
    .alloc = alloc,
    .release = release,
    .zero = zero,
    .move = move,
    .read = read_memory,
    .write = write_memory,
    .sum_squares = sum_squares,
    .topk = topk,
    .record = record,
    .await = await,
    .finish = finish,
    .allreduce = allreduce,
    .reduce_shards = reduce_shards,
    .gather_shards = gather_shards,
    .gather_and_reduce = gather_and_reduce,
    .compress = compress,
    .residual_flush = flush_residual,
    .residual_settle = settle_residual,
    .residual_read = read_residual,
    .residual_clear = clear_residual,
    .residual_add = add_residual,
    .path = path,
};

static gsync_status allocate(struct device_space *self) {
    const struct space_needs *needs = &self->needs;
    gsync_device *const *devices = self->recipe.devices;
    for (int d = 0; d < self->space.devices; d++) {
        TRY(gsync_queue_create(devices[d], &self->own[d]));
        TRY(gsync_device_alloc(devices[d], VECTOR_SCRATCH_BYTES, &self->totals[d]));
        TRY(vector_prepare(devices[d]));
    }
    if (needs->topk_count) TRY(device_selection_create(devices[0], needs->k, &self->selection));
    if (needs->residual_count == 0) return GSYNC_OK;
    if (self->space.devices > 1)
        TRY(gsync_device_alloc(devices[0], needs->bucket_count * sizeof(double), &self->local_sum));
    return device_residual_create(devices[0], self->own[0], needs->residual_count, needs->bucket_count,
                                  &self->residual);
}

gsync_status space_create_device(const gsync_exchange *exchange, const struct space_needs *needs,
                                 struct space **space) {
    struct device_space *self = malloc(sizeof *self);
    if (!self) return FAIL_MEMORY("a reducer");
    const struct exchange_recipe *recipe = exchange_recipe(exchange);
    *self = (struct device_space){.space = {&DEVICE_CALLS, .devices = recipe->count},
                                  .needs = *needs,
                                  .recipe = *recipe,
                                  .residual.is_zero = true,
                                  .lock = PTHREAD_MUTEX_INITIALIZER};
    struct saved_error error;
    error_save(allocate(self), &error);
    if (error.status == GSYNC_OK) *space = &self->space;
    else destroy(&self->space);
    return error_restore(&error);
}
