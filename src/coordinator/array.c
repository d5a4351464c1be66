/* Arrays, which stay on the devices between operations. An array is either split by rows or replicated on
 * every device. */
#include <stdlib.h>

#include "base/types.h"
#include "coordinator/coordinator.h"

static size_t row_bytes(const gsync_array *array) { return array->width * dtype_size(array->dtype); }

static gsync_status allocate_parts(gsync_array *array, const gsync_assignment *split) {
    for (int d = 0; d < array->coordinator->count; d++) {
        struct coordinator_device *local = &array->coordinator->devices[d];
        array->parts[d] = split ? split[d] : (gsync_assignment){.count = array->rows};
        size_t bytes = array->parts[d].count * row_bytes(array);
        coordinator_release_scratch(local);
        TRY(coordinator_blame(d, gsync_device_alloc(local->device, bytes, &array->memory[d])));
        TRY(coordinator_blame(d, gsync_device_zero(local->device, NULL, array->memory[d], bytes)));
    }
    return gsync_coordinator_synchronize(array->coordinator);
}

gsync_status gsync_array_create(gsync_coordinator *coordinator, gsync_dtype dtype, size_t rows, size_t width,
                                const gsync_assignment *split, gsync_array **array) {
    TRY(coordinator_check(coordinator));
    REQUIRE(array);
    if (!dtype_is_valid(dtype)) return FAIL(GSYNC_ERR_ARGUMENT, "%d is not an element type", dtype);
    if (width == 0 || width > PTRDIFF_MAX / dtype_size(dtype) / max_size(rows, 1))
        return FAIL(GSYNC_ERR_ARGUMENT, "an array cannot have %zu rows of %zu elements", rows, width);
    if (split) TRY(coordinator_check_ranges(coordinator, split, rows));
    gsync_array *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("an array");
    job_queue_drain(coordinator->dispatcher);
    *made = (gsync_array){
        .coordinator = coordinator, .dtype = dtype, .rows = rows, .width = width, .is_split = split != NULL};
    LIST_INSERT_HEAD(&coordinator->arrays, made, link);
    gsync_status status = allocate_parts(made, split);
    if (status == GSYNC_OK) *array = made;
    else gsync_array_destroy(made);
    return status;
}

void gsync_array_destroy(gsync_array *array) {
    if (!array) return;
    gsync_coordinator *coordinator = array->coordinator;
    gsync_coordinator_synchronize(coordinator);
    for (int d = 0; d < coordinator->count; d++)
        gsync_device_free(coordinator->devices[d].device, array->memory[d].handle);
    LIST_REMOVE(array, link);
    free(array);
}

gsync_status array_transfer(gsync_array *array, void *to, const void *from) {
    for (int d = 0; d < (from || array->is_split ? array->coordinator->count : 1); d++) {
        gsync_device *device = array->coordinator->devices[d].device;
        size_t offset = array->parts[d].first * row_bytes(array),
               bytes = array->parts[d].count * row_bytes(array);
        TRY(coordinator_blame(
            d, from ? device_write_now(device, NULL, array->memory[d], (const char *)from + offset, bytes)
                    : device_read_now(device, NULL, (char *)to + offset, array->memory[d], bytes)));
    }
    return GSYNC_OK;
}

gsync_status gsync_array_write(gsync_array *array, const void *from) {
    REQUIRE(array);
    if (array->rows == 0) return GSYNC_OK;
    REQUIRE(from);
    TRY(coordinator_check(array->coordinator));
    job_queue_drain(array->coordinator->dispatcher);
    return array_transfer(array, NULL, from);
}

gsync_status gsync_array_read(gsync_array *array, void *to) {
    REQUIRE(array);
    if (array->rows == 0) return GSYNC_OK;
    REQUIRE(to);
    TRY(coordinator_check(array->coordinator));
    job_queue_drain(array->coordinator->dispatcher);
    return array_transfer(array, to, NULL);
}

const gsync_memory *gsync_array_memory(const gsync_array *array) { return array ? array->memory : NULL; }
