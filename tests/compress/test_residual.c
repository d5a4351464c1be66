#include <math.h>

#include "base/types.h"
#include "compress/residual.h"
#include "support/test.h"

enum { COUNT = 7000 };

/* What a plain array with a full copy for each step would hold. */
static float kept[COUNT], next[COUNT];

static struct compression_operand operand_at(size_t first, void *gradient, size_t count, gsync_dtype dtype) {
    return (struct compression_operand){{gradient, 0}, {gradient, 0}, count,
                                        first,         dtype,         .gradient_type = dtype};
}

static bool flush(struct residual *residual, size_t first, void *gradient, size_t count, gsync_dtype dtype) {
    struct compression_operand operand = operand_at(first, gradient, count, dtype);
    bool flushed;
    assert_ok(residual->flush(residual, &operand, &flushed));
    return flushed;
}

static const float *values_of(struct residual *residual, size_t count) {
    static float values[COUNT];
    assert_ok(residual->read(residual, 0, count, values));
    return values;
}

static void sync_range(struct residual *residual, size_t first, size_t count, uint64_t *seed) {
    struct compression_operand operand = operand_at(first, NULL, count, GSYNC_F32);
    assert_ok(residual->open(residual, &operand));
    assert_memory_equal(memory_pointer(operand.old_residual), kept + first, count * sizeof(float));
    float *written = memory_pointer(operand.new_residual);
    for (size_t i = 0; i < count; i++) written[i] = next[first + i] = (float)random_below(seed, 99);
}

static void flush_range(struct residual *residual, size_t first, size_t count) {
    static double gradient[COUNT];
    for (size_t i = 0; i < count; i++) gradient[i] = 0.1;
    flush(residual, first, gradient, count, GSYNC_F64);
    for (size_t i = 0; i < count; i++) {
        assert_true(gradient[i] == 0.1 + kept[first + i]);
        next[first + i] = 0;
    }
}

TEST(any_mix_of_steps_matches_a_plain_array) {
    struct residual *residual;
    assert_ok(residual_create_host(COUNT, &residual));
    uint64_t seed = 1;
    for (int step = 0; step < 1000; step++) {
        memcpy(next, kept, sizeof next);
        for (size_t first = 0, count; first < COUNT; first += count) {
            count = min_size(random_below(&seed, 3000), COUNT - first);
            size_t action = random_below(&seed, step % 2 ? 3 : 8);
            if (action == 0) sync_range(residual, first, count, &seed);
            if (action == 1) flush_range(residual, first, count);
        }
        size_t outcome = random_below(&seed, 4);
        residual->end_step(residual, outcome > 0);
        if (outcome > 1) memcpy(kept, next, sizeof kept);
        else residual->revert(residual), residual->revert(residual);
        if (random_below(&seed, 20) == 0) residual->clear(residual), memset(kept, 0, sizeof kept);
        if (random_below(&seed, 10) == 0) {
            assert_ok(residual->add(residual, 1000, 3000, next));
            residual->revert(residual);
            for (size_t i = 0; i < 3000; i++) kept[1000 + i] += next[i];
        }
        assert_memory_equal(values_of(residual, COUNT), kept, sizeof kept);
    }
    residual->destroy(residual);
}

TEST(nothing_is_pending_once_every_bucket_has_been_flushed) {
    static float gradient[COUNT];
    struct residual *residual;
    assert_ok(residual_create_host(COUNT, &residual));
    assert_false(flush(residual, 0, gradient, COUNT, GSYNC_F32));
    assert_ok(residual->add(residual, 1499, 2, (float[]){1, 2}));
    assert_true(flush(residual, 0, gradient, 1500, GSYNC_F32));
    flush(residual, 1500, gradient + 1500, COUNT - 1500, GSYNC_F32);
    residual->end_step(residual, true);
    assert_false(flush(residual, 0, gradient, COUNT, GSYNC_F32));
    assert_true(gradient[1499] == 1 && gradient[1500] == 2);
    residual->destroy(residual);
}

TEST(negative_zero_survives_a_load_and_a_flush) {
    struct residual *residual;
    assert_ok(residual_create_host(2, &residual));
    assert_ok(residual->add(residual, 0, 2, (float[]){-0.0F, 0}));
    assert_true(signbit(values_of(residual, 2)[0]));
    float gradient[] = {1, -0.0F};
    flush(residual, 0, gradient, 2, GSYNC_F32);
    assert_true(signbit(gradient[1]));
    residual->destroy(residual);
}

TEST(a_count_that_cannot_be_held_is_refused) {
    struct residual *residual;
    assert_error(residual_create_host(SIZE_MAX / 4, &residual), GSYNC_ERR_MEMORY, "residual");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_mix_of_steps_matches_a_plain_array),
        cmocka_unit_test(nothing_is_pending_once_every_bucket_has_been_flushed),
        cmocka_unit_test(negative_zero_survives_a_load_and_a_flush),
        cmocka_unit_test(a_count_that_cannot_be_held_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
