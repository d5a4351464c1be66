/* The two gsync_optimizer_backend tables that come with the library, and the optimizer's calls into any such
 * table. */
#include <gradsync/collectives.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/sized.h"
#include "kernels/float_mode.h"
#include "optimizer/optimizer.h"

#define UNUSED __attribute__((unused))

static int reducer_rank(void *reducer) { return gsync_rank(reducer_group(reducer)); }
static int reducer_ranks(void *reducer) { return gsync_world_size(reducer_group(reducer)); }
static gsync_status reducer_barrier(void *reducer) { return gsync_barrier(reducer_group(reducer)); }

static gsync_status reducer_allreduce(void *reducer, void *buffer, size_t count, gsync_dtype dtype) {
    return gsync_allreduce(reducer_group(reducer), buffer, buffer, count, dtype, GSYNC_SUM);
}

static gsync_status reducer_broadcast(void *reducer, void *buffer, size_t bytes, int root) {
    return gsync_broadcast(reducer_group(reducer), buffer, bytes, GSYNC_U8, root);
}

static gsync_status reducer_gather(void *reducer, const void *send, void *recv, size_t bytes, int root) {
    return gsync_gather(reducer_group(reducer), send, recv, bytes, GSYNC_U8, root);
}

static gsync_status reducer_scatter(void *reducer, const void *send, void *recv, size_t bytes, int root) {
    return gsync_scatter(reducer_group(reducer), send, recv, bytes, GSYNC_U8, root);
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

gsync_status optimizer_read_backend(const gsync_optimizer_backend *given, gsync_optimizer_backend *backend) {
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

/* A program's own backend cannot set our error message, unless it failed inside one of our calls. So if the
 * message has not changed, this supplies one. */
static gsync_status explain(const gsync_optimizer *optimizer, const char *call, uint64_t error_before,
                            gsync_status status) {
    if (status == GSYNC_OK || last_error_digest() != error_before) return status;
    if (optimizer->backend.reducer) TRY(gsync_group_status(reducer_group(optimizer->backend.reducer)));
    return FAIL(status, "the backend's %s failed: %s", call, gsync_status_name(status));
}

#define CALL_BACKEND(optimizer, call, ...)                                           \
    do {                                                                             \
        const gsync_optimizer *caller_ = (optimizer);                                \
        uint64_t before_ = last_error_digest();                                      \
        return explain(caller_, #call, before_, caller_->backend.call(__VA_ARGS__)); \
    } while (0)

static void *context_of(const gsync_optimizer *optimizer) { return optimizer->backend.context; }

static gsync_status optimizer_gather(void *optimizer, const void *send, void *recv, size_t bytes, int root) {
    CALL_BACKEND(optimizer, gather, context_of(optimizer), send, recv, bytes, root);
}

static gsync_status optimizer_broadcast(void *optimizer, void *buffer, size_t bytes, int root) {
    CALL_BACKEND(optimizer, broadcast, context_of(optimizer), buffer, bytes, root);
}

gsync_status optimizer_allreduce(gsync_optimizer *optimizer, void *buffer, size_t count, gsync_dtype dtype) {
    CALL_BACKEND(optimizer, allreduce, context_of(optimizer), buffer, count, dtype);
}

gsync_status optimizer_scatter(gsync_optimizer *optimizer, const void *send, void *recv,
                               size_t bytes_per_rank) {
    CALL_BACKEND(optimizer, scatter, context_of(optimizer), send, recv, bytes_per_rank, 0);
}

gsync_status optimizer_barrier(gsync_optimizer *optimizer) {
    CALL_BACKEND(optimizer, barrier, context_of(optimizer));
}

gsync_status optimizer_connect(gsync_optimizer *optimizer) {
    int rank = optimizer->backend.rank(optimizer->backend.context);
    int ranks = optimizer->backend.world_size(optimizer->backend.context);
    if (rank < 0 || rank >= ranks)
        return FAIL(GSYNC_ERR_ARGUMENT, "the backend says it is rank %d of %d", rank, ranks);
    struct rank_summary *summaries = calloc((size_t)ranks, sizeof *summaries);
    struct optimizer_position *positions = calloc((size_t)ranks, sizeof *positions);
    if (!summaries || !positions) {
        free(summaries);
        free(positions);
        return FAIL_MEMORY("an optimizer");
    }
    free(optimizer->summaries);
    free(optimizer->positions);
    const gsync_optimizer_backend *table = &optimizer->backend;
    optimizer->commits_by_combining =
        table->reducer && table->context == table->reducer && table->gather == reducer_gather &&
        table->broadcast == reducer_broadcast && table->barrier == reducer_barrier;
    optimizer->summaries = summaries;
    optimizer->positions = positions;
    optimizer->channel = (struct channel){optimizer, rank, ranks, optimizer_gather, optimizer_broadcast};
    return GSYNC_OK;
}

static void add_summary(struct rank_summary *total, const struct rank_summary *summary) {
    if (summary->highest > total->highest) total->highest = summary->highest;
    total->reduced.weight += summary->reduced.weight;
    total->reduced.micro_batches += summary->reduced.micro_batches;
    for (int part = 0; part < NORM_PARTS; part++) squares_add(&total->squares[part], summary->squares[part]);
    total->next_weight += summary->next_weight;
}

gsync_status optimizer_allgather(gsync_optimizer *optimizer, const void *own, void *all,
                                 size_t bytes_per_rank) {
    if (optimizer->commits_by_combining)
        return gsync_allgather(reducer_group(context_of(optimizer)), own, all, bytes_per_rank, GSYNC_U8);
    TRY(optimizer_gather(optimizer, own, all, bytes_per_rank, 0));
    return optimizer_broadcast(optimizer, all, (size_t)optimizer->channel.ranks * bytes_per_rank, 0);
}

gsync_status optimizer_combine(gsync_optimizer *optimizer, struct rank_summary *summary,
                               const struct facts *facts) {
    int ranks = optimizer->channel.ranks;
    TRY(optimizer_allgather(optimizer, summary, optimizer->summaries, sizeof *summary));
    *summary = optimizer->summaries[0];
    float_mode callers = float_mode_enter();
    for (int rank = 1; rank < ranks; rank++) add_summary(summary, &optimizer->summaries[rank]);
    float_mode_leave(callers);
    int differing =
        agree_first_differing(optimizer->summaries, ranks, sizeof *summary, sizeof summary->digest, 0);
    return facts && differing != NO_RANK ? agree_explain(&optimizer->channel, facts) : GSYNC_OK;
}
