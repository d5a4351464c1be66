/* The residual on a device. It has two copies, and a commit swaps them. */
#include "compress/residual.h"

#include <stdlib.h>

#include "compress/device/kernels.h"

static gsync_memory float_at(gsync_memory memory, size_t index) {
    return memory_at(memory, index * sizeof(float));
}

struct device_residual {
    struct residual calls;
    gsync_device *device;
    gsync_queue *queue;
    size_t count;
    gsync_memory committed, next; /* a step writes to `next`, which starts as a copy of `committed` */
    bool is_open, is_zero; /* whether this step has made that copy, and whether `committed` is all zeros */
    bool can_revert;       /* `next` still holds what the last commit replaced */
};

static struct device_residual *self_of(struct residual *base) { return (struct device_residual *)base; }

static void destroy(struct residual *base) {
    struct device_residual *residual = self_of(base);
    gsync_device_free(residual->device, residual->committed.handle);
    gsync_device_free(residual->device, residual->next.handle);
    free(residual);
}

/* Copying the whole residual takes a device little time beside the rest of a step, so it does not track pages
 * as the host does. */
static gsync_status open_step(struct device_residual *residual) {
    if (residual->is_open) return GSYNC_OK;
    TRY(gsync_device_copy(residual->device, residual->queue, residual->next, residual->device,
                          residual->committed, residual->count * sizeof(float)));
    residual->is_open = true;
    return GSYNC_OK;
}

static gsync_status flush(struct residual *base, const struct compression_operand *operand, bool *flushed) {
    struct device_residual *residual = self_of(base);
    *flushed = !residual->is_zero;
    if (!*flushed) return GSYNC_OK;
    TRY(open_step(residual));
    gsync_memory left = float_at(residual->next, operand->position);
    return LAUNCH(residual, "flush", operand->count,
                  ARGUMENTS(&left, &operand->gradient, &operand->dtype, &operand->result));
}

static void swap_copies(struct device_residual *residual) {
    gsync_memory old = residual->committed;
    residual->committed = residual->next;
    residual->next = old;
    residual->is_zero = false;
}

static void end_step(struct residual *base, bool commit) {
    struct device_residual *residual = self_of(base);
    residual->can_revert = residual->is_open && commit;
    if (residual->can_revert) swap_copies(residual);
    residual->is_open = false;
}

static void revert(struct residual *base) {
    struct device_residual *residual = self_of(base);
    if (residual->can_revert) swap_copies(residual);
    residual->can_revert = false;
}

static gsync_memory expose(struct residual *base, size_t first, __attribute__((unused)) size_t count) {
    self_of(base)->can_revert = false;
    return float_at(self_of(base)->committed, first);
}

static gsync_status read_values(struct residual *base, size_t first, size_t count, void *values) {
    struct device_residual *residual = self_of(base);
    return device_read_now(residual->device, residual->queue, values, float_at(residual->committed, first),
                           count * sizeof(float));
}

static gsync_status clear(struct residual *base) {
    struct device_residual *residual = self_of(base);
    residual->is_zero = true;
    residual->can_revert = false;
    return gsync_device_zero(residual->device, residual->queue, residual->committed,
                             residual->count * sizeof(float));
}

static gsync_status add(struct residual *base, size_t first, size_t count, const void *values) {
    struct device_residual *residual = self_of(base);
    gsync_memory committed = float_at(residual->committed, first);
    residual->is_zero = residual->can_revert = false;
    TRY(device_write_now(residual->device, residual->queue, residual->next, values, count * sizeof(float)));
    return LAUNCH(residual, "restore", count, ARGUMENTS(&committed, &residual->next));
}

static gsync_status open_operand(struct residual *base, struct compression_operand *operand) {
    struct device_residual *residual = self_of(base);
    operand->old_residual = operand->new_residual = float_at(residual->next, operand->position);
    TRY(device_check_dtype(residual->device, operand->gradient_type));
    return open_step(residual);
}

gsync_status residual_create_device(gsync_device *device, gsync_queue *queue, size_t count,
                                    struct residual **residual) {
    struct device_residual *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("a reducer");
    *made = (struct device_residual){
        {open_operand, flush, end_step, revert, expose, read_values, clear, add, destroy},
        device,
        queue,
        .count = count};
    *residual = &made->calls;
    TRY(gsync_device_alloc(device, count * sizeof(float), &made->committed));
    TRY(gsync_device_alloc(device, count * sizeof(float), &made->next));
    TRY(device_builtin(device, &COMPRESSION_KERNELS, &(gsync_program *){NULL}));
    return clear(*residual);
}
