/* The kernels of kernels/codec.h, for the instruction set whose primitives are in scope. */
#ifndef KERNELS_TEMPLATE_CODEC_H
#define KERNELS_TEMPLATE_CODEC_H

#include <math.h>

#include "kernels/template/vector.h"

#define EACH_VECTOR(i) for (size_t i = 0; i < BLOCK_COUNT; i += LANES)

INLINE floats load_floats(const float *address) {
    floats value;
    LOAD(value, address);
    return value;
}

INLINE void store_floats(float *address, floats value) { STORE(address, value); }

INLINE floats load_widened(const uint16_t *address) {
    halves value;
    LOAD(value, address);
    return widen_bf16(value);
}

/* Without the sign bit, floats compare as their bit patterns do, and NaN is the largest. */
INLINE ints larger_magnitude(ints top, floats value) {
    ints magnitude = BITS_AS(ints, value) & INT32_MAX, larger = MASK(ints, magnitude > top);
    return SELECT(larger, magnitude, top);
}

INLINE float largest_lane(ints top) {
    int32_t lanes[LANES], largest = 0;
    STORE(lanes, top);
    for (size_t i = 0; i < LANES; i++) largest = lanes[i] > largest ? lanes[i] : largest;
    float magnitude;
    LOAD(magnitude, &largest);
    return magnitude;
}

static void encode_bf16(const float *values, size_t block_count, float weight, void *blocks, float *errors) {
    uint16_t *encoded = blocks;
    for (size_t i = 0; i < block_count * BLOCK_COUNT; i += LANES) {
        floats value = load_floats(values + i);
        words nan = MASK(words, IS_NAN(value));
        words quiet = SELECT(nan, QUIET_NAN_F32, BITS_AS(words, value));
        halves narrow = narrow_bf16(BITS_AS(floats, quiet));
        STORE(encoded + i, narrow);
        store_floats(errors + i, (value - widen_bf16(narrow)) * weight);
    }
}

static void decode_bf16(const void *blocks, size_t block_count, bool add, float *values) {
    for (size_t i = 0; i < block_count * BLOCK_COUNT; i += LANES) {
        floats value = load_widened((const uint16_t *)blocks + i);
        store_floats(values + i, add ? load_floats(values + i) + value : value);
    }
}

static float largest_bf16(const void *blocks, size_t block_count) {
    ints top = {0};
    for (size_t i = 0; i < block_count * BLOCK_COUNT; i += LANES)
        top = larger_magnitude(top, load_widened((const uint16_t *)blocks + i));
    return largest_lane(top);
}

static void encode_non_finite(const float *values, struct int8_block *block, float *errors) {
    block->scale = INFINITY;
    for (size_t i = 0; i < BLOCK_COUNT; i++) {
        block->steps[i] = (int8_t)((values[i] == INFINITY) - (values[i] == -INFINITY));
        errors[i] = NAN;
    }
}

INLINE void encode_finite(const float *values, float top, float weight, struct int8_block *block,
                          float *errors) {
    /* Adding 1.5 * 2^23 rounds a value to the nearest integer, and leaves that integer in the low bits. */
    const float rounder = 0x1.8p23F;
    float scale = top < INT8_LEAST_TOP ? 0 : top / INT8_MAX, inverse = scale == 0 ? 0 : INT8_MAX / top;
    block->scale = scale;
    EACH_VECTOR(i) {
        floats value = load_floats(values + i), shifted = value * inverse + rounder;
        bytes steps = narrow_bytes(BITS_AS(ints, shifted));
        STORE(block->steps + i, steps);
        store_floats(errors + i, (value - (shifted - rounder) * scale) * weight);
    }
}

static void encode_int8(const float *values, size_t block_count, float weight, void *blocks, float *errors) {
    struct int8_block *block = blocks;
    for (; block_count > 0; block_count--, block++, values += BLOCK_COUNT, errors += BLOCK_COUNT) {
        ints tops = {0};
        EACH_VECTOR(i) tops = larger_magnitude(tops, load_floats(values + i));
        float top = largest_lane(tops);
        if (isfinite(top)) encode_finite(values, top, weight, block, errors);
        else encode_non_finite(values, block, errors);
    }
}

static void decode_int8(const void *blocks, size_t block_count, bool add, float *values) {
    for (const struct int8_block *block = blocks; block_count > 0;
         block_count--, block++, values += BLOCK_COUNT) {
        float scale = block->scale;
        EACH_VECTOR(i) {
            bytes steps;
            LOAD(steps, block->steps + i);
            floats value = CONVERT(floats, widen_bytes(steps)) * scale;
            store_floats(values + i, add ? load_floats(values + i) + value : value);
        }
    }
}

static float largest_int8(const void *blocks, size_t block_count) {
    const struct int8_block *block = blocks;
    float top = 0;
    for (size_t b = 0; b < block_count && isfinite(top); b++)
        if (!(fabsf(block[b].scale) <= top)) top = fabsf(block[b].scale);
    return top * INT8_MAX;
}

#define BLOCK_KERNELS                                                                           \
    {                                                                                           \
        [BLOCK_FORMAT_BF16] = {encode_bf16, decode_bf16, largest_bf16}, [BLOCK_FORMAT_INT8] = { \
            encode_int8,                                                                        \
            decode_int8,                                                                        \
            largest_int8                                                                        \
        }                                                                                       \
    }

#endif
