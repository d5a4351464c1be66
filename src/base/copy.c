#include "base/copy.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>

#include "base/cache.h"
#include "base/clock.h"

/* From about this size glibc copies with `rep movsb`. On AMD cores that is twenty times slower than vectors
 * when the target lies 16 bytes further into its page than the source, as a large malloc buffer does
 * when it is copied from page-aligned shared memory. */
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

/* Stores that straddle two lines cost more than such loads, so each copy aligns its own, as above. */
__attribute__((target("avx2"))) static void copy_both_by_vectors(struct copy_pair pair, size_t bytes) {
    char *to[2];
    const char *from[2];
    for (int i = 0; i < 2; i++) {
        size_t head = -(uintptr_t)pair.to[i] % LINE;
        copy_line(pair.to[i], pair.from[i]);
        to[i] = (char *)pair.to[i] + head;
        from[i] = (const char *)pair.from[i] + head;
    }
    size_t lines = bytes / LINE - 1;
    for (size_t at = 0; at < lines * LINE; at += LINE)
        for (int i = 0; i < 2; i++) copy_line(to[i] + at, from[i] + at);
    for (int i = 0; i < 2; i++)
        for (size_t at = bytes - 2 * LINE; at < bytes; at += LINE)
            copy_line((char *)pair.to[i] + at, (const char *)pair.from[i] + at);
}

/* Taking lines back from another of AMD's core complexes is three times slower than going through memory, so
 * this uses non-temporal stores. */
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

/* `bytes` is at least CLAIM_AHEAD_BYTES. No line past the end is claimed, since another core may be using it.
 */
__attribute__((target("avx2"))) static void copy_claiming(char *to, const char *from, size_t bytes,
                                                          bool takes) {
    cache_claim(to, CLAIM_AHEAD_BYTES);
    if (takes) cache_claim(from, CLAIM_AHEAD_BYTES);
    copy_line(to, from);
    for (size_t at = LINE - (uintptr_t)to % LINE; at < bytes - LINE; at += LINE) {
        size_t ahead = at + CLAIM_AHEAD_BYTES - LINE;
        if (ahead < bytes) {
            cache_claim_line(to + ahead);
            if (takes) cache_claim_line(from + ahead);
            else __builtin_prefetch(from + ahead);
        }
        copy_line(to + at, from + at);
    }
    copy_line(to + bytes - LINE, from + bytes - LINE);
}

void copy_bytes(void *to, const void *from, size_t bytes) {
    if (bytes < STRING_COPY_BYTES || cache_kind == CACHE_UNTUNED) memcpy(to, from, bytes);
    else if (cache_kind == CACHE_MOVING) copy_by_vectors(to, from, bytes);
    else copy_claiming(to, from, bytes, false);
}

void copy_bytes_taken(void *to, const void *from, size_t bytes) {
    if (bytes >= CLAIM_AHEAD_BYTES && cache_kind == CACHE_SHARING) copy_claiming(to, from, bytes, true);
    else copy_bytes(to, from, bytes);
}

void copy_bytes_uncached(void *to, const void *from, size_t bytes) {
    if (bytes >= STREAMED_BYTES && cache_kind == CACHE_MOVING) copy_past_the_cache(to, from, bytes);
    else copy_bytes(to, from, bytes);
}

void copy_both(const struct copy_pair *pair, size_t bytes) {
    if (cache_kind == CACHE_MOVING && bytes >= 2 * (size_t)LINE) copy_both_by_vectors(*pair, bytes);
    else
        for (int i = 0; i < 2; i++) memcpy(pair->to[i], pair->from[i], bytes);
}

/* The distance between two ranks changes when the scheduler or a hypervisor moves them, so every so often a
 * copy through the cache is timed again. */
static void copy_to_any_complex(char *to, const char *from, size_t bytes, unsigned *distance) {
    bool large = bytes >= STREAMED_BYTES;
    if (large && *distance > 0) {
        --*distance;
        copy_past_the_cache(to, from, bytes);
        return;
    }
    int64_t began = large ? clock_ns() : 0;
    for (size_t at = 0; at < bytes; at += CLAIMED_BYTES) {
        size_t part = min_size(bytes - at, CLAIMED_BYTES);
        cache_claim(to + at, part); /* Stores alone would fetch only a few lines at a time. */
        copy_bytes(to + at, from + at, part);
    }
    if (large && (clock_ns() - began) * FAR_BYTES_PER_NS > (int64_t)bytes) *distance = STREAMED_COPIES;
}

void copy_bytes_away(void *to, const void *from, size_t bytes, unsigned *distance) {
    if (cache_kind == CACHE_MOVING) copy_to_any_complex(to, from, bytes, distance);
    else if (bytes >= CLAIM_AHEAD_BYTES && cache_kind == CACHE_SHARING) copy_claiming(to, from, bytes, false);
    else memcpy(to, from, bytes);
}
#else
void copy_bytes(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }

void copy_bytes_taken(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }

void copy_bytes_uncached(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }

void copy_both(const struct copy_pair *pair, size_t bytes) {
    for (int i = 0; i < 2; i++) memcpy(pair->to[i], pair->from[i], bytes);
}

void copy_bytes_away(void *to, const void *from, size_t bytes, unsigned *distance) {
    (void)distance;
    memcpy(to, from, bytes);
}
#endif
