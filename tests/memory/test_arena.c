#include "support/test.h"

#include <unistd.h>

#include "memory/arena.h"

enum { HELD = 200, MOST_PAGES = 5 };

struct held {
    char *address;
    size_t length;
};

static const struct held *holder_by_scan(const struct held *held, uintptr_t address, size_t bytes) {
    for (int i = 0; i < HELD; i++) {
        uintptr_t start = (uintptr_t)held[i].address;
        if (start && address >= start && address + bytes <= start + held[i].length) return &held[i];
    }
    return NULL;
}

static void expect_as_by_scan(const struct held *held, const char *address, size_t bytes) {
    const struct held *holder = holder_by_scan(held, (uintptr_t)address, bytes);
    struct arena_location location = arena_locate(address, bytes);
    assert_int_equal(location.length, holder ? holder->length : 0);
    if (holder) assert_int_equal(location.offset, address - holder->address);
}

TEST(a_buffer_is_located_only_if_it_lies_within_one_live_allocation) {
    struct held held[HELD] = {0};
    size_t page = (size_t)getpagesize();
    uint64_t seed = 1;
    for (int trial = 0; trial < 4000; trial++) {
        struct held *one = &held[random_below(&seed, HELD)], was = *one;
        if (one->address) {
            arena_free(one->address + 1); /* not the start of an allocation, and so ignored */
            expect_as_by_scan(held, one->address, one->length);
            arena_free(one->address);
            *one = (struct held){0};
        } else {
            one->length = page * (1 + random_below(&seed, MOST_PAGES));
            assert_ok(arena_alloc(one->length - random_below(&seed, page), (void **)&one->address));
            was = *one;
        }
        expect_as_by_scan(held, was.address, was.length);
        expect_as_by_scan(held, was.address, was.length + 1);
        expect_as_by_scan(held, was.address - 1, 1);
        expect_as_by_scan(held, was.address + was.length - 1, 1);
        expect_as_by_scan(held, was.address + was.length, 1);
        expect_as_by_scan(held, was.address + random_below(&seed, was.length),
                          1 + random_below(&seed, was.length));
    }
    for (int i = 0; i < HELD; i++) arena_free(held[i].address);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_buffer_is_located_only_if_it_lies_within_one_live_allocation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
