/* The kernels for NEON, which every AArch64 CPU has. */
#if defined(__aarch64__)
#include <arm_neon.h>

#define ISA neon
#define VECTOR_BYTES 16
#define NARROWER &isa_scalar
#include "kernels/template/vector.h"

INLINE floats widen_f16(halves value) { return (floats)vcvt_f32_f16((float16x4_t)value); }
INLINE halves narrow_f16(floats value) { return (halves)vcvt_f16_f32((float32x4_t)value); }
INLINE words widen_words(halves value) { return (words)vmovl_u16((uint16x4_t)value); }
INLINE halves narrow_words(words value) { return (halves)vmovn_u32((uint32x4_t)value); }

INLINE ints widen_bytes(bytes value) {
    return (ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32((uint32_t)value))));
}

INLINE bytes narrow_bytes(ints value) {
    int16x4_t low = vmovn_s32((int32x4_t)value);
    return (bytes)vget_lane_u32((uint32x2_t)vmovn_s16(vcombine_s16(low, low)), 0);
}

INLINE unsigned lanes_above(ints value, int32_t bound) {
    return vaddvq_u32((uint32x4_t)((value > bound) & (ints){1, 2, 4, 8}));
}

#include "kernels/template/table.h"
#endif
