/* Top-k on a device, by radix select. One histogram for each 11-bit digit finds the k-th largest magnitude,
 * which takes three passes over float32 on any input. One more pass counts what each thread block selects,
 * and a last one writes the selection in the order of its indices. */
#include "base/types.h"
#include "compress/device.h"

enum { COUNTS_BYTES = DIGITS * sizeof(uint32_t) };

gsync_status device_selection_create(gsync_device *device, size_t k, struct device_selection *selection) {
    *selection = (struct device_selection){.device = device};
    TRY(gsync_device_alloc(device, COUNTS_BYTES, &selection->counts));
    TRY(gsync_device_alloc(device, k * sizeof(double), &selection->values));
    TRY(gsync_device_alloc(device, k * sizeof(int32_t), &selection->indices));
    return device_builtin(device, &COMPRESSION_KERNELS, &(gsync_program *){NULL});
}

void device_selection_destroy(struct device_selection *selection) {
    gsync_device_free(selection->device, selection->counts.handle);
    gsync_device_free(selection->device, selection->values.handle);
    gsync_device_free(selection->device, selection->indices.handle);
}

struct radix_select {
    const struct device_selection *selection;
    gsync_queue *queue;
    gsync_memory values;
    uint32_t dtype;
    gsync_launch launch;
    uint64_t threshold; /* the k-th key; while searching, its digits so far */
    uint32_t ties;      /* how many of the keys equal to that are wanted */
    uint32_t counts[DIGITS];
};

/* Runs a kernel that counts, and reads its counts. Both such kernels take the same first four arguments. */
static gsync_status count_keys(struct radix_select *search, const char *kernel, const uint32_t *shift) {
    const struct device_selection *buffers = search->selection;
    gsync_launch launch = search->launch;
    launch.kernel = kernel;
    launch.arguments =
        (const void *const[]){&buffers->counts, &search->values, &search->dtype, &search->threshold, shift};
    launch.argument_count = shift ? 5 : 4;
    TRY(gsync_device_zero(buffers->device, search->queue, buffers->counts, COUNTS_BYTES));
    TRY(builtin_launch(buffers->device, search->queue, &COMPRESSION_KERNELS, launch));
    return device_read_now(buffers->device, search->queue, search->counts, buffers->counts, COUNTS_BYTES);
}

static gsync_status find_threshold(struct radix_select *search) {
    for (size_t digits = divide_up(8 * dtype_size(search->dtype) - 1, DIGIT_BITS); digits > 0; digits--) {
        TRY(count_keys(search, "histogram", &(uint32_t){(uint32_t)(digits - 1) * DIGIT_BITS}));
        uint32_t digit = DIGITS - 1;
        for (; digit > 0 && search->counts[digit] < search->ties; digit--)
            search->ties -= search->counts[digit];
        search->threshold = search->threshold << DIGIT_BITS | digit;
    }
    return GSYNC_OK;
}

/* Leaves on the device, for each thread block, how many keys above and at the threshold precede it. */
static gsync_status scan_block_counts(struct radix_select *search) {
    TRY(count_keys(search, "count_selected", NULL));
    uint32_t before[2] = {0};
    for (size_t i = 0; i < DIGITS; i++) {
        uint32_t count = search->counts[i];
        search->counts[i] = before[i % 2];
        before[i % 2] += count;
    }
    return device_write_now(search->selection->device, search->queue, search->selection->counts,
                            search->counts, COUNTS_BYTES);
}

gsync_status device_topk(const struct device_selection *selection, gsync_queue *queue, gsync_memory values,
                         size_t count, gsync_dtype dtype, size_t k, bool take, void *out_values,
                         int32_t *out_indices) {
    if (k == 0) return GSYNC_OK;
    gsync_device *device = selection->device;
    struct geometry grid;
    TRY(device_geometry(device, count, 1, 2 * sizeof(uint32_t), &grid));
    struct radix_select search = {selection,
                                  queue,
                                  values,
                                  dtype,
                                  .ties = (uint32_t)k,
                                  .launch = {.count = count,
                                             .grid_size = min_size(grid.grid_size, SELECT_BLOCKS_MAX),
                                             .block_size = grid.block_size,
                                             .shared_bytes = COUNTS_BYTES}};
    TRY(find_threshold(&search));
    TRY(scan_block_counts(&search));
    TRY(builtin_launch(
        device, queue, &COMPRESSION_KERNELS,
        (gsync_launch){.kernel = "compact",
                       .count = count,
                       .grid_size = search.launch.grid_size,
                       .block_size = grid.block_size,
                       .shared_bytes = grid.shared_bytes,
                       ARGUMENTS(&selection->counts, &values, &search.dtype, &search.threshold, &search.ties,
                                 &(uint32_t){take}, &selection->values, &selection->indices)}));
    TRY(gsync_device_read(device, queue, out_values, selection->values, k * dtype_size(dtype)));
    return device_read_now(device, queue, out_indices, selection->indices, k * sizeof *out_indices);
}
