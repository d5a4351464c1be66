/* How cache lines pass between cores. This changes only speed, never a result. */
#ifndef BASE_CACHE_H
#define BASE_CACHE_H

#include "base/types.h"

/* What becomes of a line that one core has written and another reads. All but the first imply AVX2. */
enum cache_kind {
    CACHE_UNTUNED,
    CACHE_MOVING, /* AMD: the reader takes it over */
    CACHE_SHARING /* Intel: both keep it, so a write takes a second trip, unless the reader claimed it */
};

/* Set at load time. */
extern enum cache_kind cache_kind __attribute__((visibility("hidden")));

enum { CLAIM_AHEAD_BYTES = 1024 };

/* Starts to fetch a line in order to write to it. */
static inline void cache_claim_line(const void *address) {
#if defined(__x86_64__)
    /* The builtin gives this only with -mprfchw. Older cores take it as a no-op. */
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
