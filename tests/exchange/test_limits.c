/* Devices, coordinators and exchanges at their limits, and short of memory. All on host devices. */
#include "coordinator/fixture.h"
#include "exchange/fixture.h"
#include "support/shortages.h"

static void use_the_most_devices(struct rank *self) {
    gsync_device *devices[GSYNC_MAX_DEVICES + 1];
    gsync_memory memory[GSYNC_MAX_DEVICES];
    float values[GSYNC_MAX_DEVICES];
    gsync_coordinator *coordinator = open_coordinator(GSYNC_MAX_DEVICES, 0, NULL);
    CHECK_ERROR(gsync_coordinator_add_device(coordinator, NULL), GSYNC_ERR_ARGUMENT, "at most 64");
    for (int d = 0; d < GSYNC_MAX_DEVICES; d++) {
        devices[d] = gsync_coordinator_device(coordinator, d);
        values[d] = (float)d;
        memory[d] = (gsync_memory){&values[d], 0};
    }
    devices[GSYNC_MAX_DEVICES] = devices[0];
    gsync_exchange *exchange;
    gsync_exchange_config config = {sizeof config, .chunk_bytes = (1 << 30) + 1};
    CHECK_ERROR(gsync_exchange_create(self->group, devices, 1, &config, &exchange), GSYNC_ERR_ARGUMENT,
                "at most");
    config.chunk_bytes = 64;
    CHECK_ERROR(gsync_exchange_create(self->group, devices, GSYNC_MAX_DEVICES + 1, &config, &exchange),
                GSYNC_ERR_ARGUMENT, "1 to 64");
    CHECK_OK(gsync_exchange_create(self->group, devices, GSYNC_MAX_DEVICES, &config, &exchange));
    CHECK_OK(gsync_exchange_allreduce(exchange, memory, memory, 1, GSYNC_F32, GSYNC_SUM, NULL));
    CHECK_OK(gsync_exchange_synchronize(exchange));
    for (int d = 0; d < GSYNC_MAX_DEVICES; d++) CHECK(values[d] == 63 * 64);
    gsync_exchange_destroy(exchange);
    gsync_coordinator_destroy(coordinator);
}

TEST(the_most_devices_work_and_one_more_is_refused) {
    run_ranks((struct ranks){.size = 2}, use_the_most_devices);
}

TEST(a_kernel_or_a_device_past_its_limits_is_refused) {
    gsync_device *device;
    gsync_program *program;
    assert_error(
        gsync_device_create(&(gsync_device_config){sizeof(gsync_device_config), .threads = 1025}, &device),
        GSYNC_ERR_ARGUMENT, "0 to 1024");
    device = open_device(0);
    char source[512] = "KERNEL(k";
    for (int i = 0; i <= GSYNC_MAX_ARGUMENTS; i++) snprintf(source + strlen(source), 32, ", f32 a%d", i);
    assert_error(gsync_program_create(device, source, &program), GSYNC_ERR_ARGUMENT, "more than 24");
    snprintf(source, sizeof source, "KERNEL(k%0*d, f32 a) {}", KERNEL_NAME_MAX - 1, 0);
    assert_error(gsync_program_create(device, source, &program), GSYNC_ERR_ARGUMENT, "characters");
    gsync_device_destroy(device);
}

TEST(each_of_many_allocations_keeps_its_bounds) {
    enum { MANY = 100000 };
    static gsync_memory memory[MANY];
    gsync_device *device = open_device(0);
    for (size_t i = 0; i < MANY; i++) assert_ok(gsync_device_alloc(device, i % 7 + 2, &memory[i]));
    for (size_t i = 0; i < MANY; i++) {
        gsync_memory inside = {(char *)memory[i].handle + 1, 0};
        assert_ok(device_check_memory(device, inside, i % 7 + 1));
        assert_int_equal(device_check_memory(device, inside, i % 7 + 2), GSYNC_ERR_ARGUMENT);
        gsync_device_free(device, inside.handle);
        gsync_device_free(device, memory[i].handle);
    }
    assert_int_equal(allocated_on(device), 0);
    gsync_device_destroy(device);
}

struct trial {
    void (*impose)(int level);
    int level;
};

struct life {
    gsync_coordinator *coordinator;
    gsync_exchange *exchange;
    float values[2];
};

static gsync_status compute(struct life *life) {
    gsync_device_config config = device_config(0);
    gsync_array *array;
    gsync_task *task;
    TRY(gsync_coordinator_create(NULL, &life->coordinator));
    for (int d = 0; d < 2; d++) TRY(gsync_coordinator_add_device(life->coordinator, &config));
    TRY(gsync_array_create(life->coordinator, GSYNC_F32, 2, 1, NULL, &array));
    TRY(gsync_array_write(array, life->values));
    TRY(gsync_coordinator_start(
        life->coordinator,
        &OPERATION(REDUCE, 2, REDUCED(GSYNC_F32, life->values, 1, GSYNC_SUM), ARRAY(SPLIT, array)), &task));
    return gsync_task_wait(task, NULL);
}

static gsync_status communicate(struct life *life, gsync_group *group) {
    gsync_device *devices[] = {gsync_coordinator_device(life->coordinator, 0),
                               gsync_coordinator_device(life->coordinator, 1)};
    gsync_memory memory[] = {{&life->values[0], 0}, {&life->values[1], 0}};
    TRY(gsync_exchange_create(group, devices, 2, NULL, &life->exchange));
    TRY(gsync_exchange_allreduce(life->exchange, memory, memory, 1, GSYNC_F32, GSYNC_SUM, NULL));
    TRY(gsync_exchange_synchronize(life->exchange));
    return gsync_barrier(group);
}

/* Rank 1 runs short. Once it is in a collective call, rank 0 must hear of that from the library. */
static void run_short(struct rank *self) {
    const struct trial *trial = self->context;
    struct holdings before = holdings_now();
    struct life life = {.values = {1, 2}};
    if (self->rank == 1) trial->impose(trial->level);
    gsync_status status = compute(&life);
    if (status == GSYNC_OK) status = communicate(&life, self->group);
    else gsync_group_abort(self->group, gsync_last_error());
    if (status == GSYNC_OK) CHECK(life.values[0] == 10 && life.values[1] == 10);
    else CHECK(strstr(gsync_last_error(), "memory") || strstr(gsync_last_error(), "cannot start the thread"));
    if (self->rank == 1) *(bool *)self->shared = status == GSYNC_OK;
    meet_outside(self);
    gsync_exchange_destroy(life.exchange);
    gsync_coordinator_destroy(life.coordinator);
    end_shortages();
    while (holdings_now().threads > before.threads) clock_sleep(NS_PER_MS);
}

static void raise_until_it_suffices(void (*impose)(int level), int stride) {
    struct trial trial = {impose, 0};
    while (!*(bool *)run_ranks((struct ranks){.size = 2, .context = &trial}, run_short))
        trial.level += stride;
    assert_true(trial.level > 0);
}

TEST(any_allocation_may_fail) { raise_until_it_suffices(ration_allocations, 5); }

/* AddressSanitizer reserves more address space than any cap would allow. */
__attribute__((unused)) TEST(address_space_may_run_out_at_any_point) {
    raise_until_it_suffices(cap_address_space, 7);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_most_devices_work_and_one_more_is_refused),
        cmocka_unit_test(a_kernel_or_a_device_past_its_limits_is_refused),
        cmocka_unit_test(each_of_many_allocations_keeps_its_bounds),
        cmocka_unit_test(any_allocation_may_fail),
#ifndef __SANITIZE_ADDRESS__
        cmocka_unit_test(address_space_may_run_out_at_any_point),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
