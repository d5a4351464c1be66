/* The vector types of one instruction set, built on the vector extension of GCC and Clang. The file that
 * includes this defines VECTOR_BYTES, which is 0 for plain scalars. */
#ifndef KERNELS_TEMPLATE_VECTOR_H
#define KERNELS_TEMPLATE_VECTOR_H

#include <string.h>

#include "kernels/isa.h"

#define INLINE static inline __attribute__((always_inline))

#if VECTOR_BYTES
#define VECTOR_OF(type, bytes) type __attribute__((vector_size(bytes)))
#define MASK(type, comparison) ((type)(comparison))
#define BITS_AS(type, value) ((type)(value))
#define CONVERT(type, value) __builtin_convertvector(value, type)
#define ANY_LANE(comparison) lanes_above(~(ints)(comparison), -1)
#else
#define VECTOR_OF(type, bytes) type
#define MASK(type, comparison) ((type)((comparison) ? -1 : 0))
#define BITS_AS(type, value)     \
    (((union {                   \
         __typeof__(value) from; \
         type to;                \
     }){value})                  \
         .to)
#define CONVERT(type, value) ((type)(value))
#define ANY_LANE(comparison) (comparison)
#endif

/* Takes the lanes of `yes` where the mask is set, and those of `no` elsewhere. */
#define SELECT(mask, yes, no) (((mask) & (yes)) | (~(mask) & (no)))

#define IS_NAN(value) ((value) != (value))
#define QUIET_NAN_F32 UINT32_C(0x7fc00000)

/* Neither needs any alignment. */
#define LOAD(variable, address) memcpy(&(variable), address, sizeof(variable))
#define STORE(address, variable) memcpy(address, &(variable), sizeof(variable))

typedef VECTOR_OF(float, VECTOR_BYTES) floats;
typedef VECTOR_OF(uint32_t, VECTOR_BYTES) words;
typedef VECTOR_OF(int32_t, VECTOR_BYTES) ints;
typedef VECTOR_OF(uint16_t, VECTOR_BYTES / 2) halves; /* all have the same number of lanes */
typedef VECTOR_OF(int8_t, VECTOR_BYTES / 4) bytes;

enum { LANES = sizeof(floats) / sizeof(float) };

/* Each instruction set defines these. */
INLINE floats widen_f16(halves value);
INLINE halves narrow_f16(floats value); /* to nearest even; a NaN is the positive quiet one */
INLINE words widen_words(halves value);
INLINE halves narrow_words(words value); /* every lane fits */
INLINE ints widen_bytes(bytes value);
INLINE bytes narrow_bytes(ints value);                  /* the low byte of each lane */
INLINE unsigned lanes_above(ints value, int32_t bound); /* a bit for each lane */

INLINE floats widen_bf16(halves value) { return BITS_AS(floats, widen_words(value) << 16); }

/* Rounds to nearest even. A NaN becomes the positive quiet one, so that no carry can turn it into a
 * number. */
INLINE halves narrow_bf16(floats value) {
    words bits = BITS_AS(words, value);
    return narrow_words((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#endif
