/* Runs one device's share of a task. Host data is streamed through the device in tiles with double
 * buffering, so copies overlap kernels and the data may be larger than the device's memory:
 *
 *     queue 0:  upload 0, kernel 0,           download 0, upload 2, kernel 2, ...
 *     queue 1:            upload 1, kernel 1,                       download 1, upload 3, ...
 *
 * A tile's download is queued only after the next tile's kernel, so the device has work even while the
 * driver blocks in a copy of pageable memory. Kernels never overlap each other, since they may accumulate
 * into the same reduced argument. Arrays need no copies, and the host backend uses host data zero-copy. */
#include <inttypes.h>
#include <math.h>

#include "base/clock.h"
#include "base/types.h"
#include "coordinator/coordinator.h"

enum tile_stage { TILE_UPLOAD, TILE_KERNEL, TILE_DOWNLOAD, TILE_STAGES };

struct share_tile {
    size_t first, count;
    struct {
        gsync_event *start, *end;
    } stages[TILE_STAGES];
};

struct device_share {
    const gsync_task *task;
    int index;
    struct coordinator_device *local;
    const gsync_assignment *range;
    gsync_device_result *result;
    bool on_host; /* host data is then used zero-copy */
    size_t tile_rows;
    size_t offsets[GSYNC_MAX_ARGUMENTS]; /* of each argument in its scratch area */
    struct share_tile tiles[TILE_BUFFERS];
};

static bool streams(const struct device_share *share, const struct task_operand *operand) {
    return operand->kind == GSYNC_ARGUMENT_SPLIT && !operand->array && !share->on_host;
}

/* Returns the host memory of an operand that the device needs whole, or NULL for any other. */
static char *whole_data(const struct device_share *share, const struct task_operand *operand) {
    if (operand->kind == GSYNC_ARGUMENT_REDUCED)
        return operand->partials + share->index * operand_bytes(operand);
    return operand->kind == GSYNC_ARGUMENT_REPLICATED ? operand->data : NULL;
}

/* Lays out the operands for tiles of `rows` rows. Sets the bytes that each scratch area needs, and returns
 * their sum. */
static size_t lay_out(struct device_share *share, size_t rows, size_t needs[SCRATCH_AREAS]) {
    needs[0] = needs[SCRATCH_WHOLE] = 0;
    for (int i = 0; i < share->task->operand_count && !share->on_host; i++) {
        const struct task_operand *operand = &share->task->operands[i];
        if (!streams(share, operand) && !whole_data(share, operand)) continue;
        size_t *need = &needs[streams(share, operand) ? 0 : SCRATCH_WHOLE];
        share->offsets[i] = *need;
        *need += round_up(operand_bytes(operand) * (streams(share, operand) ? rows : 1), SCRATCH_ALIGNMENT);
    }
    share->tile_rows = rows;
    needs[1] = rows < share->range->count ? needs[0] : 0;
    return needs[0] + needs[1] + needs[SCRATCH_WHOLE];
}

/* Allocates the scratch areas afresh, and halves the tile until they fit. */
static gsync_status reallocate(struct device_share *share) {
    struct coordinator_device *local = share->local;
    coordinator_release_scratch(local);
    struct device_usage usage;
    TRY(device_get_usage(local->device, &usage));
    size_t needs[SCRATCH_AREAS], total, largest = device_info(local->device)->max_allocation;
    while ((total = lay_out(share, share->tile_rows, needs)) > usage.available || needs[0] > largest) {
        if (share->tile_rows == 1 || needs[0] == 0)
            return device_blame(local->device,
                                FAIL(GSYNC_ERR_MEMORY,
                                     "out of memory: the operation needs %zu bytes, and %" PRIu64
                                     " are available",
                                     total, usage.available));
        share->tile_rows = divide_up(share->tile_rows, 2);
    }
    for (int area = 0; area < SCRATCH_AREAS; area++) {
        if (needs[area]) TRY(gsync_device_alloc(local->device, needs[area], &local->scratch[area].memory));
        local->scratch[area].bytes = needs[area];
    }
    return GSYNC_OK;
}

static gsync_status reserve_scratch(struct device_share *share) {
    size_t row_bytes = 0, needs[SCRATCH_AREAS];
    for (int i = 0; i < share->task->operand_count; i++)
        if (streams(share, &share->task->operands[i])) row_bytes += operand_bytes(&share->task->operands[i]);
    size_t rows = row_bytes ? max_size(1, share->task->coordinator->config.tile_bytes / row_bytes) : SIZE_MAX;
    lay_out(share, min_size(rows, share->range->count), needs);
    for (int area = 0; area < SCRATCH_AREAS; area++)
        if (needs[area] > share->local->scratch[area].bytes) return reallocate(share);
    return GSYNC_OK;
}

static gsync_memory locate(const struct device_share *share, int index, int slot) {
    const struct task_operand *operand = &share->task->operands[index];
    char *whole = whole_data(share, operand);
    if (streams(share, operand) || (whole && !share->on_host))
        return memory_at(share->local->scratch[whole ? SCRATCH_WHOLE : slot].memory, share->offsets[index]);
    const gsync_array *array = whole ? NULL : operand->array;
    if (operand->kind != GSYNC_ARGUMENT_SPLIT)
        return array ? array->memory[share->index] : (gsync_memory){whole, 0};
    size_t row = share->tiles[slot].first;
    if (!array) return (gsync_memory){operand->data, row * operand_bytes(operand)};
    return memory_at(array->memory[share->index],
                     (row + operand->first_row - array->parts[share->index].first) * operand_bytes(operand));
}

static gsync_status record_once(const struct device_share *share, int slot, gsync_event **event) {
    return *event ? GSYNC_OK : gsync_event_record(share->local->device, share->local->queues[slot], event);
}

/* Operands that are needed whole are uploaded with the first tile, and reduced ones are downloaded with
 * the last. */
static gsync_status transfer(struct device_share *share, int slot, enum tile_stage stage) {
    struct share_tile *tile = &share->tiles[slot];
    bool uploading = stage == TILE_UPLOAD;
    bool at_end = uploading ? tile->first == share->range->first
                            : tile->first + tile->count == share->range->first + share->range->count;
    for (int i = 0; i < share->task->operand_count && !share->on_host; i++) {
        const struct task_operand *operand = &share->task->operands[i];
        char *data = at_end && (uploading || operand->partials) ? whole_data(share, operand) : NULL;
        size_t bytes = operand_bytes(operand);
        if (streams(share, operand) && (uploading ? operand->reads : operand->writes)) {
            data = operand->data + tile->first * bytes;
            bytes *= tile->count;
        }
        if (!data) continue;
        TRY(record_once(share, slot, &tile->stages[stage].start));
        gsync_queue *queue = share->local->queues[slot];
        TRY(uploading ? gsync_device_write(share->local->device, queue, locate(share, i, slot), data, bytes)
                      : gsync_device_read(share->local->device, queue, data, locate(share, i, slot), bytes));
    }
    return tile->stages[stage].start ? record_once(share, slot, &tile->stages[stage].end) : GSYNC_OK;
}

static gsync_status launch_tile(const struct device_share *share, int slot) {
    const gsync_task *task = share->task;
    const struct share_tile *tile = &share->tiles[slot];
    gsync_memory memory[GSYNC_MAX_ARGUMENTS] = {0};
    const void *arguments[GSYNC_MAX_ARGUMENTS];
    for (int i = 0; i < task->operand_count; i++) {
        memory[i] = locate(share, i, slot);
        arguments[i] = task->operands[i].kind == GSYNC_ARGUMENT_SCALAR
                           ? (const void *)&task->operands[i].scalar
                           : &memory[i];
    }
    gsync_queue *queue = share->local->queues[slot];
    if (task->workload.kind == GSYNC_OPERATION_MATMUL)
        return device_matmul(share->local->device, queue,
                             &(struct matmul){task->operands[0].dtype, tile->count, task->operands[0].count,
                                              task->operands[1].count, memory[0], memory[1], memory[2]});
    size_t width = task->workload.kind == GSYNC_OPERATION_KERNEL ? 1 : task->operands[1].count;
    gsync_launch call = {.size = sizeof call,
                         .kernel = task->kernel,
                         .count = tile->count * width,
                         .first = tile->first,
                         .grid_size = share->range->grid_size,
                         .block_size = share->range->block_size,
                         .shared_bytes = share->range->shared_bytes,
                         .argument_count = task->operand_count,
                         .arguments = arguments};
    return gsync_program_launch(task->programs[share->index], queue, &call);
}

static gsync_status run_tile(struct device_share *share, int slot) {
    struct share_tile *tile = &share->tiles[slot];
    gsync_event *last_kernel = share->tiles[!slot].stages[TILE_KERNEL].end;
    TRY(transfer(share, slot, TILE_UPLOAD));
    if (last_kernel)
        TRY(gsync_queue_wait_event(share->local->device, share->local->queues[slot], last_kernel));
    TRY(record_once(share, slot, &tile->stages[TILE_KERNEL].start));
    TRY(launch_tile(share, slot));
    return record_once(share, slot, &tile->stages[TILE_KERNEL].end);
}

static void reset_tile(struct share_tile *tile) {
    for (int stage = 0; stage < TILE_STAGES; stage++) {
        gsync_event_destroy(tile->stages[stage].start);
        gsync_event_destroy(tile->stages[stage].end);
    }
    *tile = (struct share_tile){0};
}

/* Waits for the tile, and adds up its times. */
static gsync_status complete_tile(struct device_share *share, struct share_tile *tile) {
    for (int stage = TILE_STAGES - 1; stage >= 0; stage--) {
        if (!tile->stages[stage].end) continue;
        double seconds;
        TRY(gsync_event_synchronize(tile->stages[stage].end));
        TRY(gsync_event_get_seconds(tile->stages[stage].start, tile->stages[stage].end, &seconds));
        *(stage == TILE_KERNEL ? &share->result->kernel_seconds : &share->result->communication_seconds) +=
            fmax(seconds, 0);
    }
    reset_tile(tile);
    return GSYNC_OK;
}

static gsync_status run_tiles(struct device_share *share) {
    TRY(reserve_scratch(share));
    const gsync_assignment *range = share->range;
    size_t tiles = share->result->tiles = divide_up(range->count, share->tile_rows);
    /* Work that is already on the default queue may still be writing data that the second queue will use. */
    if (tiles > 1)
        TRY(queue_follow(share->local->device, share->local->queues[1], share->local->device, NULL));
    for (size_t t = 0; t <= tiles; t++) {
        int slot = (int)(t % TILE_BUFFERS);
        TRY(complete_tile(share, &share->tiles[slot]));
        if (t < tiles) {
            share->tiles[slot].first = range->first + t * share->tile_rows;
            share->tiles[slot].count = min_size(share->tile_rows, range->count - t * share->tile_rows);
            TRY(run_tile(share, slot));
        }
        if (t > 0) TRY(transfer(share, !slot, TILE_DOWNLOAD));
    }
    return complete_tile(share, &share->tiles[(tiles - 1) % TILE_BUFFERS]);
}

gsync_status share_run(gsync_task *task, int index) {
    struct coordinator_device *local = &task->coordinator->devices[index];
    struct device_share share = {.task = task,
                                 .index = index,
                                 .local = local,
                                 .range = &task->assignments[index],
                                 .result = &task->result.devices[index],
                                 .on_host = device_info(local->device)->backend == GSYNC_DEVICE_HOST};
    *share.result = (gsync_device_result){.first = share.range->first, .count = share.range->count};
    if (share.range->count == 0) return GSYNC_OK;
    int64_t start = clock_ns();
    gsync_status status = run_tiles(&share);
    share.result->seconds = (double)(clock_ns() - start) / NS_PER_S;
    if (status == GSYNC_OK) return GSYNC_OK;
    struct saved_error error;
    error_save(status, &error);
    for (int slot = 0; slot < TILE_BUFFERS; slot++) {
        gsync_queue_synchronize(local->device, local->queues[slot]); /* no copy may outlive the call */
        reset_tile(&share.tiles[slot]);
    }
    return error_restore(&error);
}
