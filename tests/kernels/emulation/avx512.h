/* AVX-512 for a CPU with only AVX2, put in front of isa_avx512.c. The compiler splits the wide vectors, SIMDe
 * supplies the intrinsics, and those that older SIMDe releases lack are made of two 256-bit halves. */
#ifndef KERNELS_EMULATION_AVX512_H
#define KERNELS_EMULATION_AVX512_H

#include <simde/x86/avx512/cmpgt.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/f16c.h>

#define EMULATED_INTRINSICS
#define NARROWER &isa_avx2
#define isa_avx512 isa_emulated

union halved {
    simde__m512i all;
    simde__m256i half[2];
    simde__m128i quarter[4];
};

#define EMULATE static inline __attribute__((always_inline))
#define WIDENED(widen, low, high) \
    ((union halved){.half = {(simde__m256i)widen(low), (simde__m256i)widen(high)}}.all)

EMULATE simde__m512i emulate_cvtph_ps(simde__m256i value) {
    union halved from = {.half = {value}};
    return WIDENED(simde_mm256_cvtph_ps, from.quarter[0], from.quarter[1]);
}

EMULATE simde__m512i emulate_cvtepu16_epi32(simde__m256i value) {
    union halved from = {.half = {value}};
    return WIDENED(simde_mm256_cvtepu16_epi32, from.quarter[0], from.quarter[1]);
}

EMULATE simde__m512i emulate_cvtepi8_epi32(simde__m128i value) {
    return WIDENED(simde_mm256_cvtepi8_epi32, value, simde_mm_unpackhi_epi64(value, value));
}

EMULATE simde__m256i emulate_cvtps_ph(simde__m512i value) {
    union halved from = {value}, to;
    for (int i = 0; i < 2; i++) to.quarter[i] = simde_mm256_cvtps_ph((simde__m256)from.half[i], 0);
    return to.half[0];
}

#define TRUNCATED(type, value) __builtin_convertvector((ints)(value), type)

#define __m512 simde__m512
#define __m512i simde__m512i
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtps_ph(all, value, nearest) emulate_cvtps_ph((simde__m512i)(value))
#define _mm512_cvtph_ps emulate_cvtph_ps
#define _mm512_cvtepu16_epi32 emulate_cvtepu16_epi32
#define _mm512_cvtepi8_epi32 emulate_cvtepi8_epi32
#define _mm512_cvtepi32_epi16(value) TRUNCATED(halves, value)
#define _mm512_cvtepi32_epi8(value) TRUNCATED(bytes, value)
#define _mm512_set1_epi32 simde_mm512_set1_epi32
#undef _mm512_cmpgt_epi32_mask
#define _mm512_cmpgt_epi32_mask simde_mm512_cmpgt_epi32_mask

#endif
