/* The residual in host memory. It has two copies, and a commit swaps them. Each page of a copy has a version,
 * the number of the step that wrote it, so a commit copies only the pages that this step skipped and the last
 * one wrote. */
#include "compress/residual.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/types.h"
#include "kernels/float_mode.h"
#include "kernels/reduce.h"
#include "os/pages.h"

enum { PAGE_FLOATS = 1024, ALL_ZERO = 0 };

struct residual_copy {
    float *values;
    uint64_t *versions; /* by page; equal versions hold equal values */
};

/* The smallest range that covers a set of pages. */
struct page_range {
    size_t first, end;
};

struct host_residual {
    struct residual calls;
    size_t page_count;
    size_t used; /* no page from this one on has ever been written */
    struct residual_copy committed, next;
    struct page_range differing; /* the copies are equal outside it */
    struct page_range fresh;     /* written since the last commit */
    uint64_t *opened;            /* by page: the last step that wrote to `next` */
    uint64_t step;
    uint64_t step_after_commit; /* while `step` equals this, `next` holds what the last commit replaced */
};

static size_t bytes_of_copy(const struct host_residual *residual) {
    return max_size(1, residual->page_count) * PAGE_FLOATS * sizeof(float);
}

static bool copy_create(const struct host_residual *residual, struct residual_copy *copy) {
    copy->values = pages_map_sparse(bytes_of_copy(residual));
    if (!copy->values) return false;
    copy->versions = calloc(residual->page_count + 1, sizeof *copy->versions);
    return copy->versions != NULL;
}

static void copy_destroy(const struct host_residual *residual, struct residual_copy *copy) {
    if (copy->values) munmap(copy->values, bytes_of_copy(residual));
    free(copy->versions);
}

static struct host_residual *host_of(struct residual *base) { return (struct host_residual *)base; }

static void destroy(struct residual *base) {
    struct host_residual *residual = host_of(base);
    copy_destroy(residual, &residual->committed);
    copy_destroy(residual, &residual->next);
    free(residual->opened);
    free(residual);
}

static size_t pages_end(size_t first, size_t count) {
    return count ? divide_up(first + count, PAGE_FLOATS) : 0;
}

/* Makes a page of the next copy equal to the kept one, unless this step has written to it. */
static void carry_over(struct host_residual *residual, size_t page) {
    if (residual->opened[page] == residual->step ||
        residual->next.versions[page] == residual->committed.versions[page])
        return;
    size_t first = page * PAGE_FLOATS;
    memcpy(residual->next.values + first, residual->committed.values + first, PAGE_FLOATS * sizeof(float));
    residual->next.versions[page] = residual->committed.versions[page];
}

static void widen(struct page_range *range, size_t first, size_t end) {
    if (first >= end) return;
    range->first = range->end ? min_size(range->first, first) : first;
    range->end = max_size(range->end, end);
}

static void open_page(struct host_residual *residual, size_t page) {
    residual->used = max_size(residual->used, page + 1);
    widen(&residual->differing, page, page + 1);
    widen(&residual->fresh, page, page + 1);
    residual->opened[page] = residual->next.versions[page] = residual->step;
}

/* The operand overwrites its whole range, so only the pages at its ends need their old values. */
static gsync_status open_operand(struct residual *base, struct compression_operand *operand) {
    struct host_residual *residual = host_of(base);
    size_t first = operand->position, count = operand->count;
    for (size_t page = first / PAGE_FLOATS; page < pages_end(first, count); page++) {
        if (page * PAGE_FLOATS < first || (page + 1) * PAGE_FLOATS > first + count)
            carry_over(residual, page);
        open_page(residual, page);
    }
    operand->old_residual = (gsync_memory){residual->committed.values + first, 0};
    operand->new_residual = (gsync_memory){residual->next.values + first, 0};
    return GSYNC_OK;
}

/* A zero residual is skipped, because adding it would turn a gradient of -0 into +0. */
static void add_to_gradient(const float *values, size_t count, void *gradient, gsync_dtype dtype) {
    double sums[PAGE_FLOATS];
    float_mode callers = float_mode_enter();
    kernel_convert(gradient, dtype, count, sums, GSYNC_F64);
    for (size_t i = 0; i < count; i++) sums[i] = values[i] == 0 ? sums[i] : sums[i] + values[i];
    kernel_convert(sums, GSYNC_F64, count, gradient, dtype);
    float_mode_leave(callers);
}

static bool is_all_zero(const float *page) {
    static const float ZEROS[PAGE_FLOATS];
    return memcmp((const char *)page, (const char *)ZEROS, sizeof ZEROS) == 0;
}

static gsync_status flush(struct residual *base, const struct compression_operand *operand, bool *flushed) {
    struct host_residual *residual = host_of(base);
    size_t first = operand->position, count = operand->count, size = dtype_size(operand->dtype);
    char *gradient = memory_pointer(operand->gradient), *result = memory_pointer(operand->result);
    *flushed = false;
    for (size_t page = first / PAGE_FLOATS; page < pages_end(first, count); page++) {
        if (residual->committed.versions[page] == ALL_ZERO) continue;
        if (!*flushed && result != gradient) memcpy(result, gradient, count * size);
        *flushed = true;
        size_t from = max_size(first, page * PAGE_FLOATS);
        size_t length = min_size(first + count, (page + 1) * PAGE_FLOATS) - from;
        add_to_gradient(residual->committed.values + from, length, result + (from - first) * size,
                        operand->dtype);
        carry_over(residual, page);
        open_page(residual, page);
        memset(residual->next.values + from, 0, length * sizeof(float));
        if (is_all_zero(residual->next.values + page * PAGE_FLOATS)) residual->next.versions[page] = ALL_ZERO;
    }
    return GSYNC_OK;
}

static void swap_copies(struct host_residual *residual) {
    struct residual_copy old = residual->committed;
    residual->committed = residual->next;
    residual->next = old;
}

static void commit_step(struct host_residual *residual) {
    for (size_t page = residual->differing.first; page < residual->differing.end; page++)
        carry_over(residual, page);
    residual->differing = residual->fresh;
    residual->fresh = (struct page_range){0};
    swap_copies(residual);
    residual->step_after_commit = residual->step + 1;
}

static void end_step(struct residual *base, bool commit) {
    if (commit) commit_step(host_of(base));
    host_of(base)->step++;
}

static void revert(struct residual *base) {
    struct host_residual *residual = host_of(base);
    if (residual->step++ == residual->step_after_commit) swap_copies(residual);
}

static gsync_memory expose(struct residual *base, size_t first, size_t count) {
    struct host_residual *residual = host_of(base);
    uint64_t *versions = residual->committed.versions;
    for (size_t page = first / PAGE_FLOATS; page < pages_end(first, count); page++)
        if (versions[page] != ALL_ZERO) versions[page] = residual->step;
    widen(&residual->differing, first / PAGE_FLOATS, pages_end(first, count));
    residual->step++;
    return (gsync_memory){residual->committed.values + first, 0};
}

static gsync_status read_values(struct residual *base, size_t first, size_t count, void *values) {
    memcpy(values, host_of(base)->committed.values + first, count * sizeof(float));
    return GSYNC_OK;
}

static gsync_status clear(struct residual *base) {
    struct host_residual *residual = host_of(base);
    widen(&residual->differing, 0, residual->used);
    for (size_t page = 0; page < residual->used; page++) {
        if (residual->committed.versions[page] == ALL_ZERO) continue;
        memset(residual->committed.values + page * PAGE_FLOATS, 0, PAGE_FLOATS * sizeof(float));
        residual->committed.versions[page] = ALL_ZERO;
    }
    residual->step++;
    return GSYNC_OK;
}

/* A zero is replaced rather than added to, so that loading one record restores its bits, -0 included. */
static gsync_status add(struct residual *base, size_t first, size_t count, const void *values) {
    struct host_residual *residual = host_of(base);
    float_mode callers = float_mode_enter();
    uint64_t version = ++residual->step;
    residual->used = max_size(residual->used, pages_end(first, count));
    widen(&residual->differing, first / PAGE_FLOATS, pages_end(first, count));
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        float value, *committed = &residual->committed.values[first + i];
        memcpy(&bits, (const char *)values + i * sizeof bits, sizeof bits);
        if (bits == 0) continue;
        memcpy(&value, &bits, sizeof value);
        *committed = *committed == 0 ? value : *committed + value;
        residual->committed.versions[(first + i) / PAGE_FLOATS] = version;
    }
    residual->step++;
    float_mode_leave(callers);
    return GSYNC_OK;
}

gsync_status residual_create_host(size_t count, struct residual **residual) {
    struct host_residual *made = count <= SIZE_MAX / 2 / sizeof(float) ? malloc(sizeof *made) : NULL;
    if (made) {
        *made = (struct host_residual){
            {open_operand, flush, end_step, revert, expose, read_values, clear, add, destroy},
            divide_up(count, PAGE_FLOATS),
            .step = 1};
        *residual = &made->calls;
        made->opened = calloc(made->page_count + 1, sizeof *made->opened);
        if (made->opened && copy_create(made, &made->committed) && copy_create(made, &made->next))
            return GSYNC_OK;
    }
    return FAIL(GSYNC_ERR_MEMORY, "out of memory for the residual of %zu elements", count);
}
