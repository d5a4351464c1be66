/* The two backends that come with the library, and the optimizer's calls to any. */
#include <gradsync/collectives.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/sized.h"
#include "optimizer/optimizer.h"

static gsync_group *group_of(void *reducer) { return ((gsync_reducer *)reducer)->group; }

static int reducer_rank(void *reducer) { return gsync_rank(group_of(reducer)); }
static int reducer_ranks(void *reducer) { return gsync_world_size(group_of(reducer)); }
static gsync_status reducer_barrier(void *reducer) { return gsync_barrier(group_of(reducer)); }

static gsync_status reducer_allreduce(void *reducer, void *buffer, size_t count, gsync_dtype dtype) {
    return gsync_allreduce(group_of(reducer), buffer, buffer, count, dtype, GSYNC_SUM);
}

static gsync_status reducer_broadcast(void *reducer, void *buffer, size_t bytes, int root) {
    return gsync_broadcast(group_of(reducer), buffer, bytes, GSYNC_U8, root);
}

static gsync_status reducer_gather(void *reducer, const void *send, void *recv, size_t bytes, int root) {
    return gsync_gather(group_of(reducer), send, recv, bytes, GSYNC_U8, root);
}

static gsync_status reducer_scatter(void *reducer, const void *send, void *recv, size_t bytes, int root) {
    return gsync_scatter(group_of(reducer), send, recv, bytes, GSYNC_U8, root);
}

gsync_status gsync_optimizer_backend_from_reducer(gsync_reducer *reducer, gsync_optimizer_backend *backend) {
    if (!reducer) return FAIL(GSYNC_ERR_ARGUMENT, "the reducer is NULL");
    gsync_optimizer_backend table = {
        sizeof table,      reducer,        reducer_rank,    reducer_ranks,   reducer_allreduce,
        reducer_broadcast, reducer_gather, reducer_scatter, reducer_barrier, reducer};
    return sized_write("gsync_optimizer_backend", &table, sizeof table, backend);
}

static int single_rank(UNUSED void *context) { return 0; }
static int single_ranks(UNUSED void *context) { return 1; }
static gsync_status single_barrier(UNUSED void *context) { return GSYNC_OK; }

static gsync_status single_allreduce(UNUSED void *context, UNUSED void *buffer, UNUSED size_t count,
                                     UNUSED gsync_dtype dtype) {
    return GSYNC_OK;
}

static gsync_status single_broadcast(UNUSED void *context, UNUSED void *buffer, UNUSED size_t bytes,
                                     int root) {
    return root == 0 ? GSYNC_OK
                     : FAIL(GSYNC_ERR_ARGUMENT, "root is %d, but a single process is rank 0", root);
}

static gsync_status single_copy(void *context, const void *send, void *recv, size_t bytes, int root) {
    TRY(single_broadcast(context, recv, bytes, root));
    if (bytes) memmove(recv, send, bytes);
    return GSYNC_OK;
}

gsync_status gsync_optimizer_backend_single(gsync_optimizer_backend *backend) {
    gsync_optimizer_backend table = {
        sizeof table,     NULL,        single_rank, single_ranks,   single_allreduce,
        single_broadcast, single_copy, single_copy, single_barrier, NULL};
    return sized_write("gsync_optimizer_backend", &table, sizeof table, backend);
}

gsync_status backend_read(const gsync_optimizer_backend *given, gsync_optimizer_backend *backend) {
    if (!given) return FAIL(GSYNC_ERR_ARGUMENT, "the backend is NULL");
    TRY(sized_read("gsync_optimizer_backend", given, backend, sizeof *backend));
    const char *missing = !backend->rank         ? "rank"
                          : !backend->world_size ? "world_size"
                          : !backend->allreduce  ? "allreduce"
                          : !backend->broadcast  ? "broadcast"
                          : !backend->gather     ? "gather"
                          : !backend->scatter    ? "scatter"
                          : !backend->barrier    ? "barrier"
                                                 : NULL;
    return missing ? FAIL(GSYNC_ERR_ARGUMENT, "the backend's %s is NULL", missing) : GSYNC_OK;
}

static uint64_t last_error_digest(void) {
    return hash_bytes(gsync_last_error(), strlen(gsync_last_error()), 0);
}

/* A program's own backend cannot set a message, unless it failed in a call of ours. */
static gsync_status explain(const gsync_optimizer *optimizer, const char *call, uint64_t error_before,
                            gsync_status status) {
    if (status == GSYNC_OK || last_error_digest() != error_before) return status;
    if (optimizer->backend.reducer) TRY(gsync_group_status(optimizer->backend.reducer->group));
    return FAIL(status, "the backend's %s failed: %s", call, gsync_status_name(status));
}

#define CALL_BACKEND(optimizer, call, ...)                                           \
    do {                                                                             \
        const gsync_optimizer *caller_ = (optimizer);                                \
        uint64_t before_ = last_error_digest();                                      \
        return explain(caller_, #call, before_, caller_->backend.call(__VA_ARGS__)); \
    } while (0)

static void *context_of(const gsync_optimizer *optimizer) { return optimizer->backend.context; }

static gsync_status backend_gather(void *optimizer, const void *send, void *recv, size_t bytes, int root) {
    CALL_BACKEND(optimizer, gather, context_of(optimizer), send, recv, bytes, root);
}

static gsync_status backend_broadcast(void *optimizer, void *buffer, size_t bytes, int root) {
    CALL_BACKEND(optimizer, broadcast, context_of(optimizer), buffer, bytes, root);
}

gsync_status backend_allreduce(gsync_optimizer *optimizer, void *buffer, size_t count, gsync_dtype dtype) {
    CALL_BACKEND(optimizer, allreduce, context_of(optimizer), buffer, count, dtype);
}

gsync_status backend_scatter(gsync_optimizer *optimizer, const void *send, void *recv,
                             size_t bytes_per_rank) {
    CALL_BACKEND(optimizer, scatter, context_of(optimizer), send, recv, bytes_per_rank, 0);
}

gsync_status backend_barrier(gsync_optimizer *optimizer) {
    CALL_BACKEND(optimizer, barrier, context_of(optimizer));
}

gsync_status backend_connect(gsync_optimizer *optimizer) {
    int rank = optimizer->backend.rank(context_of(optimizer));
    int ranks = optimizer->backend.world_size(context_of(optimizer));
    if (rank < 0 || rank >= ranks)
        return FAIL(GSYNC_ERR_ARGUMENT, "the backend says it is rank %d of %d", rank, ranks);
    struct report *reports = calloc((size_t)ranks, sizeof *reports);
    if (!reports) return FAIL_MEMORY("an optimizer");
    free(optimizer->reports);
    optimizer->reports = reports;
    optimizer->channel = (struct channel){optimizer, rank, ranks, backend_gather, backend_broadcast};
    return GSYNC_OK;
}

static void add_report(struct report *total, const struct report *report) {
    total->differs |= report->digest != total->digest;
    if (report->step > total->step) total->owes = 0;
    if (report->step >= total->step) total->owes |= report->owes, total->step = report->step;
    total->reduced.weight += report->reduced.weight;
    total->reduced.micro_batches += report->reduced.micro_batches;
    squares_add(&total->squares, report->squares);
    total->next_weight += report->next_weight;
}

/* One rank adds, so that all get the same bits. */
gsync_status backend_total(gsync_optimizer *optimizer, struct report *report) {
    TRY(backend_gather(optimizer, report, optimizer->reports, sizeof *report, 0));
    for (int rank = 1; optimizer->channel.rank == 0 && rank < optimizer->channel.ranks; rank++)
        add_report(report, &optimizer->reports[rank]);
    return backend_broadcast(optimizer, report, sizeof *report, 0);
}
