/* A rank that syncs one bucket through the compressor, as the reducer does. */
#ifndef COMPRESS_SYNCING_H
#define COMPRESS_SYNCING_H

#include <stdlib.h>

#include "compress/compressor.h"
#include "compress/residual.h"
#include "kernels/reference.h"
#include "support/ranks.h"

struct syncer {
    gsync_group *group;
    struct compressor *compressor;
    struct residual *residual;
    size_t count;
    gsync_dtype dtype;
    void *values;     /* the gradient, and then the result */
    enum codec codec; /* of the last step */
    struct compressor_outcome outcome;
};

static inline struct syncer syncer_open(gsync_group *group, const char *compression, size_t count,
                                        gsync_dtype dtype, size_t chunk_count) {
    struct syncer syncer = {.group = group, .count = count, .dtype = dtype};
    struct compressor_config config = {.max_count = count, .chunk_count = chunk_count, .interval = 4};
    CHECK_OK(compression_parse(compression, &config.compression));
    CHECK_OK(compressor_create(group, &config, &syncer.compressor));
    CHECK_OK(residual_create(count, &syncer.residual));
    syncer.values = calloc(max_size(count, 1), dtype_size(dtype));
    return syncer;
}

static inline void syncer_close(struct syncer *syncer) {
    compressor_destroy(syncer->compressor);
    residual_destroy(syncer->residual);
    free(syncer->values);
}

static inline void syncer_fill(struct syncer *syncer, uint64_t seed) {
    for (size_t i = 0; i < syncer->count; i++) put_real(syncer->values, syncer->dtype, i, random_real(&seed));
}

static inline gsync_status syncer_step(struct syncer *syncer, gsync_op op) {
    void *values = syncer->values;
    gsync_status status;
    CHECK_OK(compressor_choose(syncer->compressor, syncer->count, syncer->dtype, &syncer->codec));
    if (syncer->codec == CODEC_NONE) {
        residual_flush(syncer->residual, 0, values, syncer->count, syncer->dtype);
        status = gsync_allreduce(syncer->group, values, values, syncer->count, syncer->dtype, op);
        syncer->outcome.finite = true;
    } else {
        struct host_source source =
            residual_source(syncer->residual, 0, values, values, syncer->count, syncer->dtype);
        int divisor = op == GSYNC_AVG ? gsync_world_size(syncer->group) : 1;
        status = compressor_allreduce(syncer->compressor, syncer->codec, &source.source, divisor,
                                      &syncer->outcome);
    }
    compressor_done(syncer->compressor);
    if (status == GSYNC_OK && syncer->outcome.finite) residual_commit(syncer->residual);
    else residual_discard(syncer->residual);
    return status;
}

static inline void check_same_on_all_ranks(gsync_group *group, const void *data, size_t bytes) {
    void *first = memcpy(malloc(bytes), data, bytes);
    CHECK_OK(gsync_broadcast(group, first, bytes, GSYNC_U8, 0));
    CHECK(memcmp(first, data, bytes) == 0);
    free(first);
}

#endif
