/* Has the library take the paths that are tuned for another processor, where this one can run them. */
#ifndef SUPPORT_CACHE_H
#define SUPPORT_CACHE_H

#include "base/cache.h"

enum { CACHE_KINDS = CACHE_SHARING + 1 };

static inline void pretend_cache_kind(uint64_t number) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2")) return;
#endif
    cache_kind = (enum cache_kind)(number % CACHE_KINDS);
}

#endif
