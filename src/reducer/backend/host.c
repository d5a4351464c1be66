/* The space of plain host memory. Nothing is queued: every call is done when it returns. */
#include <stdlib.h>

#include "base/types.h"
#include "compress/residual.h"
#include "group/group.h"
#include "kernels/reduce.h"
#include "kernels/topk.h"
#include "reducer/backend/backend.h"
#include "reducer/backend/host_vector.h"

/* Elements summed at a time where each host's partial sum needs room. */
enum { PARTIAL_COUNT = 2048 };

/* A slab of this size and its tensors do not fit one rank's share of a cache. */
enum { STREAMED_SLAB_BYTES = 16 << 20 };

struct host_space {
    struct space space;
    struct space_needs needs;
    struct residual *residual;
    void *topk_scratch;

    gsync_group *group;
    size_t *shard_counts;
    void *gathered;
    double *partials;
    const void **inputs;
    bool *all_wide;
};

static struct host_space *host_of(struct space *space) { return (struct host_space *)space; }

static void host_detach(struct space *space) {
    struct host_space *host = host_of(space);
    free(host->shard_counts);
    gsync_free(NULL, host->gathered);
    free(host->partials);
    free(host->inputs);
    free(host->all_wide);
    *host = (struct host_space){host->space, host->needs, host->residual, .topk_scratch = host->topk_scratch};
}

static gsync_status host_attach(struct space *space, gsync_group *group) {
    struct host_space *host = host_of(space);
    size_t ranks = (size_t)gsync_world_size(group);
    host->group = group;
    host->shard_counts = calloc(ranks, sizeof *host->shard_counts);
    if (!host->shard_counts) return FAIL_MEMORY("the shards");
    if (host->needs.gather_bytes == 0) return GSYNC_OK;

    const int *order, *starts;
    size_t hosts = (size_t)group_sum_tree(group, &order, &starts);
    host->partials = calloc(hosts * PARTIAL_COUNT, sizeof *host->partials);
    host->inputs = calloc(ranks, sizeof *host->inputs);
    host->all_wide = malloc(hosts * sizeof *host->all_wide);
    if (!host->partials || !host->inputs || !host->all_wide) return FAIL_MEMORY("the gathered copies");
    for (size_t i = 0; i < hosts; i++) host->all_wide[i] = true;
    return gsync_alloc(group, ranks * host->needs.gather_bytes, &host->gathered);
}

static void host_destroy(struct space *space) {
    host_detach(space);
    if (host_of(space)->residual) residual_destroy(host_of(space)->residual);
    free(host_of(space)->topk_scratch);
    free(space);
}

static gsync_status host_accept(UNUSED struct space *space, UNUSED int device, DLDevice where,
                                UNUSED gsync_memory lowest, UNUSED size_t bytes) {
    if (where.device_type == kDLCPU || where.device_type == kDLCUDAHost) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT,
                "it lies on DLPack device type %d, not the host: that needs config.exchange",
                (int)where.device_type);
}

static DLDevice host_where(UNUSED const struct space *space, UNUSED int device) {
    return (DLDevice){kDLCPU, 0};
}

static gsync_status host_alloc(struct space *space, UNUSED int device, size_t bytes, gsync_memory *memory) {
    *memory = (gsync_memory){0};
    if (host_of(space)->needs.shared)
        return gsync_alloc(host_of(space)->group, max_size(bytes, 1), &memory->handle);
    memory->handle = calloc(max_size(bytes, 1), 1);
    return memory->handle ? GSYNC_OK : FAIL_MEMORY("the gradients");
}

static void host_release(struct space *space, UNUSED int device, gsync_memory memory) {
    if (host_of(space)->needs.shared) gsync_free(NULL, memory.handle);
    else free(memory.handle);
}

static gsync_status host_zero(UNUSED struct space *space, UNUSED int device, UNUSED enum lane lane,
                              gsync_memory to, size_t bytes) {
    if (bytes) memset(host_address(to), 0, bytes);
    return GSYNC_OK;
}

static gsync_status host_move_now(struct space *space, UNUSED int device, enum lane lane, struct vector to,
                                  struct vector from, size_t count, struct vector_step step) {
    if (lane == LANE_CALLER && space->slab_bytes >= STREAMED_SLAB_BYTES) host_stream(to, from, count, step);
    else host_move(to, from, count, step);
    return GSYNC_OK;
}

static gsync_status host_read(UNUSED struct space *space, UNUSED int device, void *to, gsync_memory from,
                              size_t bytes) {
    memcpy(to, (char *)from.handle + from.offset, bytes);
    return GSYNC_OK;
}

static gsync_status host_write(UNUSED struct space *space, UNUSED int device, gsync_memory to,
                               const void *from, size_t bytes) {
    memcpy((char *)to.handle + to.offset, from, bytes);
    return GSYNC_OK;
}

static gsync_status host_squares(UNUSED struct space *space, UNUSED int device, struct vector from,
                                 size_t count, double *sum) {
    *sum = host_sum_squares(from, count);
    return GSYNC_OK;
}

static gsync_status host_topk(struct space *space, gsync_memory values, size_t count, gsync_dtype dtype,
                              size_t k, void *out_values, int32_t *out_indices) {
    kernel_topk(host_address(values), count, dtype, k, host_of(space)->topk_scratch, out_values, out_indices);
    return GSYNC_OK;
}

static gsync_status host_record(UNUSED struct space *space, UNUSED int device, gsync_event **event) {
    *event = NULL;
    return GSYNC_OK;
}

static gsync_status host_await(UNUSED struct space *space, UNUSED int device, UNUSED gsync_event *event) {
    return GSYNC_OK;
}

static gsync_status host_finish(UNUSED struct space *space) { return GSYNC_OK; }

static gsync_op op_of(const struct transfer *transfer) { return transfer->sum ? GSYNC_SUM : GSYNC_AVG; }

static int divisor_of(const struct host_space *host, const struct transfer *transfer) {
    return transfer->sum ? 1 : gsync_world_size(host->group);
}

static gsync_status host_allreduce(struct space *space, const struct transfer *transfer) {
    return gsync_allreduce(host_of(space)->group, host_address(*transfer->from), host_address(*transfer->to),
                           transfer->count, transfer->dtype, op_of(transfer));
}

/* Fills in shard_counts, and returns this rank's shard of the result. */
static void *split_in_shards(struct host_space *host, const struct transfer *transfer) {
    int ranks = gsync_world_size(host->group);
    for (int rank = 0; rank < ranks; rank++)
        host->shard_counts[rank] = shard_of(transfer->count, rank, ranks).count;
    size_t first = shard_of(transfer->count, gsync_rank(host->group), ranks).start;
    return host_address(memory_at(*transfer->to, first * dtype_size(transfer->dtype)));
}

static gsync_status host_gather_shards(struct space *space, const struct transfer *transfer) {
    struct host_space *host = host_of(space);
    void *mine = split_in_shards(host, transfer);
    return gsync_allgatherv(host->group, mine, host_address(*transfer->to), host->shard_counts,
                            transfer->dtype);
}

static gsync_status host_reduce_shards(struct space *space, const struct transfer *transfer, bool whole) {
    struct host_space *host = host_of(space);
    void *mine = split_in_shards(host, transfer);
    TRY(gsync_reduce_scatterv(host->group, host_address(*transfer->from), mine, host->shard_counts,
                              transfer->dtype, op_of(transfer)));
    return whole ? host_gather_shards(space, transfer) : GSYNC_OK;
}

/* Sums `part` of the gathered copies along the group's tree: within each host, then over the hosts. */
static void sum_gathered(struct host_space *host, const struct transfer *transfer, struct range part) {
    const int *order, *starts;
    int hosts = group_sum_tree(host->group, &order, &starts);
    size_t size = dtype_size(transfer->dtype);
    void *output = NULL;
    struct reduction sum = {transfer->dtype, GSYNC_SUM, .output_count = 1, .outputs = &output};
    for (int i = 0; i < starts[hosts]; i++)
        host->inputs[i] = (char *)host->gathered + ((size_t)order[i] * transfer->count + part.start) * size;
    sum.wide_output = true;
    for (int h = 0; hosts > 1 && h < hosts; h++) {
        output = host->partials + (size_t)h * PARTIAL_COUNT;
        sum.inputs = host->inputs + starts[h];
        sum.input_count = starts[h + 1] - starts[h];
        kernel_reduce(&sum, part.count);
        host->inputs[h] = output;
    }
    output = host_address(memory_at(*transfer->to, part.start * size));
    sum.inputs = host->inputs;
    sum.input_count = hosts > 1 ? hosts : starts[1];
    sum.wide_inputs = hosts > 1 ? host->all_wide : NULL;
    sum.wide_output = false;
    sum.divisor = divisor_of(host, transfer);
    kernel_reduce(&sum, part.count);
}

static gsync_status host_gather_and_reduce(struct space *space, const struct transfer *transfer,
                                           const void **copies) {
    struct host_space *host = host_of(space);
    TRY(gsync_allgather(host->group, host_address(*transfer->from), host->gathered, transfer->count,
                        transfer->dtype));
    *copies = host->gathered;
    /* A lone copy is not summed, which would rewrite its NaNs. */
    if (gsync_world_size(host->group) == 1) return host_allreduce(space, transfer);
    for (size_t first = 0; first < transfer->count; first += PARTIAL_COUNT)
        sum_gathered(host, transfer, (struct range){first, min_size(PARTIAL_COUNT, transfer->count - first)});
    return GSYNC_OK;
}

static gsync_status host_compress(struct space *space, const struct transfer *transfer,
                                  struct compressor *compressor, enum codec codec,
                                  struct compressor_outcome *outcome) {
    struct host_space *host = host_of(space);
    struct host_source source =
        residual_source(host->residual, transfer->position, host_address(*transfer->from),
                        host_address(*transfer->to), transfer->count, transfer->dtype);
    return compressor_allreduce(compressor, codec, &source.source, divisor_of(host, transfer), outcome);
}

static gsync_status host_residual_flush(struct space *space, const struct transfer *transfer, bool *flushed) {
    struct residual *residual = host_of(space)->residual;
    *flushed = residual_is_pending(residual, transfer->position, transfer->count);
    if (!*flushed) return GSYNC_OK;
    host_move(vector_of(*transfer->to, transfer->dtype, 0), vector_of(*transfer->from, transfer->dtype, 0),
              transfer->count, VECTOR_COPY);
    residual_flush(residual, transfer->position, host_address(*transfer->to), transfer->count,
                   transfer->dtype);
    return GSYNC_OK;
}

static void host_residual_settle(struct space *space, bool commit) {
    if (commit) residual_commit(host_of(space)->residual);
    else residual_discard(host_of(space)->residual);
}

static gsync_status host_residual_read(struct space *space, size_t first, size_t count, void *values) {
    memcpy(values, residual_values(host_of(space)->residual) + first, count * sizeof(float));
    return GSYNC_OK;
}

static gsync_status host_residual_clear(struct space *space) {
    residual_clear(host_of(space)->residual);
    return GSYNC_OK;
}

static gsync_status host_residual_add(struct space *space, size_t first, size_t count, const void *values) {
    residual_add(host_of(space)->residual, first, values, count);
    return GSYNC_OK;
}

static gsync_device_path host_path(UNUSED const struct space *space) { return GSYNC_DEVICE_PATH_AUTO; }

static const struct space_calls HOST_CALLS = {
    .destroy = host_destroy,
    .attach = host_attach,
    .detach = host_detach,
    .accept = host_accept,
    .where = host_where,
    .alloc = host_alloc,
    .release = host_release,
    .zero = host_zero,
    .move = host_move_now,
    .read = host_read,
    .write = host_write,
    .sum_squares = host_squares,
    .topk = host_topk,
    .record = host_record,
    .await = host_await,
    .finish = host_finish,
    .allreduce = host_allreduce,
    .reduce_shards = host_reduce_shards,
    .gather_shards = host_gather_shards,
    .gather_and_reduce = host_gather_and_reduce,
    .compress = host_compress,
    .residual_flush = host_residual_flush,
    .residual_settle = host_residual_settle,
    .residual_read = host_residual_read,
    .residual_clear = host_residual_clear,
    .residual_add = host_residual_add,
    .path = host_path,
};

static gsync_status allocate_for_compression(struct host_space *host) {
    if (host->needs.residual_count) TRY(residual_create(host->needs.residual_count, &host->residual));
    if (host->needs.topk_count == 0) return GSYNC_OK;
    host->topk_scratch = malloc(topk_scratch_bytes(host->needs.topk_count, host->needs.k));
    return host->topk_scratch ? GSYNC_OK : FAIL_MEMORY("top-k");
}

gsync_status space_create_host(const struct space_needs *needs, struct space **space) {
    struct host_space *host = malloc(sizeof *host);
    if (!host) return FAIL_MEMORY("a reducer");
    *host = (struct host_space){.space = {&HOST_CALLS, .devices = 1, .is_host = true}, .needs = *needs};
    gsync_status status = allocate_for_compression(host);
    if (status == GSYNC_OK) *space = &host->space;
    else host_destroy(&host->space);
    return status;
}
