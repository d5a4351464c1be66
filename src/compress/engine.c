#include "compress/engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"

#include "compress/pipeline.h"
#include "compress/tuner.h"
#include "group/agree.h"
#include "group/group.h"
#include "kernels/float_mode.h"

enum { CHUNK_COUNT_MAX = 1 << 22, DEFAULT_INTERVAL = 1000, SYNC_TEXT_MAX = 256 };

struct compression_engine {
    gsync_group *group;
    struct engine_config config;
    struct compression_tuner tuner;
    char *buffers;
    void *scratch;
};

static struct compressed_sync sync_of(const struct compression_engine *engine,
                                      const struct compressor *compressor) {
    return (struct compressed_sync){.group = engine->group,
                                    .rank = gsync_rank(engine->group),
                                    .ranks = gsync_world_size(engine->group),
                                    .compressor = compressor,
                                    .parameter = engine->config.compression.parameter,
                                    .scratch = engine->scratch};
}

/* Chunks grow with the number of ranks, so that each message stays large enough to be worth its latency. */
static size_t largest_chunk(const struct compression_engine *engine, const struct compressed_sync *sync) {
    size_t count = engine->config.chunk_count;
    if (count == 0)
        count = max_size(sync->compressor->protocol->chunk_count,
                         sync->ranks * sync->compressor->protocol->shard_count);
    return round_up(min_size(count, CHUNK_COUNT_MAX), BLOCK_COUNT);
}

static bool may_use(const struct compression_engine *engine, const struct compressor *compressor) {
    const struct compression *compression = &engine->config.compression;
    return compression->automatic ? compressor->automatic : compressor == compression->compressor;
}

static gsync_status allocate(struct compression_engine *engine) {
    size_t buffers = 0, scratch = 0;
    FOR_EACH_COMPRESSOR(compressor) {
        if (!may_use(engine, compressor)) continue;
        struct compressed_sync sync = sync_of(engine, compressor);
        size_t count = min_size(largest_chunk(engine, &sync), engine->config.max_count);
        buffers = max_size(buffers, chunk_buffer_bytes(&sync, count));
        scratch = max_size(scratch, round_up(compressor->protocol->scratch_bytes(&sync, count), CACHE_LINE));
    }
    engine->buffers = aligned_alloc(CACHE_LINE, buffers + scratch + CACHE_LINE);
    if (!engine->buffers) return FAIL_MEMORY("the buffers of compression");
    engine->scratch = engine->buffers + buffers;
    return buffers ? group_prepare_requests(engine->group, CHUNKS_IN_FLIGHT + 1) : GSYNC_OK;
}

gsync_status engine_create(gsync_group *group, const struct engine_config *config,
                           struct compression_engine **engine) {
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    TRY(gsync_group_get_stats(group, &stats));
    struct compression_engine *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("a compressor");
    *made = (struct compression_engine){.group = group, .config = *config};
    compression_tuner_init(&made->tuner, group, config->interval > 0 ? config->interval : DEFAULT_INTERVAL);
    /* In shared memory a dense all-reduce makes fewer passes over the data than any compressor, so "auto" has
     * nothing to measure. */
    if (stats.transport == GSYNC_TRANSPORT_SHM || gsync_world_size(group) == 1)
        made->config.compression.automatic = false;

    gsync_status status = allocate(made);
    if (status == GSYNC_OK) *engine = made;
    else engine_destroy(made);
    return status;
}

void engine_destroy(struct compression_engine *engine) {
    if (engine) free(engine->buffers);
    free(engine);
}

/* Whether the engine may use the compressor, and it would send less than a dense all-reduce. */
static bool shrinks(const struct compression_engine *engine, const struct compressor *compressor,
                    size_t count, gsync_dtype dtype) {
    if (!may_use(engine, compressor) || !dtype_is_float(dtype)) return false;
    struct compressed_sync sync = sync_of(engine, compressor);
    struct chunk_layout layout = split_in_chunks(count, largest_chunk(engine, &sync));
    return compressed_size(&sync, &layout) < count * dtype_size(dtype);
}

gsync_status engine_choose(struct compression_engine *engine, size_t count, gsync_dtype dtype,
                           const struct compressor **compressor) {
    float_mode callers = float_mode_enter();
    bool usable[COMPRESSORS_MAX];
    *compressor = NULL;
    FOR_EACH_COMPRESSOR(row) {
        usable[row - COMPRESSORS] = shrinks(engine, row, count, dtype);
        if (usable[row - COMPRESSORS]) *compressor = row;
    }
    bool tunes = *compressor && engine->config.compression.automatic;
    gsync_status status =
        tunes ? compression_tuner_choose(&engine->tuner, count, dtype, usable, compressor) : GSYNC_OK;
    float_mode_leave(callers);
    return status;
}

void engine_bucket_done(struct compression_engine *engine) { compression_tuner_done(&engine->tuner); }

/* Compressed messages are padded bytes, so the group's own check of a call cannot tell two different syncs
 * apart. */
struct sync_signature {
    uint64_t count, dtype, row, divisor;
    double parameter;
};

static void describe(const struct compressed_sync *sync, int rank, const void *record,
                     char text[SYNC_TEXT_MAX]) {
    struct sync_signature signature;
    memcpy(&signature, record, sizeof signature);
    struct compression compression = {.parameter = signature.parameter};
    FOR_EACH_COMPRESSOR(row) if ((uint64_t)(row - COMPRESSORS) == signature.row) compression.compressor = row;
    char who[RANK_TEXT_MAX], how[COMPRESSION_TEXT_MAX];
    snprintf(text, SYNC_TEXT_MAX, "%s passed %zu x %s as %s, for the %s",
             health_describe(group_health(sync->group), rank, who), (size_t)signature.count,
             gsync_dtype_name((gsync_dtype)signature.dtype), compression_format(&compression, how),
             signature.divisor > 1 ? "mean" : "sum");
}

static gsync_status agree_on_sync(const struct compressed_sync *sync) {
    struct sync_signature ours = {sync->operand->count, sync->operand->dtype, sync->compressor - COMPRESSORS,
                                  sync->divisor, sync->parameter};
    struct disagreement found;
    TRY(agree_on_record(sync->group, &ours, sizeof ours, &found));
    if (found.rank == NO_RANK) return GSYNC_OK;
    char first[SYNC_TEXT_MAX], theirs[SYNC_TEXT_MAX];
    describe(sync, 0, found.first, first);
    describe(sync, found.rank, found.theirs, theirs);
    return health_fail(group_health(sync->group), FAIL_RANK(GSYNC_ERR_MISMATCH, found.rank,
                                                            "compressed sync: %s, but %s", theirs, first));
}

static gsync_status run(struct compression_engine *engine, struct compressed_sync *sync,
                        struct compressed_result *result) {
    const struct compression_operand *operand = sync->operand;
    if (!may_use(engine, sync->compressor) || operand->count > engine->config.max_count)
        return health_fail(group_health(sync->group),
                           FAIL(GSYNC_ERR_STATE,
                                "compressed sync: the compressor has no room for %zu elements as %s",
                                operand->count, sync->compressor->name));
    TRY(agree_on_sync(sync));
    struct chunk_layout layout = split_in_chunks(operand->count, largest_chunk(engine, sync));
    TRY(run_chunk_pipeline(sync, &layout, engine->buffers, &result->finite));
    result->bytes = compressed_size(sync, &layout);
    return GSYNC_OK;
}

gsync_status engine_allreduce(struct compression_engine *engine, const struct compressor *compressor,
                              const struct compression_operand *operand, int divisor,
                              struct compressed_result *result) {
    struct compressed_sync sync = sync_of(engine, compressor);
    sync.operand = operand;
    sync.divisor = divisor > 1 ? divisor : 1;
    float_mode callers = float_mode_enter();
    gsync_status status = run(engine, &sync, result);
    float_mode_leave(callers);
    return status;
}
