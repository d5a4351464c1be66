#include "reducer/bucket_layout.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/types.h"

/* From this size on, a call of its own costs a tensor less than being copied into a bucket and out again. */
enum { LARGE_TENSOR_BYTES = 1 << 20 };

gsync_status plan_init(struct plan *plan, const struct plan_limits *limits) {
    *plan = (struct plan){.limits = *limits};
    plan->slots = calloc(limits->tensors + 1, sizeof *plan->slots);
    plan->buckets = calloc(limits->tensors + 1, sizeof *plan->buckets);
    if (plan->slots && plan->buckets) return GSYNC_OK;
    plan_release(plan);
    return FAIL_MEMORY("the list of tensors");
}

void plan_release(struct plan *plan) {
    free(plan->slots);
    free(plan->buckets);
    *plan = (struct plan){0};
}

size_t plan_slab_limit(const struct plan_limits *limits, size_t element_size) {
    return limits->count * element_size + limits->tensors * CACHE_LINE;
}

static struct bucket empty_bucket(gsync_dtype dtype, bool dense) {
    return (struct bucket){.first_slot = NO_SLOT, .dtype = dtype, .dense = dense};
}

static void prepend(struct plan *plan, struct bucket *bucket, size_t slot) {
    plan->slots[slot].next = bucket->first_slot;
    bucket->first_slot = slot;
    bucket->slots++;
    bucket->count += plan->slots[slot].shape.count;
}

static void close_bucket(struct plan *plan, struct bucket *bucket) {
    if (bucket->slots == 0) return;
    size_t start = 0;
    for (size_t i = bucket->first_slot; i != NO_SLOT; i = plan->slots[i].next) {
        plan->slots[i].bucket = plan->bucket_count;
        plan->slots[i].start = start;
        start += plan->slots[i].shape.count;
    }
    bucket->position = plan->count;
    bucket->offset = plan->slab_bytes;
    plan->count += bucket->count;
    plan->slab_bytes += round_up(bucket->count * dtype_size(bucket->dtype), CACHE_LINE);
    plan->buckets[plan->bucket_count++] = *bucket;
    *bucket = empty_bucket(bucket->dtype, bucket->dense);
}

/* A backward pass yields the last tensor first, so buckets travel in the order in which it fills them.
 * Nothing hides the last to leave, so towards the end a bucket goes as soon as it outweighs all that is still
 * to come. */
static void lay_out(struct plan *plan) {
    const struct plan_limits *limits = &plan->limits;
    struct bucket open[2 * (GSYNC_BF16 + 1)];
    for (size_t i = 0; i < COUNT_OF(open); i++) open[i] = empty_bucket((gsync_dtype)(i / 2), i % 2);
    plan->bucket_count = plan->count = plan->slab_bytes = plan->digest = 0;
    size_t to_come = 0;
    for (size_t i = 0; i < plan->slot_count; i++) to_come += shape_bytes(&plan->slots[i].shape);
    for (size_t i = plan->slot_count; i-- > 0;) {
        to_come -= shape_bytes(&plan->slots[i].shape);
        const struct shape *shape = &plan->slots[i].shape;
        size_t size = dtype_size(shape->dtype);
        bool dense = shape->count < limits->dense_below;
        if (shape->count * size >= min_size(LARGE_TENSOR_BYTES, limits->bucket_bytes)) {
            struct bucket alone = empty_bucket(shape->dtype, dense);
            prepend(plan, &alone, i);
            close_bucket(plan, &alone);
        } else {
            struct bucket *shared = &open[2 * shape->dtype + dense];
            if ((shared->count + shape->count) * size > limits->bucket_bytes) close_bucket(plan, shared);
            prepend(plan, shared, i);
            if (shared->count * size >= max_size(to_come, LARGE_TENSOR_BYTES)) close_bucket(plan, shared);
        }
        plan->digest = hash_bytes(shape->extents, (size_t)shape->dimensions * sizeof *shape->extents,
                                  plan->digest + shape->dtype);
    }
    for (size_t i = 0; i < COUNT_OF(open); i++) close_bucket(plan, &open[i]);
    plan->bound = true;
}

static gsync_status check_total(const struct plan_limits *limits, size_t total) {
    if (total <= limits->count) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "%zu elements are more than the reducer's max_count of %zu", total,
                limits->count);
}

static gsync_status bind_shapes(struct plan *plan, size_t count, shape_reader *read, void *context) {
    if (count > plan->limits.tensors)
        return FAIL(GSYNC_ERR_ARGUMENT, "%zu tensors are more than the reducer's max_tensors of %zu", count,
                    plan->limits.tensors);
    for (size_t i = 0, total = 0; i < count; i++) {
        struct shape *shape = &plan->slots[i].shape;
        TRY(read(context, i, shape));
        total += shape->count;
        if (check_total(&plan->limits, total) != GSYNC_OK)
            return FAIL(GSYNC_ERR_ARGUMENT, "at tensor %zu: %s", i, gsync_last_error());
    }
    plan->slot_count = count;
    lay_out(plan);
    return GSYNC_OK;
}

static gsync_status match(const struct shape *known, const struct shape *shape, size_t index,
                          bool same_type) {
    if (same_type && known->dimensions == shape->dimensions &&
        memcmp(known->extents, shape->extents, (size_t)known->dimensions * sizeof *known->extents) == 0)
        return GSYNC_OK;
    char was[SHAPE_TEXT_MAX], is[SHAPE_TEXT_MAX];
    return FAIL(GSYNC_ERR_ARGUMENT, "tensor %zu is %s, but was %s before", index, shape_describe(shape, is),
                shape_describe(known, was));
}

static gsync_status match_count(size_t count, size_t known) {
    if (count == known) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "the list has %zu tensors, but had %zu before", count, known);
}

gsync_status plan_adopt(struct plan *plan, size_t count, shape_reader *read, void *context) {
    if (!plan->bound) return bind_shapes(plan, count, read, context);
    TRY(match_count(count, plan->slot_count));
    for (size_t i = 0; i < count; i++) {
        struct shape shape;
        TRY(read(context, i, &shape));
        TRY(match(&plan->slots[i].shape, &shape, i, plan->slots[i].shape.dtype == shape.dtype));
    }
    return GSYNC_OK;
}

gsync_status plan_flat(struct plan *plan, size_t count, gsync_dtype dtype) {
    TRY(check_total(&plan->limits, count));
    struct shape *shape = &plan->slots[0].shape;
    if (plan->bound && shape->count == count && shape->dtype == dtype) return GSYNC_OK;
    *shape = (struct shape){dtype, 1, count, {(int64_t)count}};
    plan->slot_count = 1;
    lay_out(plan);
    return GSYNC_OK;
}

struct tensor_list {
    const gsync_tensor *tensors;
    enum type_rule rule;
};

static gsync_status read_listed(void *context, size_t index, struct shape *shape) {
    const struct tensor_list *list = context;
    TRY(shape_read(&list->tensors[index], index, shape));
    if (list->rule == TYPES_WIDENED) shape->dtype = dtype_wide(shape->dtype);
    return GSYNC_OK;
}

gsync_status plan_adopt_tensors(struct plan *plan, struct space *space, const gsync_tensor *tensors,
                                size_t count, enum type_rule rule) {
    size_t devices = (size_t)space->devices;
    if (count && !tensors) return FAIL(GSYNC_ERR_ARGUMENT, "the list of %zu tensors is NULL", count);
    if (count % devices)
        return FAIL(GSYNC_ERR_ARGUMENT, "a list of %zu tensors cannot hold the same for each of %zu devices",
                    count, devices);
    bool was_bound = plan->bound;
    if (was_bound) TRY(match_count(count, plan->slot_count * devices));
    else TRY(bind_shapes(plan, count / devices, read_listed, &(struct tensor_list){tensors, rule}));
    for (size_t i = 0; i < count; i++) {
        struct view view;
        gsync_status status = plan_view(plan, space, &tensors[i], i, rule, &view);
        if (status == GSYNC_OK) continue;
        plan->bound = was_bound;
        return status;
    }
    return GSYNC_OK;
}

gsync_status plan_view(const struct plan *plan, struct space *space, const gsync_tensor *tensor, size_t index,
                       enum type_rule rule, struct view *view) {
    const struct shape *known = &plan->slots[index % plan->slot_count].shape;
    struct shape shape;
    TRY(shape_read(tensor, index, &shape));
    gsync_dtype dtype = rule == TYPES_WIDENED ? dtype_wide(shape.dtype) : shape.dtype;
    TRY(match(known, &shape, index, rule == TYPES_ANY || dtype == known->dtype));
    return view_read(tensor, index, &shape, space, (int)(index / plan->slot_count), view);
}

gsync_memory plan_place(const struct plan *plan, size_t slot, gsync_memory slab) {
    const struct bucket *bucket = &plan->buckets[plan->slots[slot].bucket];
    return memory_at(slab, bucket->offset + plan->slots[slot].start * dtype_size(bucket->dtype));
}

size_t plan_position(const struct plan *plan, size_t slot) {
    return plan->buckets[plan->slots[slot].bucket].position + plan->slots[slot].start;
}

struct range plan_overlap(const struct plan *plan, size_t slot, struct range range) {
    size_t start = plan->slots[slot].start;
    size_t first = max_size(start, range.start);
    size_t end = min_size(start + plan->slots[slot].shape.count, range.start + range.count);
    return first < end ? (struct range){first - start, end - first} : (struct range){0, 0};
}

struct range plan_shard(const struct plan *plan, size_t slot, int rank, int ranks) {
    return plan_overlap(plan, slot, shard_of(plan->buckets[plan->slots[slot].bucket].count, rank, ranks));
}

_Static_assert(SHAPE_TEXT_MAX + 40 <= AGREE_RECORD_MAX, "a tensor's number and shape fit one fact");

bool plan_fact(const void *plan, size_t index, char text[AGREE_RECORD_MAX]) {
    const struct plan *listed = plan;
    char shape[SHAPE_TEXT_MAX];
    if (index < listed->slot_count)
        snprintf(text, AGREE_RECORD_MAX, "tensor %zu as %s", index,
                 shape_describe(&listed->slots[index].shape, shape));
    else if (index == listed->slot_count) snprintf(text, AGREE_RECORD_MAX, "only %zu tensors", index);
    return index <= listed->slot_count;
}
