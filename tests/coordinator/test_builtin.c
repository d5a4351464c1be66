/* The built-in operations against scalar loops, on two devices of the backend and the host together. */
#include "coordinator/fixture.h"

static gsync_coordinator *coordinator;

static int open_three(void **state) {
    (void)state;
    coordinator = open_coordinator(2, 3000, NULL);
    return gsync_coordinator_initialize(coordinator, "host");
}

static int close_three(void **state) {
    (void)state;
    gsync_coordinator_destroy(coordinator);
    return 0;
}

static gsync_status execute(gsync_operation operation) {
    operation.policy = GSYNC_POLICY_ROUND_ROBIN;
    return gsync_coordinator_execute(coordinator, &operation, NULL);
}

static double rounded(double value, gsync_dtype dtype) { return dtype == GSYNC_F64 ? value : (float)value; }

static double element_wise(gsync_operation_kind kind, gsync_dtype dtype, double a, double b, double alpha) {
    switch (kind) {
    case GSYNC_OPERATION_ADD: return a + b;
    case GSYNC_OPERATION_SUBTRACT: return a - b;
    case GSYNC_OPERATION_MULTIPLY: return a * b;
    case GSYNC_OPERATION_DIVIDE: return a / b;
    case GSYNC_OPERATION_SCALE: return alpha * a;
    case GSYNC_OPERATION_AXPY: return rounded(alpha * a, dtype) + b;
    default: return a < 0 ? 0 : a;
    }
}

TEST(element_wise_operations_round_as_the_scalar_loop_does) {
    enum { ROWS = 1201, WIDTH = 3, COUNT = ROWS * WIDTH };
    const float alpha = -1.3F;
    for (gsync_dtype dtype = GSYNC_F32; dtype <= GSYNC_BF16; dtype++)
        for (gsync_operation_kind kind = GSYNC_OPERATION_ADD; kind <= GSYNC_OPERATION_RELU; kind++) {
            void *a = random_elements(kind, dtype, COUNT, true),
                 *b = random_elements(kind + 9, dtype, COUNT, true), *out = allocate(COUNT * 8);
            gsync_argument arguments[] = {SPLIT(dtype, out, WIDTH), SPLIT(dtype, a, WIDTH),
                                          SPLIT(dtype, b, WIDTH), SCALAR(GSYNC_F32, &alpha)};
            if (kind == GSYNC_OPERATION_SCALE) arguments[2] = arguments[3];
            int given = kind == GSYNC_OPERATION_AXPY ? 4 : kind == GSYNC_OPERATION_RELU ? 2 : 3;
            assert_ok(execute(
                (gsync_operation){sizeof(gsync_operation), kind, ROWS, given, .arguments = arguments}));
            for (size_t i = 0; i < COUNT; i++) {
                double wanted = rounded(
                    element_wise(kind, dtype, get_real(a, dtype, i), get_real(b, dtype, i), alpha), dtype);
                assert_int_equal(bits_of(get_real(out, dtype, i), dtype), bits_of(wanted, dtype));
            }
            free(a), free(b), free(out);
        }
}

static double reduce(gsync_dtype dtype, gsync_op op, const void *values, size_t count) {
    double out = 0;
    assert_ok(execute(OPERATION(REDUCE, count, REDUCED(dtype, &out, 1, op), SPLIT(dtype, values))));
    return get_real(&out, dtype, 0);
}

TEST(reductions_round_once) {
    enum { COUNT = 5003 };
    for (gsync_dtype dtype = GSYNC_F32; dtype <= GSYNC_BF16; dtype++) {
        void *a = allocate(COUNT * 8), *signs = allocate(COUNT * 8);
        double sum = 0, dot = 0, out = 0;
        for (int i = 0; i < COUNT; i++) {
            put_real(a, dtype, i, i * 7 % 23 - 9);
            put_real(signs, dtype, i, i % 1000 == 0 ? -2 : 1);
            sum += get_real(a, dtype, i);
            dot += get_real(a, dtype, i) * get_real(signs, dtype, i);
        }
        assert_int_equal(bits_of(reduce(dtype, GSYNC_SUM, a, COUNT), dtype), bits_of(sum, dtype));
        assert_int_equal(bits_of(reduce(dtype, GSYNC_AVG, a, COUNT), dtype), bits_of(sum / COUNT, dtype));
        assert_true(reduce(dtype, GSYNC_MIN, a, COUNT) == -9 && reduce(dtype, GSYNC_MAX, a, COUNT) == 13);
        assert_true(reduce(dtype, GSYNC_PROD, signs, COUNT) == 64);
        assert_true(reduce(dtype, GSYNC_MAX, a, 1) == -9 && reduce(dtype, GSYNC_SUM, NULL, 0) == 0);
        assert_ok(execute(
            OPERATION(DOT, COUNT, REDUCED(dtype, &out, 1, GSYNC_SUM), SPLIT(dtype, a), SPLIT(dtype, signs))));
        assert_int_equal(get_bits(&out, dtype, 0), bits_of(dot, dtype));
        put_real(a, dtype, 77, NAN);
        assert_true(isnan(reduce(dtype, GSYNC_MIN, a, COUNT)) && isnan(reduce(dtype, GSYNC_MAX, a, COUNT)));
        free(a), free(signs);
    }
}

TEST(a_matrix_product_matches_the_triple_loop) {
    enum { M = 67, N = 13, K = 29 };
    /* PoCL takes seconds to compile CLBlast for each type. */
    bool slow =
        backend == GSYNC_DEVICE_OPENCL && !device_info(gsync_coordinator_device(coordinator, 0))->is_gpu;
    for (gsync_dtype dtype = slow ? GSYNC_F64 : GSYNC_F32; dtype <= GSYNC_F64; dtype++) {
        void *a = random_elements(1, dtype, M * K, false), *b = random_elements(2, dtype, K * N, false),
             *c = allocate(M * N * 8);
        for (size_t i = 0; i < M * N; i++) put_real(c, dtype, i, NAN);
        gsync_status status = execute(
            OPERATION(MATMUL, M, SPLIT(dtype, c, N), SPLIT(dtype, a, K), REPLICATED(dtype, b, K * N)));
        for (size_t i = 0; i < M * N && status == GSYNC_OK; i++) {
            double wanted = 0;
            for (size_t k = 0; k < K; k++)
                wanted += get_real(a, dtype, i / N * K + k) * get_real(b, dtype, k * N + i % N);
            assert_true(fabs(get_real(c, dtype, i) - wanted) < (dtype == GSYNC_F32 ? 1e-4 : 1e-12));
        }
        free(a), free(b), free(c);
        if (status == GSYNC_ERR_UNSUPPORTED) {
            print_message("%s\n", gsync_last_error());
            skip();
        }
        assert_ok(status);
    }
}

TEST(wrong_arguments_say_what_the_operation_takes) {
    float x[8] = {0};
    assert_error(execute(OPERATION(ADD, 2, SPLIT(GSYNC_F32, x), SPLIT(GSYNC_F32, x))), GSYNC_ERR_ARGUMENT,
                 "add takes out, a and b split");
    assert_error(execute(OPERATION(RELU, 2, SPLIT(GSYNC_F32, x), SPLIT(GSYNC_F16, x))), GSYNC_ERR_ARGUMENT,
                 "argument 1 is f16");
    assert_error(execute(OPERATION(RELU, 2, SPLIT(GSYNC_I32, x), SPLIT(GSYNC_I32, x))), GSYNC_ERR_ARGUMENT,
                 "takes floats");
    assert_error(execute(OPERATION(RELU, 2, SPLIT(GSYNC_F32, x, 2), SPLIT(GSYNC_F32, x))), GSYNC_ERR_ARGUMENT,
                 "one width");
    assert_error(execute(OPERATION(RELU, 2, SPLIT(GSYNC_F32, NULL), SPLIT(GSYNC_F32, x))), GSYNC_ERR_ARGUMENT,
                 "argument 0: neither");
    assert_error(execute(OPERATION(RELU, 2, SPLIT(GSYNC_F32, x, SIZE_MAX / 2), SPLIT(GSYNC_F32, x))),
                 GSYNC_ERR_ARGUMENT, "overflows");
    assert_error(execute(OPERATION(REDUCE, 2, REDUCED(GSYNC_F32, x, 1, GSYNC_BOR), SPLIT(GSYNC_F32, x))),
                 GSYNC_ERR_ARGUMENT, "by bor");
    assert_error(execute(OPERATION(MATMUL, 2, SPLIT(GSYNC_F32, x, 2), SPLIT(GSYNC_F32, x, 3),
                                   REPLICATED(GSYNC_F32, x, 5))),
                 GSYNC_ERR_ARGUMENT, "3 x 2 elements in b");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(element_wise_operations_round_as_the_scalar_loop_does),
        cmocka_unit_test(reductions_round_once),
        cmocka_unit_test(a_matrix_product_matches_the_triple_loop),
        cmocka_unit_test(wrong_arguments_say_what_the_operation_takes),
    };
    return choose_backend(argc, argv) ? cmocka_run_group_tests(tests, open_three, close_three) != 0
                                      : EXIT_SKIPPED;
}
