#include "kernels/every_isa.h"
#include "kernels/reference.h"

enum { BLOCKS = 60, COUNT = BLOCKS * BLOCK_COUNT };

static float values[COUNT], errors[COUNT], decoded[COUNT];
static union {
    struct bf16_block bf16[BLOCKS];
    struct int8_block int8[BLOCKS];
    float any[COUNT]; /* room for every format */
} blocks;

/* Blocks range from subnormal to nearly the largest float. Those of whole numbers are full of ties. */
static void fill(uint64_t seed) {
    for (size_t i = 0; i < COUNT; i++) {
        int block = (int)(i / BLOCK_COUNT);
        values[i] = (float)ldexp(random_real(&seed), block * 275 / (BLOCKS - 1) - 148);
        if (block == 30) values[i] = i % BLOCK_COUNT ? (float)random_below(&seed, 508) - 254 : 254;
        if (block == 31) values[i] = (float)random_below(&seed, 1024);
        if (block == 32) values[i] = 0;
    }
}

static void round_trip(enum block_format format, float weight) {
    block_kernels(format)->encode(values, BLOCKS, weight, &blocks, errors);
    block_kernels(format)->decode(&blocks, BLOCKS, false, decoded);
}

static void check_errors_and_largest(enum block_format format, float weight) {
    float largest = 0;
    for (size_t i = 0; i < COUNT; i++) {
        assert_true(errors[i] == (values[i] - decoded[i]) * weight);
        largest = fmaxf(largest, fabsf(decoded[i]));
    }
    assert_true(block_kernels(format)->largest(&blocks, BLOCKS) == largest);
}

TEST(bf16_rounds_to_nearest_even) {
    fill(1);
    round_trip(BLOCK_FORMAT_BF16, 3);
    for (size_t i = 0; i < COUNT; i++) {
        assert_int_equal(get_bits(&blocks, GSYNC_BF16, i), bits_of(values[i], GSYNC_BF16));
        assert_true(decoded[i] == get_real(&blocks, GSYNC_BF16, i));
    }
    check_errors_and_largest(BLOCK_FORMAT_BF16, 3);
}

TEST(int8_follows_its_format_and_errs_by_half_a_step) {
    fill(2);
    round_trip(BLOCK_FORMAT_INT8, 1);
    for (size_t b = 0; b < BLOCKS; b++) {
        const float *x = values + b * BLOCK_COUNT;
        float top = 0;
        for (size_t i = 0; i < BLOCK_COUNT; i++) top = fmaxf(top, fabsf(x[i]));
        float scale = top < INT8_LEAST_TOP ? 0 : top / 127;
        assert_true(blocks.int8[b].scale == scale);
        for (size_t i = 0; i < BLOCK_COUNT; i++) {
            float step = scale == 0 ? 0 : rintf(x[i] * (127 / top));
            assert_true(blocks.int8[b].steps[i] == step && decoded[b * BLOCK_COUNT + i] == step * scale);
            assert_true(scale == 0 || fabsf(errors[b * BLOCK_COUNT + i]) <= 0.5001 * scale);
        }
    }
    check_errors_and_largest(BLOCK_FORMAT_INT8, 1);
}

TEST(decoding_can_add_and_errors_can_replace_the_values) {
    static float sums[COUNT];
    for (enum block_format format = 0; format < BLOCK_FORMATS; format++) {
        fill(3);
        round_trip(format, 1);
        block_kernels(format)->encode(values, BLOCKS, 1, &blocks, values);
        assert_memory_equal(values, errors, sizeof values);
        memcpy(sums, errors, sizeof sums);
        block_kernels(format)->decode(&blocks, BLOCKS, true, sums);
        for (size_t i = 0; i < COUNT; i++) assert_true(sums[i] == errors[i] + decoded[i]);
    }
}

TEST(infinities_and_nans_survive_at_any_place_in_a_block) {
    /* Rounding would carry the last two into a number. */
    static const uint32_t SPECIAL[] = {0x7f800000, 0xff800000, 0x7fc00000, 0xffffffff, 0x7f800001};
    for (size_t round = 0; round < 40; round++) {
        enum block_format format = round % BLOCK_FORMATS;
        size_t place = round * 379;
        fill(4);
        put_bits(values, GSYNC_F32, place, SPECIAL[round % COUNT_OF(SPECIAL)]);
        round_trip(format, 1);
        assert_true(isnan(values[place]) ? isnan(decoded[place]) : decoded[place] == values[place]);
        assert_false(isfinite(block_kernels(format)->largest(&blocks, BLOCKS)));
        for (size_t i = 0; i < COUNT; i++)
            if (i / BLOCK_COUNT != place / BLOCK_COUNT) assert_true(isfinite(decoded[i]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bf16_rounds_to_nearest_even),
        cmocka_unit_test(int8_follows_its_format_and_errs_by_half_a_step),
        cmocka_unit_test(decoding_can_add_and_errors_can_replace_the_values),
        cmocka_unit_test(infinities_and_nans_survive_at_any_place_in_a_block),
    };
    return run_on_every_isa(tests, COUNT_OF(tests));
}
