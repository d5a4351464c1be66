/* Ways to make a process run short. A test that includes this is linked by gradsync_ration_allocations. */
#ifndef SUPPORT_SHORTAGES_H
#define SUPPORT_SHORTAGES_H

#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/holdings.h"

static atomic_long allocations_left = LONG_MAX;

/* The linker sends the library's calls here. */
#define RATIONED(name, parameters, arguments)                                           \
    void *__real_##name parameters, *__wrap_##name parameters;                          \
    void *__wrap_##name parameters {                                                    \
        if (atomic_fetch_sub(&allocations_left, 1) > 0) return __real_##name arguments; \
        errno = ENOMEM;                                                                 \
        return NULL;                                                                    \
    }
RATIONED(malloc, (size_t bytes), (bytes))
RATIONED(calloc, (size_t count, size_t size), (count, size))
RATIONED(realloc, (void *memory, size_t bytes), (memory, bytes))
RATIONED(reallocarray, (void *memory, size_t count, size_t size), (memory, count, size))
RATIONED(aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))

static inline void cap(int resource, rlim_t value) {
    struct rlimit limit;
    CHECK(getrlimit(resource, &limit) == 0);
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    CHECK(setrlimit(resource, &limit) == 0);
}

static inline void ration_allocations(int level) { atomic_store(&allocations_left, level); }

static inline void cap_descriptors(int level) {
    cap(RLIMIT_NOFILE, (rlim_t)holdings_now().descriptors - 1 + level);
}

static inline void cap_address_space(int level) {
    char pages[32] = "";
    FILE *sizes = fopen("/proc/self/statm", "re");
    CHECK(sizes && fgets(pages, sizeof pages, sizes));
    fclose(sizes);
    cap(RLIMIT_AS, strtoul(pages, NULL, 10) * getpagesize() + ((rlim_t)level << 20));
}

static inline void end_shortages(void) {
    atomic_store(&allocations_left, LONG_MAX);
    cap(RLIMIT_NOFILE, RLIM_INFINITY), cap(RLIMIT_AS, RLIM_INFINITY);
}

#endif
