#include "support/test.h"

#include "base/copy.h"
#include "support/cache.h"

enum { ROOM = 40000 };

TEST(the_copies_move_exactly_their_bytes_at_any_alignment) {
    static char from[ROOM], got[ROOM], expected[ROOM];
    uint64_t seed = 1;
    for (size_t i = 0; i < ROOM; i++) from[i] = (char)random_next(&seed);
    for (int trial = 0; trial < 5000; trial++) {
        size_t bytes = ((size_t)1 << random_below(&seed, 16)) - 1 + random_below(&seed, 130);
        size_t source = random_below(&seed, 130), target = random_below(&seed, 130);
        pretend_cache_kind(random_next(&seed));
        if (trial % 5 == 3) bytes -= bytes % 2;
        memcpy(expected + target, from + source, bytes);
        size_t half = bytes / 2;
        if (trial % 5 == 3)
            copy_both(&(struct copy_pair){{from + source, from + source + half},
                                          {got + target, got + target + half}},
                      half);
        else if (trial % 10 == 7) copy_bytes_uncached(got + target, from + source, bytes);
        else if (trial % 5 == 2) copy_bytes(got + target, from + source, bytes);
        else if (trial % 5 == 4) copy_bytes_taken(got + target, from + source, bytes);
        else copy_bytes_away(got + target, from + source, bytes, &(unsigned){trial % 5});
        assert_int_equal(memcmp(got, expected, ROOM), 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_copies_move_exactly_their_bytes_at_any_alignment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
