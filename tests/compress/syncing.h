/* A rank that syncs one bucket through the compressor, as the reducer does. */
#ifndef COMPRESS_SYNCING_H
#define COMPRESS_SYNCING_H

#include <stdlib.h>

#include "compress/engine.h"
#include "compress/residual.h"
#include "compress/tuner.h"
#include "kernels/reference.h"
#include "support/ranks.h"

/* The setting that selects a row of the table, with its example if it takes a parameter. */
static inline const char *setting_of(const struct compressor *row) {
    static _Thread_local char text[COMPRESSION_TEXT_MAX];
    return compression_format(&(struct compression){row, .parameter = row->parameter.example}, text);
}

/* The buckets that "auto" spends on one round of trials. */
static inline int auto_trials(void) {
    int candidates = 1;
    FOR_EACH_COMPRESSOR(row) candidates += row->automatic;
    return candidates * TUNER_REPEATS;
}

struct syncer {
    gsync_group *group;
    struct compression_engine *engine;
    struct residual *residual;
    size_t count;
    gsync_dtype dtype;
    void *values;                        /* the gradient, and then the result */
    const struct compressor *compressor; /* of the last step; NULL if that was dense */
    struct compressed_result result;
    float *held; /* a copy of the residual */
};

static inline struct syncer syncer_open(gsync_group *group, const char *compression, size_t count,
                                        gsync_dtype dtype, size_t chunk_count) {
    struct syncer syncer = {.group = group, .count = count, .dtype = dtype};
    struct engine_config config = {.max_count = count, .chunk_count = chunk_count, .interval = 4};
    CHECK_OK(compression_parse(compression, &config.compression));
    CHECK_OK(engine_create(group, &config, &syncer.engine));
    CHECK_OK(residual_create_host(count, &syncer.residual));
    syncer.values = calloc(max_size(count, 1), dtype_size(dtype));
    syncer.held = calloc(max_size(count, 1), sizeof(float));
    return syncer;
}

static inline void syncer_close(struct syncer *syncer) {
    engine_destroy(syncer->engine);
    syncer->residual->destroy(syncer->residual);
    free(syncer->held);
    free(syncer->values);
}

static inline void syncer_fill(struct syncer *syncer, uint64_t seed) {
    for (size_t i = 0; i < syncer->count; i++) put_real(syncer->values, syncer->dtype, i, random_real(&seed));
}

static inline struct compression_operand syncer_operand(const struct syncer *syncer) {
    gsync_memory values = {syncer->values, 0};
    return (struct compression_operand){values, values,        syncer->count,
                                        0,      syncer->dtype, .gradient_type = syncer->dtype};
}

static inline const float *syncer_residual(struct syncer *syncer) {
    CHECK_OK(syncer->residual->read(syncer->residual, 0, syncer->count, syncer->held));
    return syncer->held;
}

static inline gsync_status syncer_step(struct syncer *syncer, gsync_op op) {
    void *values = syncer->values;
    struct compression_operand operand = syncer_operand(syncer);
    gsync_status status;
    CHECK_OK(engine_choose(syncer->engine, syncer->count, syncer->dtype, &syncer->compressor));
    if (!syncer->compressor) {
        CHECK_OK(syncer->residual->flush(syncer->residual, &operand, &(bool){false}));
        status = gsync_allreduce(syncer->group, values, values, syncer->count, syncer->dtype, op);
        syncer->result.finite = true;
    } else {
        CHECK_OK(syncer->residual->open(syncer->residual, &operand));
        int divisor = op == GSYNC_AVG ? gsync_world_size(syncer->group) : 1;
        status = engine_allreduce(syncer->engine, syncer->compressor, &operand, divisor, &syncer->result);
    }
    engine_bucket_done(syncer->engine);
    syncer->residual->end_step(syncer->residual, status == GSYNC_OK && syncer->result.finite);
    return status;
}

static inline void check_same_on_all_ranks(gsync_group *group, const void *data, size_t bytes) {
    void *first = memcpy(malloc(bytes), data, bytes);
    CHECK_OK(gsync_broadcast(group, first, bytes, GSYNC_U8, 0));
    CHECK(memcmp(first, data, bytes) == 0);
    free(first);
}

#endif
