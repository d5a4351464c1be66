#include <math.h>

#include "base/types.h"
#include "kernels/reduce.h"
#include "reducer/backend/host_vector.h"
#include "support/test.h"

static struct vector over(void *array, gsync_dtype dtype, size_t first) {
    return vector_of((gsync_memory){array, 0}, dtype, first);
}

TEST(only_inf_and_nan_are_not_finite_however_large_the_rest) {
    uint64_t seed = 1, elements[40] = {0};
    for (gsync_dtype dtype = GSYNC_F32; dtype <= GSYNC_BF16; dtype++)
        for (uint64_t top = 0; top <= UINT16_MAX; top++) {
            size_t size = dtype_size(dtype);
            uint64_t bits = (top << 48 | (top % 2 ? random_next(&seed) >> 16 : 0)) >> (64 - 8 * size);
            char *place = memcpy((char *)elements + top % COUNT_OF(elements) * size, &bits, size);
            double value;
            kernel_convert(place, dtype, 1, &value, GSYNC_F64);
            assert_int_equal(host_is_finite(over(elements, dtype, 0), COUNT_OF(elements)), !!isfinite(value));
            memset(place, 0, size);
        }
}

TEST(non_temporal_stores_give_the_bits_of_plain_arithmetic_at_any_alignment) {
    enum { ROOM = 3000 };
    static float from[ROOM], to[ROOM], wanted[ROOM];
    uint64_t seed = 2;
    for (int round = 0; round < 400; round++) {
        for (size_t i = 0; i < ROOM; i++)
            from[i] = (float)ldexp(random_real(&seed), -(int)random_below(&seed, 150)), to[i] = wanted[i] = 5;
        size_t source = random_below(&seed, 32), target = random_below(&seed, 32),
               count = random_below(&seed, ROOM - 32);
        struct vector_step step = {round & 1 ? 0.3 : 1, round & 2 ? 7 : 1, round % 5 == 0};
        for (size_t i = 0; i < count; i++) {
            float value = from[source + i] * (float)step.factor / (float)step.divisor;
            wanted[target + i] = step.add ? 5 + value : value;
        }
        host_move_uncached(over(to, GSYNC_F32, target), over(from, GSYNC_F32, source), count, step);
        assert_memory_equal(to, wanted, sizeof to);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(non_temporal_stores_give_the_bits_of_plain_arithmetic_at_any_alignment),
        cmocka_unit_test(only_inf_and_nan_are_not_finite_however_large_the_rest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
