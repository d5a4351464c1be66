#include <fenv.h>
#include <stdlib.h>

#include "base/cache.h"
#include "kernels/every_isa.h"
#include "kernels/float_mode.h"
#include "kernels/reference.h"

enum { OUTPUTS_MAX = 5, GUARD = 0x5a };

struct trial {
    struct reduction reduction;
    size_t count;
    bool in_place; /* the first output is the last input */
    bool wild;     /* values are any bits, or special, rather than near 1 */
    bool copies;   /* by kernel_reduce_and_copy */
    float_mode mode;
};

static gsync_dtype input_type(const struct reduction *reduction, int input) {
    return reduction->wide_inputs && reduction->wide_inputs[input] ? dtype_wide(reduction->dtype)
                                                                   : reduction->dtype;
}

static gsync_dtype output_type(const struct reduction *reduction) {
    return reduction->wide_output ? dtype_wide(reduction->dtype) : reduction->dtype;
}

static double combine_reals(gsync_op op, double a, double b) {
    if (op == GSYNC_SUM || op == GSYNC_AVG) return a + b;
    if (op == GSYNC_PROD) return a * b;
    if (isnan(a) || isnan(b)) return NAN;
    bool a_is_lower = a == b ? signbit(a) != 0 : a < b;
    return a_is_lower == (op == GSYNC_MIN) ? a : b;
}

/* A double has over twice a float's digits, so rounding its result again is the float operation. */
static double real_tree(const struct reduction *reduction, int first, int count, size_t i) {
    if (count == 1) return get_real(reduction->inputs[first], input_type(reduction, first), i);
    int left = 1;
    while (2 * left < count) left *= 2;
    double result = combine_reals(reduction->op, real_tree(reduction, first, left, i),
                                  real_tree(reduction, first + left, count - left, i));
    return reduction->dtype == GSYNC_F64 ? result : (float)result;
}

static uint64_t expected_real(const struct reduction *reduction, size_t i) {
    double result = real_tree(reduction, 0, reduction->input_count, i);
    if (reduction->divisor > 1) result /= reduction->divisor;
    return bits_of(reduction->dtype == GSYNC_F64 ? result : (float)result, output_type(reduction));
}

static uint64_t expected_integer(const struct reduction *reduction, size_t i) {
    gsync_dtype dtype = reduction->dtype;
    uint64_t all = UINT64_MAX >> (64 - 8 * dtype_size(dtype));
    uint64_t sign = gsync_dtype_name(dtype)[0] == 'i' ? all / 2 + 1 : 0;
    uint64_t a = get_bits(reduction->inputs[0], dtype, i);
    for (int input = 1; input < reduction->input_count; input++) {
        uint64_t b = get_bits(reduction->inputs[input], dtype, i);
        bool a_is_lower = (a ^ sign) < (b ^ sign);
        uint64_t results[] = {a + b, a + b, a * b, a_is_lower ? a : b, a_is_lower ? b : a,
                              a & b, a | b, a ^ b};
        a = results[reduction->op] & all;
    }
    if (reduction->divisor <= 1) return a;
    return a & sign ? -((-a & all) / reduction->divisor) & all : a / reduction->divisor;
}

static uint64_t random_element(uint64_t *seed, gsync_dtype dtype, bool wild) {
    static const double SPECIAL[] = {0, -0.0, 0, -0.0, INFINITY, -INFINITY, NAN, 65504, 1};
    if (!dtype_is_float(dtype)) return random_next(seed) | !wild;
    switch (wild ? random_below(seed, 4) : 3) {
    case 0: return random_next(seed);
    case 1: return bits_of(SPECIAL[random_below(seed, COUNT_OF(SPECIAL))], dtype);
    case 2: return random_below(seed, 200); /* subnormal */
    default: return bits_of(2 * random_real(seed), dtype);
    }
}

/* Arrays start one element into an allocation, so they are not aligned to a vector. */
static void *new_array(gsync_dtype dtype, size_t count) {
    size_t size = dtype_size(dtype);
    char *memory = malloc((count + 2) * size);
    return (char *)memset(memory, GUARD, (count + 2) * size) + size;
}

static void free_array(void *array, gsync_dtype dtype, size_t count) {
    unsigned char *bytes = array;
    assert_true(bytes[-1] == GUARD && bytes[count * dtype_size(dtype)] == GUARD);
    free(bytes - dtype_size(dtype));
}

static void reduce_and_check_copies(const struct reduction *reduction, size_t count, uint64_t *seed) {
    gsync_dtype dtype = reduction->dtype;
    void *from[2];
    struct copy_pair copies;
    for (int c = 0; c < 2; c++) {
        copies.from[c] = from[c] = new_array(dtype, count);
        copies.to[c] = new_array(dtype, count);
        for (size_t i = 0; i < count; i++) put_bits(from[c], dtype, i, random_element(seed, dtype, true));
    }
    kernel_reduce_and_copy(reduction, &copies, count);
    for (int c = 0; c < 2; c++) {
        assert_true(memcmp(copies.to[c], from[c], count * dtype_size(dtype)) == 0);
        free_array(from[c], dtype, count);
        free_array(copies.to[c], dtype, count);
    }
}

static void check(struct trial trial, uint64_t *seed) {
    struct reduction *reduction = &trial.reduction;
    int last = reduction->input_count - 1;
    void **inputs = calloc(last + 1, sizeof *inputs), *outputs[OUTPUTS_MAX];
    for (int input = 0; input <= last; input++) {
        gsync_dtype dtype = input_type(reduction, input);
        inputs[input] = new_array(dtype, trial.count);
        for (size_t i = 0; i < trial.count; i++)
            put_bits(inputs[input], dtype, i, random_element(seed, dtype, trial.wild));
    }
    gsync_dtype dtype = output_type(reduction);
    int shared = trial.in_place && dtype == input_type(reduction, last);
    for (int o = 0; o < reduction->output_count; o++)
        outputs[o] = o < shared ? inputs[last] : new_array(dtype, trial.count);
    reduction->inputs = (const void *const *)inputs;
    reduction->outputs = outputs;
    reduction->claims = reduction->inputs;

    void *expected = new_array(dtype, trial.count);
    for (size_t i = 0; i < trial.count; i++)
        put_bits(expected, dtype, i,
                 dtype_is_float(dtype) ? expected_real(reduction, i) : expected_integer(reduction, i));

    float_mode_set(trial.mode);
    if (trial.copies) reduce_and_check_copies(reduction, trial.count, seed);
    else kernel_reduce(reduction, trial.count);
    float_mode afterwards = float_mode_get();
    float_mode_set(FLOAT_MODE_STANDARD);
    assert_int_equal(afterwards | FLOAT_MODE_FLAGS, trial.mode | FLOAT_MODE_FLAGS);

    for (int o = 0; o < reduction->output_count; o++) {
        if (memcmp(outputs[o], expected, trial.count * dtype_size(dtype)) != 0)
            fail_msg("%s of %d inputs of %zu x %s over %d", gsync_op_name(reduction->op), last + 1,
                     trial.count, gsync_dtype_name(reduction->dtype), reduction->divisor);
        if (o >= shared) free_array(outputs[o], dtype, trial.count);
    }
    for (int input = 0; input <= last; input++)
        free_array(inputs[input], input_type(reduction, input), trial.count);
    free_array(expected, dtype, trial.count);
    free(inputs);
}

static void check_random(gsync_dtype dtype, gsync_op op, int inputs, size_t count, float_mode mode,
                         uint64_t *seed) {
    static const int DIVISORS[] = {0, 1, 2, 3, 7, 8, 300};
    bool *wide = calloc(inputs, sizeof *wide);
    for (int i = 0; i < inputs; i++) wide[i] = random_below(seed, 2);
    struct trial trial = {
        .reduction = {.dtype = dtype, .op = op, .input_count = inputs}, .count = count, .mode = mode};
    trial.reduction.divisor =
        DIVISORS[random_below(seed, op == GSYNC_AVG && !is_narrow_mean(dtype, op) ? COUNT_OF(DIVISORS) : 2)];
    trial.reduction.wide_output = random_below(seed, 3) == 0;
    trial.reduction.wide_inputs = random_below(seed, 2) ? wide : NULL;
    trial.reduction.output_count = 1 + (int)random_below(seed, OUTPUTS_MAX);
    trial.in_place = random_below(seed, 2);
    trial.wild = inputs < 20 && random_below(seed, 2);
    check(trial, seed);
    free(wide);
}

TEST(every_type_and_operation_matches_the_reference) {
    uint64_t seed = 1;
    for (gsync_dtype dtype = 0; dtype <= GSYNC_U64; dtype++)
        for (gsync_op op = 0; op <= (dtype_is_float(dtype) ? GSYNC_MAX : GSYNC_BXOR); op++)
            for (int inputs = 1; inputs <= 10; inputs++)
                for (int round = 0; round < (dtype_is_float(dtype) ? 3 : 1); round++)
                    check_random(dtype, op, inputs, 65 + random_below(&seed, 100), FLOAT_MODE_STANDARD,
                                 &seed);
}

TEST(every_short_count_is_covered_exactly) {
    uint64_t seed = 2;
    for (gsync_dtype dtype = 0; dtype <= GSYNC_U8; dtype++)
        for (size_t count = 0; count <= 100; count++)
            check_random(dtype, GSYNC_AVG, 2, count, FLOAT_MODE_STANDARD, &seed);
}

TEST(claiming_ahead_changes_no_result) {
    uint64_t seed = 7;
    for (gsync_dtype dtype = 0; dtype <= GSYNC_U64; dtype++)
        for (int inputs = 2; inputs <= 10; inputs += 4) {
            struct reduction sum = {.dtype = dtype,
                                    .op = GSYNC_SUM,
                                    .input_count = inputs,
                                    .output_count = 2,
                                    .claim_count = inputs - 1};
            size_t count = CLAIM_AHEAD_BYTES / dtype_size(dtype) + 100 + random_below(&seed, 300);
            check((struct trial){sum, count, .in_place = true, .mode = FLOAT_MODE_STANDARD}, &seed);
        }
}

TEST(side_copies_are_exact_and_leave_the_sum_alone) {
    uint64_t seed = 6;
    for (gsync_dtype dtype = 0; dtype <= GSYNC_I8; dtype++)
        for (size_t count = 0; count <= 140; count++) {
            struct reduction pair = {
                .dtype = dtype, .op = count % 5 ? GSYNC_SUM : GSYNC_MAX, .input_count = 2, .output_count = 2};
            if (count % 5 == 1 && dtype_is_float(dtype)) pair.divisor = 2;
            check((struct trial){pair, count, .in_place = count % 2, .wild = true, .copies = true,
                                 .mode = FLOAT_MODE_STANDARD},
                  &seed);
        }
}

TEST(many_inputs_follow_the_sum_tree_across_tiles) {
    uint64_t seed = 3;
    for (gsync_dtype dtype = 0; dtype <= GSYNC_I8; dtype++) {
        check_random(dtype, GSYNC_AVG, 13, 2100, FLOAT_MODE_STANDARD, &seed);
        check_random(dtype, GSYNC_MIN, 33, 600, FLOAT_MODE_STANDARD, &seed);
        check_random(dtype, GSYNC_AVG, 2999, 19, FLOAT_MODE_STANDARD, &seed);
    }
}

TEST(the_callers_rounding_and_flush_to_zero_change_nothing_and_are_kept) {
    fesetround(FE_UPWARD);
#if defined(__x86_64__)
    float_mode mode = float_mode_get() | 0x8040;
#else
    float_mode mode = float_mode_get() | 1 << 24;
#endif
    fesetround(FE_TONEAREST);
    uint64_t seed = 4;
    for (int round = 0; round < 60; round++) check_random(round % 4, round % 5, 3, 99, mode, &seed);
}

static double reduce_three(gsync_dtype dtype, int divisor, double a, double b, double c) {
    uint16_t values[] = {(uint16_t)bits_of(a, dtype), (uint16_t)bits_of(b, dtype),
                         (uint16_t)bits_of(c, dtype)},
             result;
    struct reduction reduction = {.dtype = dtype, .divisor = divisor, .input_count = 3, .output_count = 1};
    reduction.inputs = (const void *[]){&values[0], &values[1], &values[2]};
    reduction.outputs = (void *[]){&result};
    kernel_reduce(&reduction, 1);
    return real_of(result, dtype);
}

TEST(halves_are_rounded_once_and_after_the_division) {
    assert_true(reduce_three(GSYNC_BF16, 1, 256, 1, 1) == 258);
    assert_true(reduce_three(GSYNC_F16, 3, 60000, 60000, 60000) == 60000);
}

static void check_conversion(const void *from, gsync_dtype from_type, size_t count, gsync_dtype to_type) {
    void *to = new_array(to_type, count);
    kernel_convert(from, from_type, count, to, to_type);
    for (size_t i = 0; i < count; i++) {
        double value = get_real(from, from_type, i);
        if (isnan(value) ? !isnan(get_real(to, to_type, i))
                         : get_bits(to, to_type, i) != bits_of(value, to_type))
            fail_msg("%s %a to %s", gsync_dtype_name(from_type), value, gsync_dtype_name(to_type));
    }
    free_array(to, to_type, count);
}

TEST(every_half_widens_exactly) {
    static uint16_t halves[1 << 16];
    for (size_t i = 0; i < COUNT_OF(halves); i++) halves[i] = (uint16_t)i;
    check_conversion(halves, GSYNC_F16, COUNT_OF(halves), GSYNC_F32);
    check_conversion(halves, GSYNC_BF16, COUNT_OF(halves), GSYNC_F32);
}

TEST(conversions_round_once_to_nearest_even) {
    enum { COUNT = 6001 };
    static double from[COUNT];
    uint64_t seed = 5;
    for (int pair = 0; pair < 16; pair++) {
        gsync_dtype from_type = pair / 4, to_type = pair % 4;
        for (size_t i = 0; i < COUNT; i++) {
            uint64_t below = i < 9 ? bits_of(INFINITY, to_type) - 1 : random_next(&seed);
            double low = real_of(below, to_type), tie = low + (low - real_of(below - 1, to_type)) / 2;
            if (i % 4 == 3) put_bits(from, from_type, i, random_element(&seed, from_type, true));
            else put_bits(from, from_type, i, bits_of(tie, from_type) + i % 4 - 1);
        }
        check_conversion(from, from_type, COUNT, to_type);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_and_operation_matches_the_reference),
        cmocka_unit_test(every_short_count_is_covered_exactly),
        cmocka_unit_test(claiming_ahead_changes_no_result),
        cmocka_unit_test(side_copies_are_exact_and_leave_the_sum_alone),
        cmocka_unit_test(many_inputs_follow_the_sum_tree_across_tiles),
        cmocka_unit_test(the_callers_rounding_and_flush_to_zero_change_nothing_and_are_kept),
        cmocka_unit_test(halves_are_rounded_once_and_after_the_division),
        cmocka_unit_test(every_half_widens_exactly),
        cmocka_unit_test(conversions_round_once_to_nearest_even),
    };
    return run_on_every_isa(tests, COUNT_OF(tests));
}
