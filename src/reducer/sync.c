/* The public forms of a step: a flat buffer, a list of tensors, and marks. */
#include "base/types.h"
#include "reducer/reducer.h"

static void point_at(struct binding *binding, const struct view *view) {
    binding->current = *view;
    binding->absent = !view->memory.handle;
}

static gsync_status run_asynchronously(gsync_reducer *reducer, struct layout *layout) {
    for (size_t i = 0; i < layout_bindings(reducer, layout); i++) TRY(flight_fill(reducer, layout, i));
    return flight_exchange(reducer, layout);
}

static gsync_status run(gsync_reducer *reducer, struct pass pass) {
    pass.sum = reducer->settings.config.sum;
    if (reducer->settings.config.async_updates)
        return reducer_fail_all(reducer, run_asynchronously(reducer, pass.layout));
    TRY(pass_start(reducer, &pass, PASS_NOW));
    return pass_complete(reducer);
}

static gsync_status check_ready(gsync_reducer *reducer, enum use use) {
    if (!reducer) return FAIL(GSYNC_ERR_ARGUMENT, "the reducer is NULL");
    TRY(reducer_check_idle(reducer));
    return reducer_check_use(reducer, use);
}

static gsync_status check_shard_only(const gsync_reducer *reducer) {
    if (!reducer) return FAIL(GSYNC_ERR_ARGUMENT, "the reducer is NULL");
    if (reducer->settings.config.shard_only) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE, "this reducer has no shards: set shard_only");
}

static gsync_status bind_flat(gsync_reducer *reducer, const gsync_memory *buffers, size_t first, size_t count,
                              gsync_dtype dtype) {
    struct plan *plan = &reducer->flat.plan;
    if (first > plan->limits.count || count > plan->limits.count - first)
        return FAIL(GSYNC_ERR_ARGUMENT,
                    "%zu elements from %zu on are more than the reducer's max_count of %zu", count, first,
                    plan->limits.count);
    struct view view;
    for (int device = 0; device < reducer->space->devices; device++)
        TRY(view_flat(buffers[device], count, dtype, reducer->space, device, &view));
    const struct shape *before = &plan->slots[0].shape;
    if (reducer->settings.config.async_updates && plan->bound &&
        (before->count != count || before->dtype != dtype))
        return FAIL(GSYNC_ERR_ARGUMENT, "the buffer is %zu x %s, but asynchronous steps were %zu x %s before",
                    count, gsync_dtype_name(dtype), before->count, gsync_dtype_name(before->dtype));
    TRY(plan_flat(plan, count, dtype));
    for (int device = 0; device < reducer->space->devices; device++) {
        struct binding *binding = &reducer->flat.bindings[device];
        binding->current.memory = binding->registered.memory = count ? buffers[device] : (gsync_memory){0};
        binding->current.dtype = binding->registered.dtype = dtype;
    }
    return GSYNC_OK;
}

static gsync_status sync_flat(gsync_reducer *reducer, const gsync_memory *buffers, size_t first, size_t count,
                              gsync_dtype dtype) {
    TRY(check_ready(reducer, USE_FLAT));
    if (first && reducer->settings.config.async_updates)
        return FAIL(GSYNC_ERR_STATE, "an asynchronous step cannot come in parts");
    bool was_bound = reducer->flat.plan.bound;
    TRY(bind_flat(reducer, buffers, first, count, dtype));
    TRY(reducer_fail_all(reducer, reducer_reserve(reducer, &reducer->flat, was_bound)));
    if (first < reducer->parts_end) parts_settle(reducer);
    reducer->use = USE_FLAT;
    reducer->flat_extent = max_size(reducer->flat_extent, first + count);
    return run(reducer, (struct pass){&reducer->flat, .base = first});
}

gsync_status gsync_reducer_sync_part(gsync_reducer *reducer, void *gradients, size_t first, size_t count,
                                     gsync_dtype dtype) {
    if (reducer && reducer->space->devices > 1)
        return FAIL(GSYNC_ERR_ARGUMENT, "this reducer has %d devices: call gsync_reducer_sync_devices",
                    reducer->space->devices);
    return sync_flat(reducer, &(gsync_memory){gradients, 0}, first, count, dtype);
}

gsync_status gsync_reducer_sync(gsync_reducer *reducer, void *gradients, size_t count, gsync_dtype dtype) {
    return gsync_reducer_sync_part(reducer, gradients, 0, count, dtype);
}

gsync_status gsync_reducer_sync_devices(gsync_reducer *reducer, const gsync_memory *gradients, size_t count,
                                        gsync_dtype dtype) {
    if (!gradients) return FAIL(GSYNC_ERR_ARGUMENT, "the array of the devices' buffers is NULL");
    return sync_flat(reducer, gradients, 0, count, dtype);
}

gsync_status gsync_reducer_register(gsync_reducer *reducer, const gsync_tensor *tensors, size_t count) {
    TRY(check_ready(reducer, USE_LIST));
    struct layout *list = &reducer->list;
    bool was_bound = list->plan.bound;
    TRY(plan_adopt_tensors(&list->plan, reducer->space, tensors, count, TYPES_EXACT));
    TRY(reducer_reserve(reducer, list, was_bound));
    for (size_t i = 0; i < count; i++)
        TRY(plan_view(&list->plan, reducer->space, &tensors[i], i, TYPES_EXACT,
                      &list->bindings[i].registered));
    reducer->use = USE_LIST;
    return GSYNC_OK;
}

gsync_status gsync_reducer_sync_tensors(gsync_reducer *reducer, const gsync_tensor *tensors, size_t count) {
    TRY(reducer_fail_unless_refused(reducer, gsync_reducer_register(reducer, tensors, count)));
    for (size_t i = 0; i < count; i++)
        point_at(&reducer->list.bindings[i], &reducer->list.bindings[i].registered);
    return run(reducer, (struct pass){.layout = &reducer->list});
}

static gsync_status check_registered(const gsync_reducer *reducer) {
    if (!reducer) return FAIL(GSYNC_ERR_ARGUMENT, "the reducer is NULL");
    if (reducer->list.plan.bound) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE, "the reducer has no tensors yet: call gsync_reducer_register");
}

static gsync_status check_index(const gsync_reducer *reducer, size_t index) {
    TRY(check_registered(reducer));
    size_t count = layout_bindings(reducer, &reducer->list);
    if (index < count) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "there is no tensor %zu: the list has %zu", index, count);
}

gsync_status gsync_reducer_get_bucket_view(gsync_reducer *reducer, size_t index, gsync_tensor *view) {
    TRY(check_index(reducer, index));
    TRY(reducer_check_use(reducer, USE_LIST));
    if (!view) return FAIL(GSYNC_ERR_ARGUMENT, "the view to fill in is NULL");
    const struct plan *plan = &reducer->list.plan;
    struct space *space = reducer->space;
    /* The reducer's thread looks at the views while a step is under way. */
    if (!reducer->views.bytes) TRY(reducer_check_idle(reducer));
    TRY(slab_reserve(space, plan->slab_bytes + CACHE_LINE, &reducer->views));
    size_t slot = index % plan->slot_count;
    int device = (int)(index / plan->slot_count);
    const struct shape *shape = &plan->slots[slot].shape;
    gsync_memory place = plan_place(plan, slot, reducer->views.on[device]);
    reducer->list.bindings[index].registered = (struct view){.memory = place, .dtype = shape->dtype};
    *view =
        tensor_of(place, space->calls->where(space, device), shape->dtype, shape->dimensions, shape->extents);
    return GSYNC_OK;
}

static void begin_marking_locked(gsync_reducer *reducer) {
    if (reducer->marking) return;
    reducer->marking = true;
    struct pass pass = {&reducer->list, .sum = reducer->settings.config.sum};
    if (!reducer->settings.config.async_updates) pass_start_locked(reducer, &pass, PASS_AS_MARKED);
}

/* A NULL `view` means that the tensor has no gradient in this step. */
static gsync_status mark_locked(gsync_reducer *reducer, size_t index, const struct view *view) {
    struct binding *binding = &reducer->list.bindings[index];
    size_t slots = reducer->list.plan.slot_count;
    if (binding->marked)
        return FAIL(GSYNC_ERR_STATE, "tensor %zu is already marked ready in this step", index);
    begin_marking_locked(reducer);
    point_at(binding, view ? view : &binding->registered);
    binding->absent |= !view;
    binding->marked = true;
    if (reducer->settings.config.async_updates)
        return reducer_fail_all(reducer, flight_fill(reducer, &reducer->list, index));
    gsync_status status = reducer_fail_all(
        reducer, reducer->space->calls->record(reducer->space, (int)(index / slots), &binding->written));
    pass_mark_locked(reducer, index % slots);
    return status;
}

gsync_status gsync_reducer_mark_ready(gsync_reducer *reducer, size_t index, const gsync_tensor *tensor) {
    TRY(check_index(reducer, index));
    TRY(reducer_check_use(reducer, USE_LIST));
    struct view given;
    if (tensor) TRY(plan_view(&reducer->list.plan, reducer->space, tensor, index, TYPES_EXACT, &given));
    pthread_mutex_lock(&reducer->mutex);
    gsync_status status =
        mark_locked(reducer, index, tensor ? &given : &reducer->list.bindings[index].registered);
    pthread_mutex_unlock(&reducer->mutex);
    return status;
}

gsync_status gsync_reducer_synchronize_all(gsync_reducer *reducer) {
    TRY(check_registered(reducer));
    TRY(reducer_check_use(reducer, USE_LIST));
    struct layout *list = &reducer->list;
    size_t count = layout_bindings(reducer, list);
    pthread_mutex_lock(&reducer->mutex);
    begin_marking_locked(reducer);
    /* A mark that fails has failed the group, which the rest of the step reports. */
    for (size_t i = 0; i < count; i++)
        if (!list->bindings[i].marked) mark_locked(reducer, i, NULL);
    pthread_mutex_unlock(&reducer->mutex);

    gsync_status status = reducer->settings.config.async_updates
                              ? reducer_fail_all(reducer, flight_exchange(reducer, list))
                              : pass_complete(reducer);
    pthread_mutex_lock(&reducer->mutex);
    end_marking_locked(reducer);
    pthread_mutex_unlock(&reducer->mutex);
    return status;
}

static gsync_status give_range(struct range range, size_t *first, size_t *count) {
    if (!first || !count) return FAIL(GSYNC_ERR_ARGUMENT, "the first or the count to set is NULL");
    *first = range.start;
    *count = range.count;
    return GSYNC_OK;
}

gsync_status gsync_reducer_get_shard(const gsync_reducer *reducer, size_t index, size_t *first,
                                     size_t *count) {
    TRY(check_shard_only(reducer));
    TRY(check_index(reducer, index));
    int rank = gsync_rank(reducer->group), ranks = gsync_world_size(reducer->group);
    return give_range(plan_shard(&reducer->list.plan, index, rank, ranks), first, count);
}

gsync_status gsync_reducer_get_flat_shard(const gsync_reducer *reducer, size_t total, size_t *first,
                                          size_t *count) {
    TRY(check_shard_only(reducer));
    return give_range(shard_of(total, gsync_rank(reducer->group), gsync_world_size(reducer->group)), first,
                      count);
}

gsync_status gsync_reducer_gather(gsync_reducer *reducer, void *parameters, size_t count, gsync_dtype dtype) {
    TRY(reducer_check_idle(reducer));
    TRY(check_shard_only(reducer));
    gsync_memory buffers[SPACE_DEVICES_MAX] = {{parameters, 0}};
    TRY(bind_flat(reducer, buffers, 0, count, dtype));
    return run(reducer, (struct pass){&reducer->flat, .gathers = true});
}

static gsync_status check_parameter(const struct layout *list, size_t index) {
    const struct plan *plan = &list->plan;
    size_t first = plan->buckets[plan->slots[index].bucket].first_slot;
    gsync_dtype dtype = list->bindings[index].current.dtype, wanted = list->bindings[first].current.dtype;
    if (list->bindings[index].absent && plan->slots[index].shape.count)
        return FAIL(GSYNC_ERR_ARGUMENT, "the data of parameter %zu is NULL", index);
    if (dtype != wanted)
        return FAIL(GSYNC_ERR_ARGUMENT, "parameter %zu is %s, but travels with parameter %zu, which is %s",
                    index, gsync_dtype_name(dtype), first, gsync_dtype_name(wanted));
    return GSYNC_OK;
}

gsync_status gsync_reducer_gather_tensors(gsync_reducer *reducer, const gsync_tensor *parameters,
                                          size_t count) {
    TRY(reducer_check_idle(reducer));
    TRY(check_shard_only(reducer));
    TRY(check_registered(reducer));
    struct layout *list = &reducer->list;
    TRY(plan_adopt_tensors(&list->plan, reducer->space, parameters, count, TYPES_ANY));
    size_t largest_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        struct view view;
        TRY(plan_view(&list->plan, reducer->space, &parameters[i], i, TYPES_ANY, &view));
        point_at(&list->bindings[i], &view);
        TRY(check_parameter(list, i));
        const struct bucket *bucket = &list->plan.buckets[list->plan.slots[i].bucket];
        largest_bytes = max_size(largest_bytes, bucket->count * dtype_size(view.dtype));
    }
    TRY(reducer_fail_all(reducer, slab_reserve(reducer->space, largest_bytes, &reducer->staging)));
    return run(reducer, (struct pass){list, .gathers = true});
}

gsync_status gsync_reducer_compress(gsync_reducer *reducer, const void *values, size_t count,
                                    gsync_dtype dtype, size_t capacity, void *out_values,
                                    int32_t *out_indices, size_t *k) {
    TRY(reducer_check_idle(reducer));
    if (!k) return FAIL(GSYNC_ERR_ARGUMENT, "the k to set is NULL");
    if (reducer->settings.compression.codec != CODEC_TOPK)
        return FAIL(GSYNC_ERR_STATE, "this reducer's compression is %s, which has no ratio",
                    reducer->settings.compression_text);
    size_t selected = compression_k(reducer->settings.compression.ratio, count);
    if (out_values || out_indices) {
        TRY(topk_check(values, count, dtype, selected, out_values, out_indices));
        if (count > reducer->flat.plan.limits.count)
            return FAIL(GSYNC_ERR_ARGUMENT, "%zu elements are more than the reducer's max_count of %zu",
                        count, reducer->flat.plan.limits.count);
        if (capacity < selected)
            return FAIL(GSYNC_ERR_ARGUMENT, "%zu values are selected, but there is room for %zu", selected,
                        capacity);
        struct view view;
        TRY(view_flat((gsync_memory){(void *)values, 0}, count, dtype, reducer->space, 0, &view));
        if (count)
            TRY(reducer->space->calls->topk(reducer->space, view.memory, count, dtype, selected, out_values,
                                            out_indices));
    }
    *k = selected;
    return GSYNC_OK;
}
