/* AVX-512 F, BW and DQ. Tests on other CPUs supply the intrinsics themselves. */
#ifndef EMULATED_INTRINSICS
#include <immintrin.h>
#define NARROWER &isa_avx2
#endif

#define ISA avx512
#define VECTOR_BYTES 64
#include "kernels/template/vector.h"

INLINE floats widen_f16(halves value) { return (floats)_mm512_cvtph_ps((__m256i)value); }

INLINE halves narrow_f16(floats value) {
    return (halves)_mm512_maskz_cvtps_ph(0xffff, (__m512)value, _MM_FROUND_TO_NEAREST_INT);
}

INLINE words widen_words(halves value) { return (words)_mm512_cvtepu16_epi32((__m256i)value); }
INLINE halves narrow_words(words value) { return (halves)_mm512_cvtepi32_epi16((__m512i)value); }

#include "kernels/template/table.h"
