#include "base/copy.h"

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>

/* From about this size glibc copies with `rep movsb`. On AMD cores that is four times slower than vectors
 * when the two addresses lie just apart within their pages, as a large malloc and a shared slot do. */
enum { STRING_COPY_BYTES = 2048, LINE = 64 };

__attribute__((target("avx2"))) static inline void copy_line(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from),
            high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_storeu_si256((__m256i *)to, low);
    _mm256_storeu_si256((__m256i *)to + 1, high);
}

/* The first and last lines overlap their neighbours, so that the stores between them are aligned. */
__attribute__((target("avx2"))) static void copy_by_vectors(char *to, const char *from, size_t bytes) {
    copy_line(to, from);
    for (size_t at = LINE - (uintptr_t)to % LINE; at < bytes - LINE; at += LINE)
        copy_line(to + at, from + at);
    copy_line(to + bytes - LINE, from + bytes - LINE);
}

void copy_bytes(void *to, const void *from, size_t bytes) {
    if (bytes >= STRING_COPY_BYTES && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2"))
        copy_by_vectors(to, from, bytes);
    else memcpy(to, from, bytes);
}
#else
void copy_bytes(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }
#endif
