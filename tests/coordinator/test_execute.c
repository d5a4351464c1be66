/* Your own kernels through the coordinator: tiles, arrays, tasks and failures. */
#include "coordinator/fixture.h"

static const char SOURCE[] =
    "KERNEL(mix, GLOBAL i64 *rows, GLOBAL const u8 *keys, GLOBAL const i64 *table, GLOBAL u32 *counts,\n"
    "       GLOBAL i16 *least, i64 bias) {\n"
    "    FOR_EACH(i) {\n"
    "        rows[2 * i] += table[keys[i]] + bias;\n"
    "        rows[2 * i + 1] = FIRST + i;\n"
    "        atomic_add_u32(&counts[keys[i]], 1);\n"
    "    }\n"
    "    if (BLOCK_ID == 0 && THREAD_ID == 0 && (i16)(FIRST % 9000 + 5) < *least) *least = FIRST % 9000 + "
    "5;\n"
    "}\n"
    "KERNEL(count_up, GLOBAL f32 *x, f32 step) { FOR_EACH(i) x[i] = 2 * x[i] + step; }\n"
    "KERNEL(two_out, GLOBAL f32 *a, GLOBAL f32 *b, GLOBAL const f32 *in) {\n"
    "    FOR_EACH(i) a[i] = in[i];\n"
    "    FOR_EACH(i) atomic_add_f32(b, in[i]);\n"
    "}\n"
    "KERNEL(stray, GLOBAL f32 *x) { x[-((i64)1 << 38)] = 1; }\n";

static gsync_operation own(const char *kernel, gsync_operation operation) {
    operation.source = SOURCE;
    operation.kernel = kernel;
    return operation;
}

#define OWN(kernel, count, ...) ((gsync_operation[]){own(kernel, OPERATION(KERNEL, count, __VA_ARGS__))})

static gsync_operation_result mix_and_check(gsync_coordinator *coordinator, size_t count) {
    int64_t *rows = allocate(count * 16), table[256], bias = -7;
    uint8_t *keys = random_elements(count, GSYNC_U8, count, false);
    uint32_t counts[256];
    int16_t least = 0;
    for (int k = 0; k < 256; k++) table[k] = counts[k] = k * k;
    for (size_t i = 0; i < count; i++) rows[2 * i] = (int64_t)i * 3;
    gsync_operation *operation =
        OWN("mix", count, SPLIT(GSYNC_I64, rows, 2), SPLIT(GSYNC_U8, keys), REPLICATED(GSYNC_I64, table, 256),
            REDUCED(GSYNC_U32, counts, 256, GSYNC_SUM), REDUCED(GSYNC_I16, &least, 1, GSYNC_MIN),
            SCALAR(GSYNC_I64, &bias));
    operation->policy = GSYNC_POLICY_ROUND_ROBIN;
    gsync_operation_result result = GSYNC_INIT(gsync_operation_result);
    assert_ok(gsync_coordinator_execute(coordinator, operation, &result));
    for (size_t i = 0; i < count; i++) {
        assert_int_equal(rows[2 * i], (int64_t)i * 3 + keys[i] * keys[i] - 7);
        assert_int_equal(rows[2 * i + 1], i);
        counts[keys[i]]--;
    }
    for (int k = 0; k < 256; k++) assert_int_equal(counts[k], 0);
    assert_int_equal(least, count ? 5 : INT16_MAX);
    free(rows), free(keys);
    return result;
}

static void break_the_gpu(struct rank *self) {
    (void)self;
    gsync_coordinator *coordinator = open_coordinator(2, 0, NULL);
    CHECK_ERROR(
        gsync_coordinator_execute(coordinator, OWN("stray", 2, SPLIT(GSYNC_F32, (float[2]){0})), NULL),
        GSYNC_ERR_DEVICE, "cuda:");
    CHECK_ERROR(gsync_coordinator_synchronize(coordinator), GSYNC_ERR_DEVICE, "cuda:");
    gsync_coordinator_destroy(coordinator);
}

/* This test runs first, while no driver has started and the process can still fork. It is for CUDA only,
 * because on a CPU a stray write crashes the process. */
TEST(a_kernel_that_faults_is_an_error_naming_the_gpu) { run_ranks((struct ranks){.size = 1}, break_the_gpu); }

TEST(split_replicated_and_reduced_arguments_work_at_any_count) {
    gsync_coordinator *coordinator = open_coordinator(3, 1700, NULL);
    static const size_t COUNTS[] = {0, 1, 2, 3, 299, 300, 301, 600, 601, 2500};
    for (size_t i = 0; i < COUNT_OF(COUNTS); i++) mix_and_check(coordinator, COUNTS[i]);
    gsync_coordinator_destroy(coordinator);
}

TEST(work_larger_than_the_memory_streams_and_is_accounted_for) {
    gsync_coordinator *coordinator = open_coordinator(2, 0, (uint64_t[]){100000, 300000});
    gsync_operation_result result = mix_and_check(coordinator, 100001);
    assert_int_equal(result.device_count, 2);
    assert_true(result.devices[0].count == 50001 && result.devices[1].first == 50001 &&
                result.devices[1].count == 50000);
    for (int d = 0; d < 2; d++) {
        const gsync_device_result *share = &result.devices[d];
        assert_true(share->kernel_seconds > 0 && share->seconds <= result.seconds);
        assert_true(share->communication_seconds <= result.communication_seconds);
        assert_int_equal(share->tiles > 4, backend != GSYNC_DEVICE_HOST);
        assert_int_equal(share->communication_seconds > 0, backend != GSYNC_DEVICE_HOST);
    }
    gsync_coordinator_destroy(coordinator);
}

TEST(arrays_stay_on_the_devices_while_tasks_run_in_order) {
    enum { COUNT = 1000, STEPS = 10 };
    gsync_coordinator *coordinator = open_coordinator(2, 0, NULL);
    gsync_array *x, *total;
    static float values[COUNT];
    assert_ok(gsync_array_create(coordinator, GSYNC_F32, COUNT, 1,
                                 (gsync_assignment[]){{.count = 123}, {123, .count = 877}}, &x));
    assert_ok(gsync_array_create(coordinator, GSYNC_F32, 1, 1, NULL, &total));
    for (int i = 0; i < COUNT; i++) values[i] = (float)(i % 2);
    assert_ok(gsync_array_write(x, values));
    gsync_task *tasks[STEPS + 1];
    float added = 0;
    for (int s = 0; s < STEPS; s++) {
        float step = (float)s;
        assert_ok(gsync_coordinator_start(
            coordinator, OWN("count_up", COUNT, ARRAY(SPLIT, x), SCALAR(GSYNC_F32, &step)), &tasks[s]));
        added = 2 * added + step;
    }
    assert_ok(gsync_coordinator_start(
        coordinator, &OPERATION(REDUCE, COUNT, ARRAY(REDUCED, total), ARRAY(SPLIT, x)), &tasks[STEPS]));
    assert_ok(gsync_coordinator_synchronize(coordinator));
    gsync_operation_result result = GSYNC_INIT(gsync_operation_result);
    for (int s = STEPS; s > 0; s--) { /* the first is left to the coordinator */
        assert_true(gsync_task_test(tasks[s]));
        assert_ok(gsync_task_wait(tasks[s], &result));
    }
    assert_true(result.devices[0].count == 123 && result.communication_seconds == 0);
    assert_ok(gsync_array_read(x, values));
    for (int i = 0; i < COUNT; i++) assert_true(values[i] == added + (float)(i % 2 << STEPS));
    float sum = COUNT * added + (COUNT / 2 << STEPS);
    for (int d = 0; d < 2; d++)
        assert_true(
            holds(gsync_coordinator_device(coordinator, d), NULL, gsync_array_memory(total)[d], &sum, 4));
    assert_error(gsync_coordinator_initialize(coordinator, "host"), GSYNC_ERR_STATE, "while arrays exist");
    assert_error(
        gsync_coordinator_execute(coordinator, &OPERATION(RELU, 5, ARRAY(SPLIT, x), ARRAY(SPLIT, x)), NULL),
        GSYNC_ERR_ARGUMENT, "1000 rows");
    gsync_coordinator_destroy(coordinator);
}

TEST(each_device_works_on_its_own_copy_of_a_replicated_array) {
    gsync_coordinator *coordinator = open_coordinator(2, 0, NULL);
    gsync_array *x;
    assert_ok(gsync_array_create(coordinator, GSYNC_F32, 5, 1, NULL, &x));
    gsync_operation *operation =
        OWN("count_up", 3, ARRAY(SPLIT, x, .first_row = 1), SCALAR(GSYNC_F32, &(float){1}));
    operation->assignments = (gsync_assignment[]){{.count = 1}, {1, .count = 2}};
    assert_ok(gsync_coordinator_execute(coordinator, operation, NULL));
    operation = OWN("count_up", 5, ARRAY(REPLICATED, x), SCALAR(GSYNC_F32, &(float){5}));
    operation->everywhere = true;
    assert_ok(gsync_coordinator_execute(coordinator, operation, NULL));
    assert_true(holds(gsync_coordinator_device(coordinator, 0), NULL, gsync_array_memory(x)[0],
                      (float[]){5, 7, 5, 5, 5}, 20));
    assert_true(holds(gsync_coordinator_device(coordinator, 1), NULL, gsync_array_memory(x)[1],
                      (float[]){5, 5, 7, 7, 5}, 20));
    assert_error(
        gsync_coordinator_execute(coordinator, OWN("count_up", 5, ARRAY(SPLIT, x, .first_row = 1)), NULL),
        GSYNC_ERR_ARGUMENT, "run past");
    gsync_coordinator_destroy(coordinator);
}

TEST(failures_name_the_device_leak_nothing_and_leave_it_usable) {
    gsync_coordinator *coordinator = open_coordinator(2, 0, (uint64_t[]){1 << 20, 8192});
    static float x[4096];
    gsync_array *array;
    gsync_task *task;
    gsync_operation *operation = OWN("cuont_up", 4, SPLIT(GSYNC_F32, x), SCALAR(GSYNC_F32, x));
    assert_ok(gsync_coordinator_start(coordinator, operation, &task));
    assert_error(gsync_task_wait(task, NULL), GSYNC_ERR_ARGUMENT,
                 "unknown kernel \"cuont_up\": the source has mix, count_up");
    assert_non_null(strstr(gsync_last_error(), "device 0, "));
    operation->source = "KERNEL(cuont_up, GLOBAL f32 *x, f32 y) { oops; }";
    assert_error(gsync_coordinator_execute(coordinator, operation, NULL), GSYNC_ERR_DEVICE, "device 0, ");
    assert_error(gsync_coordinator_execute(
                     coordinator, OWN("count_up", 4, SPLIT(GSYNC_F32, x), SCALAR(GSYNC_I32, x)), NULL),
                 GSYNC_ERR_ARGUMENT, "declares f32 step, but is given a scalar of i32");
    assert_error(
        gsync_coordinator_execute(
            coordinator, OWN("count_up", 4, REPLICATED(GSYNC_F32, x, 4), SCALAR(GSYNC_F32, x)), NULL),
        GSYNC_ERR_ARGUMENT, "must declare x const");
    assert_error(gsync_array_create(coordinator, GSYNC_F32, 4096, 1, NULL, &array), GSYNC_ERR_MEMORY,
                 "device 1, ");
    operation = OWN("count_up", 2, SPLIT(GSYNC_F32, x, 2048), SCALAR(GSYNC_F32, x));
    operation->assignments = (gsync_assignment[]){{.count = 1}, {1, 1, .block_size = 1 << 20}};
    assert_error(gsync_coordinator_execute(coordinator, operation, NULL), GSYNC_ERR_ARGUMENT, "device 1, ");
    if (backend != GSYNC_DEVICE_HOST) {
        operation->assignments = (gsync_assignment[]){{.count = 0}, {.count = 2}};
        assert_error(gsync_coordinator_execute(coordinator, operation, NULL), GSYNC_ERR_MEMORY, "device 1, ");
    }
    operation->assignments = (gsync_assignment[]){{.count = 1}, {.count = 1}};
    assert_error(gsync_coordinator_execute(coordinator, operation, NULL), GSYNC_ERR_ARGUMENT,
                 "device 1 is assigned");
    for (int d = 0; d < 2; d++) assert_int_equal(allocated_on(gsync_coordinator_device(coordinator, d)), 0);
    mix_and_check(coordinator, 1000);
    gsync_coordinator_destroy(coordinator);
}

TEST(a_forked_child_is_refused_rather_than_left_waiting) {
    gsync_coordinator *coordinator = open_coordinator(2, 0, NULL);
    gsync_array *x;
    assert_ok(gsync_array_create(coordinator, GSYNC_F32, 5, 1, NULL, &x));
    gsync_task *task;
    assert_ok(
        gsync_coordinator_start(coordinator, &OPERATION(RELU, 5, ARRAY(SPLIT, x), ARRAY(SPLIT, x)), &task));
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        CHECK(gsync_task_test(task));
        CHECK_ERROR(gsync_task_wait(task, NULL), GSYNC_ERR_STATE, "forked");
        CHECK_ERROR(gsync_coordinator_execute(coordinator,
                                              &OPERATION(RELU, 5, ARRAY(SPLIT, x), ARRAY(SPLIT, x)), NULL),
                    GSYNC_ERR_STATE, "forked");
        CHECK_ERROR(gsync_queue_synchronize(gsync_coordinator_device(coordinator, 0), NULL), GSYNC_ERR_DEVICE,
                    "forked");
        gsync_array_destroy(x);
        gsync_coordinator_destroy(coordinator);
        _exit(0);
    }
    int status;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
    assert_ok(gsync_coordinator_synchronize(coordinator));
    gsync_coordinator_destroy(coordinator);
}

#define F32(pointer) SPLIT(GSYNC_F32, pointer)
#define TOTAL(pointer) REDUCED(GSYNC_F32, pointer, 1, GSYNC_SUM)

static void assert_overlap(gsync_coordinator *coordinator, const gsync_operation *operation,
                           const char *words) {
    assert_error(gsync_coordinator_execute(coordinator, operation, NULL), GSYNC_ERR_ARGUMENT, words);
}

TEST(an_output_that_partly_overlaps_another_argument_is_refused) {
    gsync_coordinator *coordinator = open_coordinator(2, 0, NULL);
    float x[16] = {1, 2, 3, 4, 5, 6, 7, 8}, before[16];
    memcpy(before, x, sizeof x);
    gsync_array *array;
    assert_ok(gsync_array_create(coordinator, GSYNC_F32, 8, 1, NULL, &array));
    assert_overlap(coordinator, &OPERATION(RELU, 4, F32(x + 3), F32(x)),
                   "argument 0 is an output and overlaps argument 1 in part");
    assert_overlap(coordinator, &OPERATION(ADD, 4, F32(x), F32(x), F32(x + 1)),
                   "overlaps argument 2 in part");
    assert_overlap(coordinator, &OPERATION(RELU, 4, ARRAY(SPLIT, array, .first_row = 1), ARRAY(SPLIT, array)),
                   "overlaps argument 1 in part");
    assert_overlap(coordinator, OWN("two_out", 4, F32(x), F32(x + 2), F32(x + 8)),
                   "overlaps argument 1 in part");
    assert_overlap(coordinator, OWN("two_out", 4, F32(x), TOTAL(x + 3), F32(x + 8)),
                   "overlaps argument 1 in part");
    assert_overlap(coordinator, OWN("two_out", 4, F32(x + 2), TOTAL(x + 15), REPLICATED(GSYNC_F32, x, 8)),
                   "overlaps argument 2 in part");
    assert_overlap(
        coordinator,
        &OPERATION(MATMUL, 8, ARRAY(SPLIT, array), ARRAY(SPLIT, array), REPLICATED(GSYNC_F32, x, 1)),
        "cannot be computed in place");
    assert_memory_equal(x, before, sizeof x);
    gsync_coordinator_destroy(coordinator);
}

TEST(an_output_may_be_in_place_or_adjacent_and_a_reduced_one_may_lie_in_an_input) {
    gsync_coordinator *coordinator = open_coordinator(2, 0, NULL);
    float x[8] = {1, 2, 3, 4};
    assert_ok(gsync_coordinator_execute(coordinator, &OPERATION(ADD, 4, F32(x), F32(x), F32(x)), NULL));
    assert_ok(
        gsync_coordinator_execute(coordinator, &OPERATION(ADD, 3, F32(x + 4), F32(x), F32(x + 1)), NULL));
    assert_memory_equal(x, ((float[]){2, 4, 6, 8, 6, 10, 14, 0}), sizeof x);
    assert_ok(
        gsync_coordinator_execute(coordinator, OWN("two_out", 4, F32(x + 4), TOTAL(x + 1), F32(x)), NULL));
    assert_memory_equal(x, ((float[]){2, 20, 6, 8, 2, 4, 6, 8}), sizeof x);
    gsync_coordinator_destroy(coordinator);
}

int main(int argc, char **argv) {
    if (!choose_backend(argc, argv)) return EXIT_SKIPPED;
    const struct CMUnitTest tests[] = {
        TEST_IF(backend == GSYNC_DEVICE_CUDA, a_kernel_that_faults_is_an_error_naming_the_gpu),
        cmocka_unit_test(split_replicated_and_reduced_arguments_work_at_any_count),
        cmocka_unit_test(work_larger_than_the_memory_streams_and_is_accounted_for),
        cmocka_unit_test(arrays_stay_on_the_devices_while_tasks_run_in_order),
        cmocka_unit_test(each_device_works_on_its_own_copy_of_a_replicated_array),
        cmocka_unit_test(failures_name_the_device_leak_nothing_and_leave_it_usable),
        cmocka_unit_test(an_output_that_partly_overlaps_another_argument_is_refused),
        cmocka_unit_test(an_output_may_be_in_place_or_adjacent_and_a_reduced_one_may_lie_in_an_input),
        cmocka_unit_test(a_forked_child_is_refused_rather_than_left_waiting),
    };
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
