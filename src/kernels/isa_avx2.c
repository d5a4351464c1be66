/* AVX2 with F16C. */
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

#include "kernels/template/table.h"
