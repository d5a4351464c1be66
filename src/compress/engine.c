#include "compress/compressor.h"

#include <limits.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/types.h"
#include "compress/agreement.h"
#include "compress/pipeline.h"
#include "compress/tuner.h"
#include "group/group.h"
#include "kernels/float_mode.h"

enum { CHUNK_COUNT_MAX = 1 << 22, DEFAULT_INTERVAL = 1000, INTERVAL_MAX = INT_MAX - TUNER_TRIALS };

struct compressor {
    gsync_group *group;
    struct compressor_config config;
    struct tuner tuner;
    char *buffers;
    void *scratch;
};

static struct sync sync_of(const struct compressor *compressor, enum codec codec) {
    return (struct sync){.group = compressor->group,
                         .rank = gsync_rank(compressor->group),
                         .ranks = gsync_world_size(compressor->group),
                         .codec = codec,
                         .ratio = compressor->config.compression.ratio,
                         .protocol = codec == CODEC_TOPK ? &SPARSE_PROTOCOL : &BLOCK_PROTOCOL,
                         .scratch = compressor->scratch};
}

/* With many ranks chunks grow, so that each message is still worth its latency. */
static size_t largest_chunk(const struct compressor *compressor, const struct sync *sync) {
    size_t count = compressor->config.chunk_count;
    if (count == 0) count = max_size(sync->protocol->chunk_count, sync->ranks * sync->protocol->shard_count);
    return round_up(min_size(count, CHUNK_COUNT_MAX), BLOCK_COUNT);
}

static bool may_use(const struct compressor *compressor, enum codec codec) {
    const struct compression *compression = &compressor->config.compression;
    return compression->automatic ? codec != CODEC_TOPK : codec == compression->codec;
}

static gsync_status allocate(struct compressor *compressor) {
    size_t buffers = 0, scratch = 0;
    for (enum codec codec = CODEC_BF16; codec <= CODEC_TOPK; codec++) {
        if (!may_use(compressor, codec)) continue;
        struct sync sync = sync_of(compressor, codec);
        size_t count = min_size(largest_chunk(compressor, &sync), compressor->config.max_count);
        buffers = max_size(buffers, pipeline_bytes(&sync, count));
        scratch = max_size(scratch, round_up(sync.protocol->scratch_bytes(&sync, count), CACHE_LINE));
    }
    compressor->buffers = aligned_alloc(CACHE_LINE, buffers + scratch + CACHE_LINE);
    if (!compressor->buffers) return FAIL_MEMORY("the buffers of compression");
    compressor->scratch = compressor->buffers + buffers;
    return buffers ? group_prepare_requests(compressor->group, PIPELINE_SLOTS + 1) : GSYNC_OK;
}

gsync_status compressor_create(gsync_group *group, const struct compressor_config *config,
                               struct compressor **compressor) {
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    TRY(gsync_group_get_stats(group, &stats));
    struct compressor *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("a compressor");
    int interval = config->interval > 0 ? (int)min_size(config->interval, INTERVAL_MAX) : DEFAULT_INTERVAL;
    *made = (struct compressor){
        .group = group, .config = *config, .tuner = {.group = group, .interval = interval}};
    /* In shared memory a dense all-reduce is fewer passes than any codec, so there is nothing to measure. */
    if (stats.transport == GSYNC_TRANSPORT_SHM || gsync_world_size(group) == 1)
        made->config.compression.automatic = false;

    gsync_status status = allocate(made);
    if (status == GSYNC_OK) *compressor = made;
    else compressor_destroy(made);
    return status;
}

void compressor_destroy(struct compressor *compressor) {
    if (compressor) free(compressor->buffers);
    free(compressor);
}

static bool shrinks(const struct compressor *compressor, enum codec codec, size_t count, gsync_dtype dtype) {
    if (codec == CODEC_NONE || !dtype_is_float(dtype)) return false;
    struct sync sync = sync_of(compressor, codec);
    struct layout layout = layout_of(count, largest_chunk(compressor, &sync));
    return layout_bytes(&sync, &layout) < count * dtype_size(dtype);
}

gsync_status compressor_choose(struct compressor *compressor, size_t count, gsync_dtype dtype,
                               enum codec *codec) {
    const struct compression *compression = &compressor->config.compression;
    float_mode callers = float_mode_enter();
    bool usable[CODEC_TOPK + 1];
    for (enum codec each = CODEC_NONE; each <= CODEC_TOPK; each++)
        usable[each] = may_use(compressor, each) && shrinks(compressor, each, count, dtype);
    gsync_status status = GSYNC_OK;
    if (compression->automatic && usable[CODEC_INT8])
        status = tuner_choose(&compressor->tuner, count, dtype, usable, codec);
    else *codec = usable[compression->codec] ? compression->codec : CODEC_NONE;
    float_mode_leave(callers);
    return status;
}

void compressor_done(struct compressor *compressor) { tuner_done(&compressor->tuner); }

static gsync_status run(struct compressor *compressor, struct sync *sync,
                        struct compressor_outcome *outcome) {
    const struct source *source = sync->source;
    if (sync->codec == CODEC_NONE || !may_use(compressor, sync->codec) ||
        source->count > compressor->config.max_count)
        return health_fail(group_health(sync->group),
                           FAIL(GSYNC_ERR_STATE,
                                "compressed sync: the compressor has no room for %zu elements as %s",
                                source->count, codec_name(sync->codec)));
    TRY(agree_on_sync(sync));
    struct layout layout = layout_of(source->count, largest_chunk(compressor, sync));
    TRY(pipeline_run(sync, &layout, compressor->buffers, &outcome->finite));
    outcome->bytes = layout_bytes(sync, &layout);
    return GSYNC_OK;
}

gsync_status compressor_allreduce(struct compressor *compressor, enum codec codec,
                                  const struct source *source, int divisor,
                                  struct compressor_outcome *outcome) {
    struct sync sync = sync_of(compressor, codec);
    sync.source = source;
    sync.divisor = divisor > 1 ? divisor : 1;
    float_mode callers = float_mode_enter();
    gsync_status status = run(compressor, &sync, outcome);
    float_mode_leave(callers);
    return status;
}
