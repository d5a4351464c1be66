/* The cases in which other libraries round twice or lose a NaN. */
#include <stdlib.h>

#include "kernels/reference.h"
#include "support/ways.h"

enum { COUNT = 5001 };

/* All ranks' own `mine` at every position must reduce to `expected`, in a short buffer and a long one. */
static void expect(struct rank *self, gsync_dtype dtype, gsync_op op, double mine, double expected) {
    static double buffer[COUNT];
    for (size_t count = 1; count <= COUNT; count += COUNT - 1) {
        for (size_t i = 0; i < count; i++) put_real(buffer, dtype, i, mine);
        CHECK_OK(gsync_allreduce(self->group, buffer, buffer, count, dtype, op));
        for (size_t i = 0; i < count; i++) CHECK(get_bits(buffer, dtype, i) == bits_of(expected, dtype));
    }
}

static void check_edge_cases(struct rank *self) {
    for (int odd = 0; odd < self->size; odd++) {
        expect(self, GSYNC_BF16, GSYNC_SUM, self->rank == odd ? 256 : 1, 258);
        for (int dtype = GSYNC_F32; dtype <= GSYNC_BF16; dtype++) {
            expect(self, dtype, GSYNC_MIN, self->rank == odd ? NAN : 1, NAN);
            expect(self, dtype, GSYNC_MAX, self->rank == odd ? NAN : 1, NAN);
        }
    }
    expect(self, GSYNC_F16, GSYNC_AVG, 60000, 60000);
    expect(self, GSYNC_F32, GSYNC_SUM, 0x1p-149, 0x3p-149);
    expect(self, GSYNC_F16, GSYNC_SUM, 0x1p-24, 0x3p-24);
}

TEST(every_algorithm_rounds_once_and_keeps_nan_and_subnormals) {
    run_each_way((struct ranks){.size = 3}, check_edge_cases);
    for (int algorithm = GSYNC_ALGORITHM_DOUBLING; algorithm <= GSYNC_ALGORITHM_HIERARCHICAL; algorithm++)
        run_ranks((struct ranks){.size = 3, .config.algorithm = algorithm}, check_edge_cases);
}

static void average_large_integers(struct rank *self) {
    enum { PART = 50001 };
    static int8_t values[3 * PART], part[PART];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = (int8_t)(i % 7 ? -128 + self->rank / 2 : 127 - self->rank);
    CHECK_OK(gsync_reduce_scatter(self->group, values, part, PART, GSYNC_I8, GSYNC_AVG));
    for (size_t i = 0; i < PART; i++) CHECK(part[i] == (((size_t)self->rank * PART + i) % 7 ? -127 : 126));
    uint32_t word = UINT32_MAX - self->rank;
    CHECK_OK(gsync_allreduce(self->group, &word, &word, 1, GSYNC_U32, GSYNC_AVG));
    CHECK(word == UINT32_MAX - 1);
}

TEST(a_mean_of_integers_is_right_where_their_sum_would_wrap) {
    run_each_way((struct ranks){.size = 3}, average_large_integers);
}

static void reduce_inside_other_lengths(struct rank *self) {
    enum { LONG = 300000 };
    float *values = malloc(3 * sizeof(float) * LONG), *whole = values + LONG, *part = whole + LONG;
    uint64_t seed = self->rank, shared_seed = 5;
    for (size_t i = 0; i < LONG; i++) values[i] = (float)random_real(&seed);
    CHECK_OK(gsync_allreduce(self->group, values, whole, LONG, GSYNC_F32, GSYNC_AVG));
    for (size_t count = 1; count < LONG; count *= 5) {
        size_t start = random_below(&shared_seed, LONG - count);
        CHECK_OK(gsync_allreduce(self->group, values + start, part, count, GSYNC_F32, GSYNC_AVG));
        for (size_t i = 0; i < count; i++)
            CHECK(get_bits(part, GSYNC_F32, i) == get_bits(whole, GSYNC_F32, start + i));
    }
    free(values);
}

TEST(values_reduce_to_the_same_bits_inside_any_length) {
    run_each_way((struct ranks){.size = 5}, reduce_inside_other_lengths);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_algorithm_rounds_once_and_keeps_nan_and_subnormals),
        cmocka_unit_test(a_mean_of_integers_is_right_where_their_sum_would_wrap),
        cmocka_unit_test(values_reduce_to_the_same_bits_inside_any_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
