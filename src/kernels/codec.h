/* The lossy encodings of float32, and their kernels. Every instruction set gives the same bits.
 * Call these inside float_mode_enter. */
#ifndef KERNELS_CODEC_H
#define KERNELS_CODEC_H

#include <gradsync/core.h>

enum codec { CODEC_NONE, CODEC_BF16, CODEC_INT8, CODEC_TOPK };

/* bf16 and int8 encode whole blocks, back to back; the last is filled up with zeros. */
enum { BLOCK_COUNT = 256 };

/* To nearest even. NaN is 0x7fc0. */
struct bf16_block {
    uint16_t values[BLOCK_COUNT];
};

/* An element is (float)steps[i] * scale. With `top` the block's largest magnitude:
 *   - normally scale = top / 127, and steps[i] = x[i] * (127 / top), rounded to nearest even;
 *   - if top < INT8_LEAST_TOP, the scale and the steps are 0;
 *   - if any element is not finite, the scale is infinite, and a step is 1 or -1 for an infinity and else 0,
 *     so that the rest of the block decodes as NaN. */
struct int8_block {
    float scale;
    int8_t steps[BLOCK_COUNT];
};

#define INT8_LEAST_TOP 0x1p-100F

static inline size_t block_bytes(enum codec codec) {
    return codec == CODEC_BF16 ? sizeof(struct bf16_block) : sizeof(struct int8_block);
}

static inline size_t encoded_bytes(enum codec codec, size_t count) {
    return (count + BLOCK_COUNT - 1) / BLOCK_COUNT * block_bytes(codec);
}

/* Also writes errors[i] = (values[i] - its decoded value) * weight. `errors` may be `values`. */
void kernel_encode(enum codec codec, const float *values, size_t block_count, float weight, void *blocks,
                   float *errors);

/* With `add`, adds to `values` instead of replacing them. */
void kernel_decode(enum codec codec, const void *blocks, size_t block_count, bool add, float *values);

/* The largest magnitude that the blocks decode to; not finite if any element is not. */
float kernel_largest(enum codec codec, const void *blocks, size_t block_count);

#endif
