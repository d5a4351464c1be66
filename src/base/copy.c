#include "base/copy.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>

#include "base/clock.h"
#include "base/cpu.h"

/* From about this size glibc copies with `rep movsb`. On AMD cores that is twenty times slower than vectors
 * when the target lies 16 bytes further into its page than the source, as a large malloc does than a slot. */
enum { STRING_COPY_BYTES = 2048 };

enum { LINE = 64, CLAIMED_BYTES = 2048, STREAMED_BYTES = 4096, STREAMED_COPIES = 32 };

/* Copies to a core of the same complex run at 10 to 17 bytes a nanosecond, and to another at about 5. */
enum { FAR_BYTES_PER_NS = 7 };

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

__attribute__((target("avx2"))) static size_t copy_both_by_vectors(struct copy_pair pair, size_t bytes) {
    size_t at = 0;
    for (; at + LINE <= bytes; at += LINE)
        for (int i = 0; i < 2; i++) copy_line((char *)pair.to[i] + at, (const char *)pair.from[i] + at);
    return at;
}

/* Taking lines back from another of AMD's core complexes is three times slower than going through memory. */
__attribute__((target("avx2"))) static void copy_past_the_cache(char *to, const char *from, size_t bytes) {
    size_t at = -(uintptr_t)to % LINE;
    memcpy(to, from, at);
    for (; at + LINE <= bytes; at += LINE) {
        _mm256_stream_si256((__m256i *)(to + at), _mm256_loadu_si256((const __m256i *)(from + at)));
        _mm256_stream_si256((__m256i *)(to + at) + 1, _mm256_loadu_si256((const __m256i *)(from + at) + 1));
    }
    memcpy(to + at, from + at, bytes - at);
    _mm_sfence();
}

/* Stores fetch their lines a few at a time, and prefetches all at once. */
static void claim_lines(char *to, size_t bytes) {
    for (size_t at = 0; at < bytes; at += LINE) cpu_claim_line(to + at);
}

static bool is_tuned_for(void) { return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2"); }

void copy_bytes(void *to, const void *from, size_t bytes) {
    if (bytes >= STRING_COPY_BYTES && is_tuned_for()) copy_by_vectors(to, from, bytes);
    else memcpy(to, from, bytes);
}

void copy_both(const struct copy_pair *pair, size_t bytes) {
    size_t done = is_tuned_for() ? copy_both_by_vectors(*pair, bytes) : 0;
    for (int i = 0; i < 2; i++)
        memcpy((char *)pair->to[i] + done, (const char *)pair->from[i] + done, bytes - done);
}

/* Cores move, above all in a virtual machine, so every so often a copy through the cache is timed. */
void copy_bytes_away(void *to, const void *from, size_t bytes, unsigned *distance) {
    bool tuned = is_tuned_for(), large = tuned && bytes >= STREAMED_BYTES;
    if (large && *distance > 0) {
        --*distance;
        copy_past_the_cache(to, from, bytes);
        return;
    }
    int64_t began = large ? clock_ns() : 0;
    for (size_t at = 0; at < bytes; at += CLAIMED_BYTES) {
        size_t part = bytes - at < CLAIMED_BYTES ? bytes - at : CLAIMED_BYTES;
        if (tuned) claim_lines((char *)to + at, part);
        copy_bytes((char *)to + at, (const char *)from + at, part);
    }
    if (large && (clock_ns() - began) * FAR_BYTES_PER_NS > (int64_t)bytes) *distance = STREAMED_COPIES;
}
#else
void copy_bytes(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }

void copy_both(const struct copy_pair *pair, size_t bytes) {
    for (int i = 0; i < 2; i++) memcpy(pair->to[i], pair->from[i], bytes);
}

void copy_bytes_away(void *to, const void *from, size_t bytes, unsigned *distance) {
    (void)distance;
    memcpy(to, from, bytes);
}
#endif
