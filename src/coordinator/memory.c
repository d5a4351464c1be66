/* Memory statistics of a device, a coordinator and a whole group. Several devices and ranks may share one
 * physical memory, which is recognized by its UUID and counted once. */
#include <gradsync/collectives.h>
#include <stdlib.h>
#include <string.h>

#include "base/sized.h"
#include "base/types.h"
#include "coordinator/coordinator.h"

/* This struct is all-gathered, so it has no padding. An unused entry has a total of 0. */
struct memory_reading {
    uint8_t uuid[UUID_BYTES];
    uint64_t total, allocated, free, free_from_driver;
};

static gsync_status take_reading(gsync_device *device, struct memory_reading *reading) {
    struct device_usage usage;
    TRY(device_get_usage(device, &usage));
    *reading = (struct memory_reading){.total = device_info(device)->memory_total,
                                       .allocated = usage.allocated,
                                       .free = usage.free,
                                       .free_from_driver = usage.free_from_driver};
    memcpy(reading->uuid, device_info(device)->uuid, UUID_BYTES);
    return GSYNC_OK;
}

/* Sorts by memory, with the best reading of each first: one that comes from the driver, then the largest
 * total, then the least free. */
static int compare_readings(const void *left, const void *right) {
    const struct memory_reading *a = left, *b = right;
    int order = memcmp(a->uuid, b->uuid, UUID_BYTES);
    if (order == 0) order = (int)b->free_from_driver - (int)a->free_from_driver;
    if (order == 0) order = (a->total < b->total) - (a->total > b->total);
    return order ? order : (a->free > b->free) - (a->free < b->free);
}

static gsync_status write_sum(struct memory_reading *readings, size_t count, gsync_memory_stats *stats) {
    qsort(readings, count, sizeof *readings, compare_readings);
    gsync_memory_stats sum = {.free_from_driver = true};
    for (size_t i = 0; i < count;) {
        const struct memory_reading *best = &readings[i];
        uint64_t allocated = 0;
        for (; i < count && memcmp(readings[i].uuid, best->uuid, UUID_BYTES) == 0; i++)
            allocated += readings[i].allocated;
        if (best->total == 0) continue;
        sum.total += best->total;
        sum.allocated += allocated;
        sum.free += best->free_from_driver ? best->free : best->total - min_size(allocated, best->total);
        sum.free_from_driver &= best->free_from_driver != 0;
        sum.memories++;
    }
    return sized_write("gsync_memory_stats", &sum, sizeof sum, stats);
}

gsync_status gsync_device_get_memory_stats(gsync_device *device, gsync_memory_stats *stats) {
    REQUIRE(device);
    struct memory_reading reading;
    TRY(take_reading(device, &reading));
    return write_sum(&reading, 1, stats);
}

/* A local failure must abort the group, or the other ranks would wait for this one. */
static gsync_status abort_group(gsync_group *group, gsync_status status) {
    struct saved_error error;
    error_save(status, &error);
    if (group) gsync_group_abort(group, error.text);
    return error_restore(&error);
}

static gsync_status sum_over_ranks(gsync_group *group, const struct memory_reading *ours, int count,
                                   gsync_memory_stats *stats) {
    TRY(gsync_allreduce(group, &count, &count, 1, GSYNC_I32, GSYNC_MAX));
    size_t total = (size_t)count * gsync_world_size(group);
    struct memory_reading *all = calloc(total + 1, sizeof *all);
    if (!all) return abort_group(group, FAIL_MEMORY("memory statistics"));
    gsync_status status = gsync_allgather(group, ours, all, count * sizeof *ours, GSYNC_U8);
    if (status == GSYNC_OK) status = write_sum(all, total, stats);
    free(all);
    return status;
}

gsync_status gsync_coordinator_get_memory_stats(gsync_coordinator *coordinator, gsync_group *group,
                                                gsync_memory_stats *stats) {
    REQUIRE(coordinator);
    REQUIRE(stats);
    struct memory_reading readings[GSYNC_MAX_DEVICES] = {0};
    for (int d = 0; d < coordinator->count; d++) {
        gsync_status status =
            coordinator_blame(d, take_reading(coordinator->devices[d].device, &readings[d]));
        if (status != GSYNC_OK) return abort_group(group, status);
    }
    return group ? sum_over_ranks(group, readings, coordinator->count, stats)
                 : write_sum(readings, coordinator->count, stats);
}
