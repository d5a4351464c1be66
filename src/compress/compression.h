/* What a user asks for: none, bf16, int8, topk:RATIO or auto. */
#ifndef COMPRESS_COMPRESSION_H
#define COMPRESS_COMPRESSION_H

#include "kernels/codec.h"

struct compression {
    enum codec codec; /* CODEC_NONE if automatic */
    bool automatic;
    double ratio; /* of top-k, in (0, 1]; else 0 */
};

enum { COMPRESSION_TEXT_MAX = 32 };

const char *codec_name(enum codec codec);

/* Parses config.compression, or GRADSYNC_COMPRESSION if `text` is NULL or empty. */
gsync_status compression_parse(const char *text, struct compression *compression);

/* The text that parses back to it, whatever the locale. Returns `text`. */
const char *compression_format(const struct compression *compression, char text[COMPRESSION_TEXT_MAX]);

static inline bool compression_is_off(const struct compression *compression) {
    return compression->codec == CODEC_NONE && !compression->automatic;
}

/* The k for `count` elements: count * ratio to the nearest, and at least 1 unless there are none. */
size_t compression_k(double ratio, size_t count);

/* What gsync_topk refuses. */
gsync_status topk_check(const void *values, size_t count, gsync_dtype dtype, size_t k, const void *out_values,
                        const int32_t *out_indices);

#endif
