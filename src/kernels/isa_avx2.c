/* The kernels for AVX2 with F16C. This file defines the primitives of template/vector.h, and the templates
 * do the rest. */
#include <immintrin.h>

#define ISA avx2
#define VECTOR_BYTES 32
#define NARROWER &isa_scalar
#include "kernels/template/vector.h"

INLINE floats widen_f16(halves value) { return _mm256_cvtph_ps((__m128i)value); }
INLINE halves narrow_f16(floats value) { return (halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
INLINE words widen_words(halves value) { return (words)_mm256_cvtepu16_epi32((__m128i)value); }

INLINE halves narrow_words(words value) {
    __m256i all = (__m256i)value;
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
}

INLINE ints widen_bytes(bytes value) {
    return (ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)value));
}

INLINE bytes narrow_bytes(ints value) {
    __m256i low = _mm256_shuffle_epi8((__m256i)value, _mm256_set1_epi32(0x0c080400));
    return (bytes)_mm_cvtsi128_si64(
        _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE unsigned lanes_above(ints value, int32_t bound) { return _mm256_movemask_ps((__m256)(value > bound)); }

#include "kernels/template/table.h"
