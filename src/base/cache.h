/* Software prefetching, tuned to how the processor's coherence protocol passes a line between cores. To claim
 * a line is to prefetch it for ownership (an RFO, or prefetchw). Nothing here changes a result. */
#ifndef BASE_CACHE_H
#define BASE_CACHE_H

#include "base/types.h"

/* What happens to a line that one core has written when another core reads it. The tuned kinds imply AVX2. */
enum cache_kind {
    CACHE_UNTUNED,
    CACHE_MOVING, /* AMD: the line migrates to the reader's cache. */
    CACHE_SHARING /* Intel: both keep a copy, so the next write must invalidate the other, unless the reader
                     claimed the line. */
};

/* This is set when the library is loaded. */
extern enum cache_kind cache_kind __attribute__((visibility("hidden")));

enum { CLAIM_AHEAD_BYTES = 1024 };

/* Prefetches a line for ownership, ahead of a write to it. */
static inline void cache_claim_line(const void *address) {
#if defined(__x86_64__)
    /* The builtin emits this instruction only with -mprfchw. Cores that lack it treat it as a no-op. */
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

static inline void cache_claim(const void *address, size_t length) {
    for (size_t at = 0; at < length; at += CACHE_LINE) cache_claim_line((const char *)address + at);
}

static inline void cache_fetch(const void *address, size_t length) {
    for (size_t at = 0; at < length; at += CACHE_LINE) __builtin_prefetch((const char *)address + at);
}

#endif
