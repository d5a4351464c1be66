/* The kernels for AVX-512 F, BW and DQ. On other CPUs, the tests supply emulated intrinsics. */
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
INLINE ints widen_bytes(bytes value) { return (ints)_mm512_cvtepi8_epi32((__m128i)value); }
INLINE bytes narrow_bytes(ints value) { return (bytes)_mm512_cvtepi32_epi8((__m512i)value); }

INLINE unsigned lanes_above(ints value, int32_t bound) {
    return _mm512_cmpgt_epi32_mask((__m512i)value, _mm512_set1_epi32(bound));
}

#include "kernels/template/table.h"
