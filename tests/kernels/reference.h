/* Slow, obvious arithmetic on single elements, sharing no code with the kernels. */
#ifndef KERNELS_REFERENCE_H
#define KERNELS_REFERENCE_H

#include <math.h>

#include "base/types.h"
#include "support/test.h"

/* Elements travel as their bits, in the low bytes of a uint64_t. */
static inline uint64_t get_bits(const void *array, gsync_dtype dtype, size_t i) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)array + i * dtype_size(dtype), dtype_size(dtype));
    return bits;
}

static inline void put_bits(void *array, gsync_dtype dtype, size_t i, uint64_t bits) {
    memcpy((char *)array + i * dtype_size(dtype), &bits, dtype_size(dtype));
}

struct format {
    int fraction_bits, exponent_bits, bias;
};

static inline struct format format_of(gsync_dtype dtype) {
    static const struct format FORMATS[] = {[GSYNC_F32] = {23, 8, 127},
                                            [GSYNC_F64] = {52, 11, 1023},
                                            [GSYNC_F16] = {10, 5, 15},
                                            [GSYNC_BF16] = {7, 8, 127}};
    return FORMATS[dtype];
}

static inline double real_of(uint64_t bits, gsync_dtype dtype) {
    struct format f = format_of(dtype);
    uint64_t one = UINT64_C(1) << f.fraction_bits, fraction = bits & (one - 1);
    int top = (1 << f.exponent_bits) - 1, exponent = (int)(bits >> f.fraction_bits) & top;
    double magnitude = exponent == top ? (fraction ? NAN : INFINITY)
                       : exponent      ? ldexp((double)(one + fraction), exponent - f.bias - f.fraction_bits)
                                       : ldexp((double)fraction, 1 - f.bias - f.fraction_bits);
    return bits >> (f.fraction_bits + f.exponent_bits) & 1 ? -magnitude : magnitude;
}

/* Rounds to nearest even. */
static inline uint64_t bits_of(double value, gsync_dtype dtype) {
    struct format f = format_of(dtype);
    uint64_t infinity = (uint64_t)((1 << f.exponent_bits) - 1) << f.fraction_bits;
    if (isnan(value)) return infinity | UINT64_C(1) << (f.fraction_bits - 1);
    uint64_t sign = (uint64_t)(signbit(value) != 0) << (f.fraction_bits + f.exponent_bits);
    if (fabs(value) / 2 >= ldexp(1, f.bias)) return sign | infinity;
    int exponent = fabs(value) < ldexp(1, 1 - f.bias) ? 1 - f.bias : ilogb(value);
    uint64_t steps = (uint64_t)rint(ldexp(fabs(value), f.fraction_bits - exponent));
    return sign | (((uint64_t)(exponent + f.bias - 1) << f.fraction_bits) + steps);
}

static inline double get_real(const void *array, gsync_dtype dtype, size_t i) {
    return real_of(get_bits(array, dtype, i), dtype);
}

static inline void put_real(void *array, gsync_dtype dtype, size_t i, double value) {
    put_bits(array, dtype, i, bits_of(value, dtype));
}

#endif
