/* The scalar kernels, in plain C. They are the reference for the other instruction sets, and finish the
 * elements that do not fill a vector. */
#define ISA scalar
#define VECTOR_BYTES 0
#define NARROWER NULL
#include "kernels/template/vector.h"

enum { F16_INFINITY = 0x7c00, F16_QUIET_NAN = 0x7e00, F16_DROPPED_BITS = 13, F16_REBIAS = (127 - 15) << 23 };

INLINE float widen_f16(uint16_t value) {
    uint32_t sign = (uint32_t)(value & 0x8000) << 16, magnitude = value & 0x7fff;
    uint32_t bits = (magnitude << F16_DROPPED_BITS) + F16_REBIAS;
    if (magnitude >= F16_INFINITY) bits |= 0x7f800000;
    else if (magnitude < 0x400) bits = BITS_AS(uint32_t, (float)magnitude * 0x1p-24F);
    return BITS_AS(float, sign | bits);
}

INLINE uint16_t narrow_f16(float value) {
    uint32_t sign = BITS_AS(uint32_t, value) >> 16 & 0x8000;
    float magnitude = __builtin_fabsf(value);
    if (__builtin_isnan(value)) return F16_QUIET_NAN;
    if (magnitude >= 65520) return (uint16_t)(sign | F16_INFINITY);
    /* Floats just above a half are as far apart as subnormal f16s, so the addition does the rounding. */
    if (magnitude < 0x1p-14F) return (uint16_t)(sign | (BITS_AS(uint32_t, magnitude + 0.5F) & 0x7ff));
    uint32_t bits = BITS_AS(uint32_t, magnitude) - F16_REBIAS;
    return (uint16_t)(sign | (bits + 0xfff + (bits >> F16_DROPPED_BITS & 1)) >> F16_DROPPED_BITS);
}

INLINE uint32_t widen_words(uint16_t value) { return value; }
INLINE uint16_t narrow_words(uint32_t value) { return (uint16_t)value; }
INLINE int32_t widen_bytes(int8_t value) { return value; }
INLINE int8_t narrow_bytes(int32_t value) { return (int8_t)value; }
INLINE unsigned lanes_above(int32_t value, int32_t bound) { return value > bound; }

#include "kernels/template/table.h"
