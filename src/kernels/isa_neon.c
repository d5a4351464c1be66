/* NEON, which every AArch64 CPU has. */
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

#include "kernels/template/table.h"
#endif
