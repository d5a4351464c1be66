/* Our own path. A call moves in chunks, and one local device looks after each:
 *
 *   collect   it copies the chunk from its peers, combines the copies, and sends the result to the host;
 *   cross     the group's collective runs on that host memory;
 *   deliver   it takes the result back, divides and rounds it, and its peers copy it.
 *
 * The three steps of neighbouring chunks overlap. With one rank nothing touches the host, and the call only
 * queues work. Partial sums stay wide until the last step, and follow the sum tree. */
#include <gradsync/collectives.h>

#include "base/types.h"
#include "exchange/state.h"

struct chunk {
    size_t first, count;
    int owner, slot;
};

static gsync_memory element_at(gsync_memory memory, size_t index, gsync_dtype dtype) {
    return memory_at(memory, index * dtype_size(dtype));
}

static gsync_status pull(gsync_exchange *exchange, const struct port *port, gsync_queue *queue,
                         gsync_memory to, int source, gsync_memory from, size_t bytes) {
    exchange->peer_bytes += bytes;
    return gsync_device_copy(port->device, queue, to, exchange->ports[source].device, from, bytes);
}

/* `how` gives the output, the types, the operation and the divisor. */
static gsync_status combine_devices(gsync_exchange *exchange, int owner, const gsync_memory *buffers,
                                    size_t first, size_t count, struct combination how) {
    const struct port *port = &exchange->ports[owner];
    for (int d = 0; d < exchange->devices; d++)
        if (d != owner)
            TRY(pull(exchange, port, port->collecting, element_at(port->gathered, d * count, how.in_type), d,
                     element_at(buffers[d], first, how.in_type), count * dtype_size(how.in_type)));
    how.mine = element_at(buffers[owner], first, how.in_type);
    how.others = port->gathered;
    how.tree = port->trees;
    how.stride = count;
    how.own = owner;
    how.inputs = exchange->devices;
    return vector_combine(port->device, port->collecting, &how, count);
}

/* The other devices copy a range of the owner's buffer, once `queue` has written it. */
static gsync_status spread(gsync_exchange *exchange, int owner, gsync_queue *queue,
                           const gsync_memory *buffers, size_t offset, size_t bytes) {
    for (int d = 0; d < exchange->devices; d++) {
        const struct port *port = &exchange->ports[d];
        if (d == owner) continue;
        TRY(queue_follow(port->device, port->delivering, exchange->ports[owner].device, queue));
        TRY(pull(exchange, port, port->delivering, memory_at(buffers[d], offset), owner,
                 memory_at(buffers[owner], offset), bytes));
    }
    return GSYNC_OK;
}

static bool reduces(const struct call_signature *call) {
    return call->kind == CALL_ALLREDUCE || call->kind == CALL_REDUCE_SCATTER;
}

static bool has_parts(const struct call_signature *call) {
    return call->kind == CALL_ALLGATHER || call->kind == CALL_REDUCE_SCATTER;
}

static gsync_dtype staged_type(const gsync_exchange *exchange, const struct call_signature *call) {
    if (!reduces(call) || exchange->devices == 1) return call->dtype;
    return is_narrow_mean(call->dtype, call->op) ? GSYNC_I64 : dtype_wide(call->dtype);
}

static uint32_t divisor_of(const gsync_exchange *exchange, const struct call_signature *call) {
    return call->op == GSYNC_AVG ? exchange->ranks * exchange->devices : 1;
}

/* Where the chunk lies in a buffer with a part for every device, for the owner's counterpart on `rank`. */
static size_t place_in_whole(const gsync_exchange *exchange, const struct call_signature *call,
                             struct chunk chunk, int rank) {
    return chunk.first +
           (has_parts(call) ? call->count * ((size_t)rank * exchange->devices + chunk.owner) : 0);
}

static gsync_status run_alone(gsync_exchange *exchange, const struct device_call *job, struct chunk chunk) {
    const struct call_signature *call = &job->call;
    const struct port *port = &exchange->ports[chunk.owner];
    size_t size = dtype_size(call->dtype), place = place_in_whole(exchange, call, chunk, 0);
    bool scatters = call->kind == CALL_REDUCE_SCATTER;
    gsync_memory to = element_at(job->recv[chunk.owner], scatters ? chunk.first : place, call->dtype);
    gsync_memory from = element_at(job->send[chunk.owner], scatters ? place : chunk.first, call->dtype);
    if (reduces(call) && exchange->devices > 1)
        TRY(combine_devices(exchange, chunk.owner, job->send, place, chunk.count,
                            (struct combination){.out = to,
                                                 .in_type = call->dtype,
                                                 .out_type = call->dtype,
                                                 .op = call->op,
                                                 .divisor = divisor_of(exchange, call)}));
    else if (to.handle != from.handle || to.offset != from.offset)
        TRY(gsync_device_copy(port->device, port->collecting, to, port->device, from, chunk.count * size));
    return scatters
               ? GSYNC_OK
               : spread(exchange, chunk.owner, port->collecting, job->recv, place * size, chunk.count * size);
}

static char *staging_of(const gsync_exchange *exchange, struct chunk chunk) {
    return exchange->ports[chunk.owner].staging + chunk.slot * exchange->chunk_bytes;
}

static gsync_memory partials_of(const gsync_exchange *exchange, struct chunk chunk) {
    return memory_at(exchange->ports[chunk.owner].partials, chunk.slot * exchange->chunk_bytes);
}

static bool is_root_here(const gsync_exchange *exchange, const struct call_signature *call) {
    return call->root / exchange->devices == exchange->rank;
}

static gsync_status collect(gsync_exchange *exchange, const struct device_call *job, struct chunk chunk) {
    const struct call_signature *call = &job->call;
    const struct port *port = &exchange->ports[chunk.owner];
    gsync_dtype staged = staged_type(exchange, call);
    size_t bytes = chunk.count * dtype_size(staged);
    int pieces = call->kind == CALL_REDUCE_SCATTER
                     ? exchange->ranks
                     : call->kind != CALL_BROADCAST || is_root_here(exchange, call);
    TRY(exchange_wait(exchange, exchange->slot_events[chunk.slot]));
    for (int piece = 0; piece < pieces; piece++) {
        size_t first = reduces(call) ? place_in_whole(exchange, call, chunk, piece) : chunk.first;
        gsync_memory from = element_at(job->send[chunk.owner], first, call->dtype);
        if (reduces(call) && exchange->devices > 1) {
            from = partials_of(exchange, chunk);
            TRY(combine_devices(
                exchange, chunk.owner, job->send, first, chunk.count,
                (struct combination){
                    .out = from, .in_type = call->dtype, .out_type = staged, .op = call->op, .divisor = 1}));
        }
        char *to =
            staging_of(exchange, chunk) + bytes * (call->kind == CALL_ALLGATHER ? exchange->rank : piece);
        TRY(gsync_device_read(port->device, port->collecting, to, from, bytes));
        exchange->staged_bytes += bytes;
    }
    return queue_mark(port->device, port->collecting, &exchange->slot_events[chunk.slot]);
}

static gsync_status cross(gsync_exchange *exchange, const struct call_signature *call, struct chunk chunk) {
    gsync_dtype staged = staged_type(exchange, call);
    gsync_op op = call->op == GSYNC_AVG && exchange->devices > 1 ? GSYNC_SUM : call->op;
    char *all = staging_of(exchange, chunk);
    TRY(exchange_wait(exchange, exchange->slot_events[chunk.slot]));
    if (call->kind == CALL_BROADCAST)
        return gsync_broadcast(exchange->group, all, chunk.count, staged, call->root / exchange->devices);
    if (call->kind == CALL_ALLREDUCE)
        return gsync_allreduce(exchange->group, all, all, chunk.count, staged, op);
    char *ours = all + exchange->rank * chunk.count * dtype_size(staged);
    if (call->kind == CALL_ALLGATHER) return gsync_allgather(exchange->group, ours, all, chunk.count, staged);
    return gsync_reduce_scatter(exchange->group, all, ours, chunk.count, staged, op);
}

static gsync_status take_back(gsync_exchange *exchange, const struct call_signature *call, struct chunk chunk,
                              gsync_memory to, const void *from) {
    const struct port *port = &exchange->ports[chunk.owner];
    gsync_dtype staged = staged_type(exchange, call);
    bool finishes = reduces(call) && exchange->devices > 1;
    gsync_memory partials = partials_of(exchange, chunk);
    TRY(gsync_device_write(port->device, port->delivering, finishes ? partials : to, from,
                           chunk.count * dtype_size(staged)));
    if (!finishes) return GSYNC_OK;
    struct combination how = {.out = to,
                              .mine = partials,
                              .tree = port->trees,
                              .inputs = 1,
                              .in_type = staged,
                              .out_type = call->dtype,
                              .op = call->op,
                              .divisor = divisor_of(exchange, call)};
    return vector_combine(port->device, port->delivering, &how, chunk.count);
}

static gsync_status deliver(gsync_exchange *exchange, const struct device_call *job, struct chunk chunk) {
    const struct call_signature *call = &job->call;
    const struct port *port = &exchange->ports[chunk.owner];
    size_t size = dtype_size(call->dtype), bytes = chunk.count * dtype_size(staged_type(exchange, call));
    bool scatters = call->kind == CALL_REDUCE_SCATTER;
    for (int piece = 0; piece < (call->kind == CALL_ALLGATHER ? exchange->ranks : 1); piece++) {
        size_t first = scatters ? chunk.first : place_in_whole(exchange, call, chunk, piece);
        if (call->kind != CALL_BROADCAST || !is_root_here(exchange, call))
            TRY(take_back(exchange, call, chunk, element_at(job->recv[chunk.owner], first, call->dtype),
                          staging_of(exchange, chunk) + bytes * (scatters ? exchange->rank : piece)));
        if (!scatters)
            TRY(spread(exchange, chunk.owner, port->delivering, job->recv, first * size, chunk.count * size));
    }
    return queue_mark(port->device, port->delivering, &exchange->slot_events[chunk.slot]);
}

/* Where one device cannot wait for another, the host does, and the caller's kernels may never end. */
static gsync_status follow_caller(gsync_exchange *exchange, const struct port *port, gsync_device *source,
                                  gsync_queue *earlier) {
    return device_reaches(port->device, source)
               ? queue_follow(port->device, port->collecting, source, earlier)
               : exchange_wait_queue(exchange, source, earlier);
}

/* Our queues wait for all of the caller's, by way of the first. */
static gsync_status begin(gsync_exchange *exchange, gsync_queue *const *queues) {
    const struct port *hub = &exchange->ports[0];
    for (int d = 0; d < exchange->devices; d++)
        TRY(follow_caller(exchange, hub, exchange->ports[d].device, queues[d]));
    for (int d = 1; d < exchange->devices; d++)
        TRY(follow_caller(exchange, &exchange->ports[d], hub->device, hub->collecting));
    return GSYNC_OK;
}

static gsync_status end(gsync_exchange *exchange, gsync_queue *const *queues) {
    const struct port *hub = &exchange->ports[0];
    for (int d = 0; d < exchange->devices; d++) {
        const struct port *port = &exchange->ports[d];
        if (exchange->ranks == 1 || exchange->devices > 1)
            TRY(queue_follow(hub->device, hub->delivering, port->device, port->collecting));
        TRY(queue_follow(hub->device, hub->delivering, port->device, port->delivering));
    }
    if (exchange->nccl && exchange->last)
        TRY(gsync_queue_wait_event(hub->device, hub->delivering, exchange->last));
    TRY(queue_mark(hub->device, hub->delivering, &exchange->last));
    for (int d = 0; d < exchange->devices; d++)
        TRY(gsync_queue_wait_event(exchange->ports[d].device, queues[d], exchange->last));
    return GSYNC_OK;
}

/* With parts, each device looks after its own; otherwise they take turns. */
static struct chunk chunk_at(const gsync_exchange *exchange, const struct call_signature *call, size_t step,
                             size_t index) {
    size_t first = step * (has_parts(call) ? index / exchange->devices : index);
    int owner = (int)((call->kind == CALL_BROADCAST ? (size_t)call->root : index) % exchange->devices);
    return (struct chunk){first, min_size(step, call->count - first), owner, (int)(index % SLOTS)};
}

gsync_status staged_run(gsync_exchange *exchange, const struct device_call *call) {
    const struct call_signature *id = &call->call;
    size_t step =
        exchange->chunk_bytes / dtype_size(staged_type(exchange, id)) / (has_parts(id) ? exchange->ranks : 1);
    size_t chunks = divide_up(id->count, step) * (has_parts(id) ? exchange->devices : 1);
    TRY(begin(exchange, call->queues));
    for (size_t c = 0; c < chunks && exchange->ranks == 1; c++)
        TRY(run_alone(exchange, call, chunk_at(exchange, id, step, c)));
    for (size_t c = 0; c <= chunks && exchange->ranks > 1; c++) {
        if (c < chunks) TRY(collect(exchange, call, chunk_at(exchange, id, step, c)));
        if (c == 0) continue;
        TRY(cross(exchange, id, chunk_at(exchange, id, step, c - 1)));
        TRY(deliver(exchange, call, chunk_at(exchange, id, step, c - 1)));
    }
    return end(exchange, call->queues);
}

gsync_status exchange_sum_locally(gsync_exchange *exchange, const gsync_memory *buffers, size_t count,
                                  gsync_dtype dtype, gsync_memory total, gsync_queue *const *queues) {
    size_t step = exchange->chunk_bytes / dtype_size(dtype);
    TRY(begin(exchange, queues));
    for (size_t first = 0; first < count; first += step)
        TRY(combine_devices(exchange, 0, buffers, first, min_size(step, count - first),
                            (struct combination){.out = element_at(total, first, dtype_wide(dtype)),
                                                 .in_type = dtype,
                                                 .out_type = dtype_wide(dtype),
                                                 .op = GSYNC_SUM,
                                                 .divisor = 1}));
    return end(exchange, queues);
}

gsync_status exchange_spread_locally(gsync_exchange *exchange, const gsync_memory *buffers, size_t count,
                                     gsync_dtype dtype, gsync_queue *const *queues) {
    TRY(begin(exchange, queues));
    TRY(spread(exchange, 0, exchange->ports[0].collecting, buffers, 0, count * dtype_size(dtype)));
    return end(exchange, queues);
}

gsync_status exchange_sum_gathered(gsync_exchange *exchange, int device, gsync_queue *queue,
                                   gsync_memory gathered, size_t count, gsync_dtype dtype, int divisor,
                                   gsync_memory to) {
    const struct port *port = &exchange->ports[device];
    struct combination how = {.out = to,
                              .mine = gathered,
                              .others = gathered,
                              .tree = memory_at(port->trees, exchange->devices * sizeof(uint32_t)),
                              .stride = count,
                              .inputs = exchange->ranks * exchange->devices,
                              .in_type = dtype,
                              .out_type = dtype,
                              .op = GSYNC_SUM,
                              .divisor = divisor};
    return vector_combine(port->device, queue, &how, count);
}
