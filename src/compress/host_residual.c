/* Two copies of the values, and a commit swaps them. Each stretch of a copy carries the number of the step
 * that wrote it, so a commit copies only stretches that this step left out and the last one did not. */
#include "compress/residual.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/types.h"
#include "kernels/float_mode.h"
#include "kernels/reduce.h"
#include "os/pages.h"

enum { STRETCH_COUNT = 1024, ALL_ZERO = 0 };

struct copy {
    float *values;
    uint64_t *versions; /* by stretch; equal versions hold equal values */
};

/* The least range that holds some stretches. */
struct span {
    size_t first, end;
};

struct residual {
    size_t stretch_count;
    size_t used; /* no stretch from this one on has ever been written */
    struct copy kept, next;
    struct span differing; /* the copies are equal outside it */
    struct span fresh;     /* written since the last commit */
    uint64_t *opened;      /* by stretch: the last step that wrote to `next` */
    uint64_t step;
};

static size_t bytes_of_copy(const struct residual *residual) {
    return max_size(1, residual->stretch_count) * STRETCH_COUNT * sizeof(float);
}

static bool copy_create(const struct residual *residual, struct copy *copy) {
    copy->values = pages_map_sparse(bytes_of_copy(residual));
    if (!copy->values) return false;
    copy->versions = calloc(residual->stretch_count + 1, sizeof *copy->versions);
    return copy->versions != NULL;
}

static void copy_destroy(const struct residual *residual, struct copy *copy) {
    if (copy->values) munmap(copy->values, bytes_of_copy(residual));
    free(copy->versions);
}

gsync_status residual_create(size_t count, struct residual **residual) {
    struct residual *made = count <= SIZE_MAX / 2 / sizeof(float) ? malloc(sizeof *made) : NULL;
    if (made) {
        *made = (struct residual){.stretch_count = divide_up(count, STRETCH_COUNT), .step = 1};
        made->opened = calloc(made->stretch_count + 1, sizeof *made->opened);
    }
    if (!made || !made->opened || !copy_create(made, &made->kept) || !copy_create(made, &made->next)) {
        residual_destroy(made);
        return FAIL(GSYNC_ERR_MEMORY, "out of memory for the residual of %zu elements", count);
    }
    *residual = made;
    return GSYNC_OK;
}

void residual_destroy(struct residual *residual) {
    if (!residual) return;
    copy_destroy(residual, &residual->kept);
    copy_destroy(residual, &residual->next);
    free(residual->opened);
    free(residual);
}

static size_t stretches_end(size_t first, size_t count) {
    return count ? divide_up(first + count, STRETCH_COUNT) : 0;
}

/* Makes a stretch of the next copy equal to the kept one, unless this step has written to it. */
static void carry_over(struct residual *residual, size_t stretch) {
    if (residual->opened[stretch] == residual->step ||
        residual->next.versions[stretch] == residual->kept.versions[stretch])
        return;
    size_t first = stretch * STRETCH_COUNT;
    memcpy(residual->next.values + first, residual->kept.values + first, STRETCH_COUNT * sizeof(float));
    residual->next.versions[stretch] = residual->kept.versions[stretch];
}

static void widen(struct span *span, size_t first, size_t end) {
    if (first >= end) return;
    span->first = span->end ? min_size(span->first, first) : first;
    span->end = max_size(span->end, end);
}

static void open_stretch(struct residual *residual, size_t stretch) {
    residual->used = max_size(residual->used, stretch + 1);
    widen(&residual->differing, stretch, stretch + 1);
    widen(&residual->fresh, stretch, stretch + 1);
    residual->opened[stretch] = residual->next.versions[stretch] = residual->step;
}

struct host_source residual_source(struct residual *residual, size_t first, const void *gradient,
                                   void *result, size_t count, gsync_dtype dtype) {
    for (size_t stretch = first / STRETCH_COUNT; stretch < stretches_end(first, count); stretch++) {
        if (stretch * STRETCH_COUNT < first || (stretch + 1) * STRETCH_COUNT > first + count)
            carry_over(residual, stretch);
        open_stretch(residual, stretch);
    }
    return host_source(gradient, result, count, dtype, residual->kept.values + first,
                       residual->next.values + first);
}

/* Zeros are skipped, or they would turn -0 into +0 only after a residual had been loaded. */
static void add_to_gradient(const float *values, size_t count, void *gradient, gsync_dtype dtype) {
    double sums[STRETCH_COUNT];
    float_mode callers = float_mode_enter();
    kernel_convert(gradient, dtype, count, sums, GSYNC_F64);
    for (size_t i = 0; i < count; i++) sums[i] = values[i] == 0 ? sums[i] : sums[i] + values[i];
    kernel_convert(sums, GSYNC_F64, count, gradient, dtype);
    float_mode_leave(callers);
}

static bool is_all_zero(const float *stretch) {
    static const float ZEROS[STRETCH_COUNT];
    return memcmp((const char *)stretch, (const char *)ZEROS, sizeof ZEROS) == 0;
}

void residual_flush(struct residual *residual, size_t first, void *gradient, size_t count,
                    gsync_dtype dtype) {
    for (size_t stretch = first / STRETCH_COUNT; stretch < stretches_end(first, count); stretch++) {
        if (residual->kept.versions[stretch] == ALL_ZERO) continue;
        size_t from = max_size(first, stretch * STRETCH_COUNT);
        size_t length = min_size(first + count, (stretch + 1) * STRETCH_COUNT) - from;
        add_to_gradient(residual->kept.values + from, length,
                        (char *)gradient + (from - first) * dtype_size(dtype), dtype);
        carry_over(residual, stretch);
        open_stretch(residual, stretch);
        memset(residual->next.values + from, 0, length * sizeof(float));
        if (is_all_zero(residual->next.values + stretch * STRETCH_COUNT))
            residual->next.versions[stretch] = ALL_ZERO;
    }
}

bool residual_is_pending(const struct residual *residual, size_t first, size_t count) {
    for (size_t stretch = first / STRETCH_COUNT; stretch < stretches_end(first, count); stretch++)
        if (residual->kept.versions[stretch] != ALL_ZERO) return true;
    return false;
}

void residual_commit(struct residual *residual) {
    for (size_t stretch = residual->differing.first; stretch < residual->differing.end; stretch++)
        carry_over(residual, stretch);
    residual->differing = residual->fresh;
    residual->fresh = (struct span){0};
    struct copy old = residual->kept;
    residual->kept = residual->next;
    residual->next = old;
    residual->step++;
}

void residual_discard(struct residual *residual) { residual->step++; }

const float *residual_values(const struct residual *residual) { return residual->kept.values; }

void residual_clear(struct residual *residual) {
    widen(&residual->differing, 0, residual->used);
    for (size_t stretch = 0; stretch < residual->used; stretch++) {
        if (residual->kept.versions[stretch] == ALL_ZERO) continue;
        memset(residual->kept.values + stretch * STRETCH_COUNT, 0, STRETCH_COUNT * sizeof(float));
        residual->kept.versions[stretch] = ALL_ZERO;
    }
    residual->step++;
}

/* A zero is replaced rather than added to, so that loading one record restores its bits, -0 included. */
void residual_add(struct residual *residual, size_t first, const void *values, size_t count) {
    float_mode callers = float_mode_enter();
    uint64_t version = ++residual->step;
    residual->used = max_size(residual->used, stretches_end(first, count));
    widen(&residual->differing, first / STRETCH_COUNT, stretches_end(first, count));
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        float value, *kept = &residual->kept.values[first + i];
        memcpy(&bits, (const char *)values + i * sizeof bits, sizeof bits);
        if (bits == 0) continue;
        memcpy(&value, &bits, sizeof value);
        *kept = *kept == 0 ? value : *kept + value;
        residual->kept.versions[(first + i) / STRETCH_COUNT] = version;
    }
    residual->step++;
    float_mode_leave(callers);
}
