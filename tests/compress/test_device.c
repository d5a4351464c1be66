/* Every compressor on a device, bit for bit against the host. */
#include "compress/syncing.h"
#include "device/fixture.h"

enum { COUNT = 9 * BLOCK_COUNT + 17 };

static struct compression_operand operand_at(gsync_memory gradient, gsync_memory result, gsync_dtype dtype) {
    return (struct compression_operand){gradient, result, COUNT, 0, dtype, .gradient_type = dtype};
}

/* The first 1024 elements have a block of zeros, a block of tiny values, an infinity and a NaN. */
static void check_blocks(gsync_device *device, const struct compressor *row, gsync_dtype dtype) {
    static double decoded[COUNT], expected[COUNT], found[COUNT];
    struct residual *on_host, *on_device;
    assert_ok(residual_create_host(COUNT, &on_host));
    assert_ok(residual_create_device(device, NULL, COUNT, COUNT, &on_device));
    void *values = random_elements(4 * (row - COMPRESSORS) + dtype, dtype, COUNT, false);
    for (size_t i = 0; i < 2 * (size_t)BLOCK_COUNT; i++)
        put_real(values, dtype, i, i < BLOCK_COUNT ? 0 : 0x1p-110);
    put_real(values, dtype, 600, -INFINITY);
    put_real(values, dtype, 900, NAN);
    gsync_memory memory = upload(device, values, COUNT * dtype_size(dtype));
    struct compression_operand host =
        operand_at((gsync_memory){values, 0}, (gsync_memory){decoded, 0}, dtype);
    struct compression_operand ours = operand_at(memory, memory, dtype);
    assert_ok(on_host->open(on_host, &host));
    assert_ok(on_device->open(on_device, &ours));

    assert_ok(host.calls->encode(&host, row, 0, COUNT, expected));
    assert_ok(ours.calls->encode(&ours, row, 0, COUNT, found));
    assert_memory_equal(found, expected, encoded_bytes(row, COUNT));
    assert_true(holds(device, NULL, memory_at(ours.new_residual, 4096),
                      memory_pointer(memory_at(host.new_residual, 4096)), COUNT * sizeof(float) - 4096));
    assert_ok(host.calls->decode(&host, row, 0, COUNT, expected));
    assert_ok(ours.calls->decode(&ours, row, 0, COUNT, found));
    assert_ok(device_read_now(device, NULL, values, memory, COUNT * dtype_size(dtype)));
    for (size_t i = 0; i < COUNT; i++)
        assert_int_equal(get_bits(values, dtype, i), bits_of(get_real(decoded, dtype, i), dtype));

    on_host->destroy(on_host);
    on_device->destroy(on_device);
    gsync_device_free(device, memory.handle);
    free(values);
}

/* Several steps in several chunks, so that the residual of one step is the input of the next. */
static void check_steps(struct rank *self, gsync_device *device, const struct compressor *row) {
    static float held[COUNT];
    struct syncer host = syncer_open(self->group, setting_of(row), COUNT, GSYNC_F32, 1024);
    struct residual *residual;
    CHECK_OK(residual_create_device(device, NULL, COUNT, COUNT, &residual));
    for (int step = 0; step < 3; step++) {
        syncer_fill(&host, 10 * step + self->rank);
        gsync_memory memory = upload(device, host.values, sizeof held);
        struct compression_operand operand = operand_at(memory, memory, GSYNC_F32);
        struct compressed_result result;
        CHECK_OK(syncer_step(&host, GSYNC_AVG));
        CHECK(host.compressor == row);
        CHECK_OK(residual->open(residual, &operand));
        CHECK_OK(engine_allreduce(host.engine, row, &operand, self->size, &result));
        residual->end_step(residual, result.finite);
        if (step == 1) host.residual->revert(host.residual), residual->revert(residual);
        if (step == 1) residual->revert(residual);
        CHECK(holds(device, NULL, memory, host.values, sizeof held));
        CHECK_OK(residual->read(residual, 0, COUNT, held));
        CHECK(memcmp((const char *)held, (const char *)syncer_residual(&host), sizeof held) == 0);
        gsync_device_free(device, memory.handle);
    }
    residual->destroy(residual);
    syncer_close(&host);
}

static void compare_steps(struct rank *self) {
    gsync_device *device = open_device(self->rank);
    FOR_EACH_COMPRESSOR(row) check_steps(self, device, row);
    gsync_device_destroy(device);
}

TEST(results_and_residuals_are_the_hosts) { run_ranks((struct ranks){.size = 2}, compare_steps); }

TEST(encoded_blocks_and_what_they_decode_to_are_the_hosts) {
    gsync_device *device = open_device(0);
    FOR_EACH_COMPRESSOR(row)
    for (gsync_dtype dtype = GSYNC_F32; row->protocol == &BLOCK_PROTOCOL && dtype <= GSYNC_BF16; dtype++)
        check_blocks(device, row, dtype);
    gsync_device_destroy(device);
}

/* The test that forks comes first, because a driver does not survive a fork. */
int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(results_and_residuals_are_the_hosts),
        cmocka_unit_test(encoded_blocks_and_what_they_decode_to_are_the_hosts),
    };
    return choose_backend(argc, argv) ? cmocka_run_group_tests(tests, NULL, NULL) != 0 : EXIT_SKIPPED;
}
