/* The public calls. The selection itself is tested with the kernels. */
#include <math.h>

#include "support/test.h"

TEST(the_largest_come_by_index_with_ties_to_the_lower_and_nan_on_top) {
    const float values[] = {1, -3, 3, INFINITY, 0, NAN, -3, 2};
    float largest[4];
    int32_t indices[4];
    assert_ok(gsync_topk(values, 8, GSYNC_F32, 4, largest, indices));
    assert_memory_equal(indices, ((int32_t[]){1, 2, 3, 5}), sizeof indices);
    assert_memory_equal(largest, ((float[]){-3, 3, INFINITY, NAN}), sizeof largest);
    assert_ok(gsync_topk(values, 8, GSYNC_F32, 1, largest, indices));
    assert_int_equal(indices[0], 5);
}

TEST(the_inverse_puts_them_back_among_zeros) {
    const double values[] = {1, -5, 2, 4};
    double largest[2], expanded[] = {9, 9, 9, 9, 9};
    int32_t indices[2];
    assert_ok(gsync_topk(values, 4, GSYNC_F64, 2, largest, indices));
    assert_ok(gsync_topk_expand(largest, indices, 2, GSYNC_F64, 4, expanded));
    assert_memory_equal(expanded, ((double[]){0, -5, 0, 4, 9}), sizeof expanded);
}

TEST(empty_arrays_may_be_null) {
    uint16_t out[] = {1, 1};
    assert_ok(gsync_topk(NULL, 0, GSYNC_F16, 0, NULL, NULL));
    assert_ok(gsync_topk(out, 2, GSYNC_F16, 0, NULL, NULL));
    assert_ok(gsync_topk_expand(NULL, NULL, 0, GSYNC_F16, 0, NULL));
    assert_ok(gsync_topk_expand(NULL, NULL, 0, GSYNC_F16, 2, out));
    assert_true(out[0] == 0 && out[1] == 0);
}

TEST(bad_arguments_are_named) {
    float values[4] = {0}, out[2];
    int32_t indices[2];
    assert_error(gsync_topk(values, (size_t)INT32_MAX + 1, GSYNC_F32, 2, out, indices), GSYNC_ERR_ARGUMENT,
                 "int32");
    assert_error(gsync_topk(values, 1, GSYNC_F32, 2, out, indices), GSYNC_ERR_ARGUMENT, "k is 2");
    assert_error(gsync_topk(values, 4, GSYNC_I32, 2, out, indices), GSYNC_ERR_ARGUMENT, "dtype is i32");
    assert_error(gsync_topk(values, 4, (gsync_dtype)-1, 2, out, indices), GSYNC_ERR_ARGUMENT, "dtype");
    assert_error(gsync_topk(NULL, 4, GSYNC_F32, 2, out, indices), GSYNC_ERR_ARGUMENT, "values is NULL");
    assert_error(gsync_topk(values, 4, GSYNC_F32, 2, out, NULL), GSYNC_ERR_ARGUMENT, "out_indices is NULL");
    assert_error(gsync_topk(values, 4, GSYNC_F32, 2, values + 2, indices), GSYNC_ERR_ARGUMENT,
                 "out_values overlaps values");
    assert_error(gsync_topk((char *)values + 1, 2, GSYNC_F32, 2, out, indices), GSYNC_ERR_ARGUMENT,
                 "not aligned");
}

TEST(a_bad_index_is_named_and_nothing_is_written) {
    float values[] = {1, 2}, out[] = {7, 7, 7};
    assert_error(gsync_topk_expand(values, (int32_t[]){0, 3}, 2, GSYNC_F32, 3, out), GSYNC_ERR_ARGUMENT,
                 "indices[1] is 3, out of range");
    assert_error(gsync_topk_expand(values, (int32_t[]){-1, 2}, 2, GSYNC_F32, 3, out), GSYNC_ERR_ARGUMENT,
                 "indices[0] is -1");
    assert_error(gsync_topk_expand(values, (int32_t[]){1, 1}, 2, GSYNC_F32, 3, out), GSYNC_ERR_ARGUMENT,
                 "must ascend");
    assert_memory_equal(out, ((float[]){7, 7, 7}), sizeof out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_largest_come_by_index_with_ties_to_the_lower_and_nan_on_top),
        cmocka_unit_test(the_inverse_puts_them_back_among_zeros),
        cmocka_unit_test(empty_arrays_may_be_null),
        cmocka_unit_test(bad_arguments_are_named),
        cmocka_unit_test(a_bad_index_is_named_and_nothing_is_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
