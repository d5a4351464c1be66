#include "base/cache.h"

enum cache_kind cache_kind;

#if defined(__x86_64__)
__attribute__((constructor)) static void find_cache_kind(void) {
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2")) return;
    if (__builtin_cpu_is("amd")) cache_kind = CACHE_MOVING;
    if (__builtin_cpu_is("intel")) cache_kind = CACHE_SHARING;
}
#endif
