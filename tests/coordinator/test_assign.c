/* Choosing devices, splitting work among them, and counting their memory. */
#include "coordinator/coordinator.h"
#include "coordinator/fixture.h"

static void assign(gsync_coordinator *coordinator, gsync_workload workload, gsync_assignment *shares) {
    workload.size = sizeof workload;
    assert_ok(gsync_coordinator_assign(coordinator, &workload, shares));
}

static void count_memory(struct rank *self) {
    gsync_coordinator *coordinator = open_coordinator(0, 0, NULL);
    gsync_device_config config = device_config(0);
    for (int d = 0; d <= self->rank; d++) CHECK_OK(gsync_coordinator_add_device(coordinator, &config));
    gsync_array *array;
    CHECK_OK(gsync_array_create(coordinator, GSYNC_F32, 1000, 1, NULL, &array));
    gsync_memory_stats ours = GSYNC_INIT(gsync_memory_stats), all = ours;
    CHECK_OK(gsync_coordinator_get_memory_stats(coordinator, NULL, &ours));
    CHECK_OK(gsync_coordinator_get_memory_stats(coordinator, self->group, &all));
    uint64_t total = device_info(gsync_coordinator_device(coordinator, 0))->memory_total;
    CHECK(ours.memories == 1 && ours.total == total && ours.allocated == 4000 * (uint64_t)(self->rank + 1));
    CHECK(all.memories == 1 && all.total == total && all.allocated == 4000 * (1 + 2 + 3));
    CHECK(all.free_from_driver == (backend != GSYNC_DEVICE_OPENCL));
    CHECK(all.free_from_driver ? all.free > 0 && all.free < total : all.free == total - all.allocated);
    gsync_coordinator_destroy(coordinator);
}

/* This test runs first, while no driver has started and the process can still fork. */
TEST(a_memory_that_devices_and_ranks_share_counts_once) {
    run_ranks((struct ranks){.size = 3}, count_memory);
}

TEST(a_list_adds_all_of_its_devices_or_none) {
    gsync_coordinator *coordinator = open_coordinator(0, 0, NULL);
    assert_error(gsync_coordinator_synchronize(coordinator), GSYNC_ERR_STATE, "no devices");
    static const char *const BAD[] = {"",       "gpu",      "host,",      "host:", "host:x",
                                      "host*0", "host:0:1", "host,hosts", "all:1", "host:-1"};
    for (size_t i = 0; i < COUNT_OF(BAD); i++)
        assert_error(gsync_coordinator_initialize(coordinator, BAD[i]), GSYNC_ERR_ARGUMENT, "expected all");
    assert_error(gsync_coordinator_initialize(coordinator, "host,host:1"), GSYNC_ERR_ARGUMENT,
                 "no device host:1");
    assert_error(gsync_coordinator_initialize(coordinator, "host*65"), GSYNC_ERR_ARGUMENT, "at most 64");
    assert_int_equal(gsync_coordinator_device_count(coordinator), 0);
    char list[64];
    snprintf(list, sizeof list, "%s:0*2, HOST", gsync_device_backend_name(backend));
    assert_ok(gsync_coordinator_initialize(coordinator, list));
    assert_int_equal(gsync_coordinator_device_count(coordinator), 3);
    assert_int_equal(device_info(gsync_coordinator_device(coordinator, 1))->backend, backend);
    assert_null(gsync_coordinator_device(coordinator, 3));
    if (backend != GSYNC_DEVICE_HOST) {
        gsync_coordinator_destroy(coordinator);
        coordinator = open_coordinator(0, 0, NULL);
        assert_ok(gsync_coordinator_initialize(coordinator, NULL));
        assert_int_equal(gsync_coordinator_device_count(coordinator), gsync_device_count());
    }
    gsync_coordinator_destroy(coordinator);
}

TEST(every_policy_covers_any_workload_once_within_the_limits) {
    gsync_coordinator *coordinator = open_coordinator(3, 0, (uint64_t[]){1 << 20, 5 << 20, 1 << 16});
    uint64_t seed = 5;
    for (int trial = 0; trial < 2000; trial++) {
        gsync_workload workload = {.count = random_next(&seed) >> (6 + random_below(&seed, 58)),
                                   .kind = (int)random_below(&seed, 11),
                                   .policy = (int)random_below(&seed, 5),
                                   .complexity = (double)random_below(&seed, 3) * 50,
                                   .shared_per_thread = random_below(&seed, 2) * random_below(&seed, 9000),
                                   .memory_bytes = random_below(&seed, 4) ? 0 : random_below(&seed, 8 << 20)};
        gsync_assignment shares[3];
        assign(coordinator, workload, shares);
        size_t covered = 0;
        for (int d = 0; d < 3; d++) {
            const gsync_device_info *info = device_info(gsync_coordinator_device(coordinator, d));
            assert_int_equal(shares[d].first, covered);
            assert_in_range(shares[d].grid_size, 1, info->max_grid_size);
            assert_in_range(shares[d].block_size, 1, info->max_block_size);
            assert_true(shares[d].shared_bytes <= info->max_shared_bytes);
            if (workload.kind == GSYNC_OPERATION_KERNEL)
                assert_int_equal(shares[d].shared_bytes, shares[d].block_size * workload.shared_per_thread);
            covered += shares[d].count;
        }
        assert_int_equal(covered, workload.count);
    }
    assert_error(gsync_coordinator_assign(
                     coordinator, &(gsync_workload){sizeof(gsync_workload), .shared_per_thread = 1 << 30},
                     (gsync_assignment[3]){0}),
                 GSYNC_ERR_MEMORY, "device 0, ");
    gsync_coordinator_destroy(coordinator);
}

TEST(shares_follow_the_policy) {
    gsync_coordinator *coordinator = open_coordinator(2, 0, (uint64_t[]){1000000, 3000000});
    gsync_assignment shares[2], heavy[2];
    assign(coordinator, (gsync_workload){.count = 1001, .policy = GSYNC_POLICY_ROUND_ROBIN}, shares);
    assert_int_equal(shares[0].count, 501);
    assign(coordinator, (gsync_workload){.count = 1000, .policy = GSYNC_POLICY_MEMORY}, shares);
    assert_int_equal(shares[0].count, 250);
    assign(coordinator,
           (gsync_workload){.count = 1000, .policy = GSYNC_POLICY_ROUND_ROBIN, .memory_bytes = 3200000},
           shares);
    assert_int_equal(shares[0].count, 312);
    assign(coordinator, (gsync_workload){.count = 20000}, shares);
    assign(coordinator, (gsync_workload){.count = 20000, .complexity = 1000}, heavy);
    assert_true(heavy[0].grid_size > shares[0].grid_size);
    gsync_coordinator_destroy(coordinator);
}

TEST(measured_shares_start_from_compute_and_then_follow_the_runs) {
    gsync_coordinator *coordinator = open_coordinator(0, 0, NULL);
    for (int threads = 1; threads <= 3; threads += 2)
        assert_ok(gsync_coordinator_add_device(
            coordinator, &(gsync_device_config){sizeof(gsync_device_config), .threads = threads}));
    gsync_workload workload = {.count = 100000, .name = "work"};
    gsync_assignment shares[2];
    for (int run = 0; run < 5; run++) {
        assign(coordinator, workload, shares);
        assert_in_range(shares[0].count, run ? 79990 : 24990, run ? 80010 : 25010);
        gsync_operation_result result = {.device_count = 2};
        for (int d = 0; d < 2; d++)
            result.devices[d] = (gsync_device_result){.count = shares[d].count,
                                                      .seconds = (double)shares[d].count * (d ? 4 : 1)};
        throughput_record(coordinator, &workload, &result);
    }
    workload.name = "other work";
    assign(coordinator, workload, shares);
    assert_in_range(shares[0].count, 24990, 25010);
    gsync_coordinator_destroy(coordinator);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_memory_that_devices_and_ranks_share_counts_once),
        cmocka_unit_test(a_list_adds_all_of_its_devices_or_none),
        cmocka_unit_test(every_policy_covers_any_workload_once_within_the_limits),
        cmocka_unit_test(shares_follow_the_policy),
        cmocka_unit_test(measured_shares_start_from_compute_and_then_follow_the_runs),
    };
    return RUN_ON_BACKEND(tests);
}
