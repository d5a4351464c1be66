/* The compressed all-reduce. For each bucket, on every rank:
 *
 *     compressor_choose(compressor, count, dtype, &codec);
 *     if (codec == CODEC_NONE) residual_flush(...), and an all-reduce of any kind;
 *     else compressor_allreduce(compressor, codec, &source, divisor, &outcome);
 *     compressor_done(compressor);
 *
 * A bucket that is dense anyway, in warm-up or because its tensors are small, skips the compressor. */
#ifndef COMPRESS_COMPRESSOR_H
#define COMPRESS_COMPRESSOR_H

#include <gradsync/group.h>

#include "compress/compression.h"
#include "compress/source.h"

struct compressor;

/* These must be equal on all ranks. */
struct compressor_config {
    struct compression compression;
    size_t max_count;   /* of one bucket */
    int interval;       /* automatic: buckets of one size between two measurements; 0 is 1000 */
    size_t chunk_count; /* elements in flight as one; 0 is automatic */
};

/* Local. Allocates all that it will need, which is bounded whatever the max_count. It holds no residual, so
 * after a shrink or a join, destroy it and create another. The group must outlive it. */
gsync_status compressor_create(gsync_group *group, const struct compressor_config *config,
                               struct compressor **compressor);
void compressor_destroy(struct compressor *compressor);

/* Collective if automatic, and else local. The codec for the next bucket, equal on all ranks. It is
 * CODEC_NONE where the configured one would send no less than the dense form. */
gsync_status compressor_choose(struct compressor *compressor, size_t count, gsync_dtype dtype,
                               enum codec *codec);

/* Local. The bucket has been reduced, either way. The automatic mode learns from how long that took. */
void compressor_done(struct compressor *compressor);

struct compressor_outcome {
    bool finite;  /* the result holds no Inf or NaN; equal on all ranks. If not, drop the new residual */
    size_t bytes; /* the size of a dense bucket of equal traffic */
};

/* Collective. The result is the sum over ranks, over `divisor`, with the same bits on all. Residuals are
 * parts of the sum, not divided: over many steps, divisor * results + all ranks' residuals = all gradients.
 * Any failure fails the group, and leaves the result and the new residual undefined. */
gsync_status compressor_allreduce(struct compressor *compressor, enum codec codec,
                                  const struct source *source, int divisor,
                                  struct compressor_outcome *outcome);

#endif
