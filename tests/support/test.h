/* cmocka, with the headers that it needs first, and a seeded generator. */
#ifndef SUPPORT_TEST_H
#define SUPPORT_TEST_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>
#include <gradsync.h>

#define TEST(name) static void name(__attribute__((unused)) void **state)

enum { EXIT_SKIPPED = 77 };

#define assert_ok(call)                                                        \
    do {                                                                       \
        if ((call) != GSYNC_OK) fail_msg("%s: %s", #call, gsync_last_error()); \
    } while (0)

/* The call fails with `status`, and its message contains `words`. */
#define assert_error(call, status, words)                                                                   \
    do {                                                                                                    \
        assert_int_equal(call, status);                                                                     \
        if (!strstr(gsync_last_error(), words)) fail_msg("\"%s\" lacks \"%s\"", gsync_last_error(), words); \
    } while (0)

/* SplitMix64. */
static inline uint64_t random_next(uint64_t *seed) {
    uint64_t z = *seed += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return z ^ z >> 31;
}

static inline size_t random_below(uint64_t *seed, size_t bound) { return random_next(seed) % bound; }

/* Uniform in [-1, 1). */
static inline double random_real(uint64_t *seed) { return (double)(random_next(seed) >> 11) * 0x1p-52 - 1; }

#endif
