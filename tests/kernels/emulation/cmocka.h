/* The little of cmocka that the kernels' tests use, for a cross compiler that has no such library.
 * The first failure ends the program. */
#ifndef KERNELS_EMULATION_CMOCKA_H
#define KERNELS_EMULATION_CMOCKA_H

#include <stdio.h>
#include <stdlib.h>

struct CMUnitTest {
    const char *name;
    void (*run)(void **state);
};

#define cmocka_unit_test(test) \
    { #test, test }
#define print_message printf
#define fail_msg(...) (printf("%s:%d: ", __FILE__, __LINE__), printf(__VA_ARGS__), puts(""), exit(1))
#define assert_true(condition) ((condition) ? (void)0 : fail_msg("%s", #condition))
#define assert_false(condition) assert_true(!(condition))
#define assert_int_equal(a, b) assert_true((a) == (b))
#define assert_memory_equal(a, b, bytes) assert_true(memcmp((const char *)(a), (const char *)(b), bytes) == 0)

static inline int _cmocka_run_group_tests(const char *group, const struct CMUnitTest *tests, size_t count,
                                          void *setup, void *teardown) {
    (void)setup, (void)teardown;
    for (size_t i = 0; i < count; i++) {
        tests[i].run(NULL);
        printf("%s: %s: ok\n", group, tests[i].name);
    }
    return 0;
}

#endif
