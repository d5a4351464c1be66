/* Runs a suite on the backend that its first argument names. These helpers also work inside a rank. */
#ifndef DEVICE_FIXTURE_H
#define DEVICE_FIXTURE_H

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/device.h"
#include "kernels/reference.h"
#include "support/ranks.h"

static gsync_device_backend backend;

/* Sets `backend`, and returns whether it has a device. A child process asks, because a driver that has
 * started does not survive the fork of a rank. */
static inline bool choose_backend(int argc, char **argv) {
    while (argc > 1 && backend < GSYNC_DEVICE_CUDA &&
           strcmp(argv[1], gsync_device_backend_name(backend)) != 0)
        backend++;
    pid_t child = fork();
    if (child == 0) {
        if (gsync_device_backend_count(backend) > 0) _exit(0);
        fprintf(stderr, "skipped, for there is no %s device: %s\n", argv[1],
                gsync_device_backend_report(backend));
        _exit(EXIT_SKIPPED);
    }
    int status;
    return waitpid(child, &status, 0) != child || !WIFEXITED(status) || WEXITSTATUS(status) != EXIT_SKIPPED;
}

/* Lists a test only where it applies, which for cmocka means that it has a name. Call choose_backend first.
 */
#define TEST_IF(applies, test) \
    { .name = (applies) ? #test : NULL, .test_func = test }

#define RUN_ON_BACKEND(tests) \
    (choose_backend(argc, argv) ? cmocka_run_group_tests(tests, NULL, NULL) != 0 : EXIT_SKIPPED)

/* Indices go round the physical devices, so any beyond their number are logical devices. */
static inline gsync_device_config device_config(int index) {
    return (gsync_device_config){.size = sizeof(gsync_device_config),
                                 .backend = backend,
                                 .ordinal = index % gsync_device_backend_count(backend),
                                 .threads = 2};
}

static inline gsync_device *open_device(int index) {
    gsync_device *device;
    gsync_device_config config = device_config(index);
    CHECK_OK(gsync_device_create(&config, &device));
    return device;
}

static inline void *allocate(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    CHECK(memory);
    return memory;
}

static inline gsync_memory upload(gsync_device *device, const void *data, size_t bytes) {
    gsync_memory memory;
    CHECK_OK(gsync_device_alloc(device, bytes, &memory));
    CHECK_OK(device_write_now(device, NULL, memory, data, bytes));
    return memory;
}

static inline bool holds(gsync_device *device, gsync_queue *queue, gsync_memory memory, const void *expected,
                         size_t bytes) {
    unsigned char *found = allocate(bytes);
    CHECK_OK(device_read_now(device, queue, found, memory, bytes));
    unsigned char *wanted = memcpy(allocate(bytes), expected, bytes);
    size_t at = 0;
    while (at < bytes && found[at] == wanted[at]) at++;
    if (at < bytes) fprintf(stderr, "byte %zu of %zu is %#x, not %#x\n", at, bytes, found[at], wanted[at]);
    free(wanted);
    free(found);
    return at == bytes;
}

static inline uint64_t allocated_on(gsync_device *device) {
    gsync_memory_stats stats = GSYNC_INIT(gsync_memory_stats);
    CHECK_OK(gsync_device_get_memory_stats(device, &stats));
    return stats.allocated;
}

/* With `wild`, one float in eight is any bit pattern, and one in eight a zero, infinity, NaN or subnormal. */
static inline void *random_elements(uint64_t seed, gsync_dtype dtype, size_t count, bool wild) {
    static const double SPECIAL[] = {0.0, -0.0, INFINITY, -INFINITY, NAN, 0x1p-140, -0x1p-20, 65504};
    void *values = allocate(count * dtype_size(dtype));
    for (size_t i = 0; i < count; i++) {
        uint64_t pick = random_next(&seed) % 8;
        if (!dtype_is_float(dtype) || (wild && pick == 0)) put_bits(values, dtype, i, random_next(&seed));
        else if (wild && pick == 1)
            put_real(values, dtype, i, SPECIAL[random_below(&seed, COUNT_OF(SPECIAL))]);
        else put_real(values, dtype, i, ldexp(random_real(&seed), (int)pick - 4));
    }
    return values;
}

/* This kernel takes some milliseconds on any device, and then sets every element. */
static const char SLOW_FILL[] =
    "KERNEL(slow_fill, GLOBAL f32 *out, f32 value, u32 rounds) {\n"
    "    u32 x = rounds;\n"
    "    if (BLOCK_ID == 0) for (u32 r = 0; r < rounds; r++) x = (x * x >> 3 | 1u) + r;\n"
    "    FOR_EACH(i) out[i] = x == 0 && rounds == 1 ? 0 : value + (x == 0 ? 1e-30f : 0);\n"
    "}\n";

static inline void fill_slowly(gsync_program *program, gsync_queue *queue, gsync_memory memory, size_t count,
                               float value) {
    CHECK_OK(gsync_program_launch(
        program, queue,
        &(gsync_launch){
            sizeof(gsync_launch), "slow_fill", count, .grid_size = 1,
            ARGUMENTS(&memory, &value, &(uint32_t){backend == GSYNC_DEVICE_CUDA ? 2000000 : 5000000})}));
}

/* Returns a function of a library that a user's program would link, or NULL. */
static inline void *function_of(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_NOW);
    return handle ? dlsym(handle, name) : NULL;
}

#define CALL(library, name, result, parameters) ((result(*) parameters)function_of(library, #name))

#endif
