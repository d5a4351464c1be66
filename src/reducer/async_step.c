/* Asynchronous updates. A step's gradients are copied to a slab and reduced there, behind the caller's
 * back, while the caller gets the result that the other slab holds. */
#include "base/types.h"
#include "reducer/reducer.h"

static gsync_status copy(gsync_reducer *reducer, const struct layout *layout, size_t binding,
                         const struct view *view, const struct slab *slab, bool out) {
    size_t slot = binding % layout->plan.slot_count;
    int device = (int)(binding / layout->plan.slot_count);
    const struct shape *shape = &layout->plan.slots[slot].shape;
    struct space *space = reducer->space;
    gsync_memory place = plan_place(&layout->plan, slot, slab->on[device]);
    if (!view) return space->calls->zero(space, device, LANE_CALLER, place, shape_bytes(shape));
    if (!view->memory.handle) return GSYNC_OK;
    struct vector packed = vector_of(place, shape->dtype, 0), tensor = view_vector(view, 0);
    return space->calls->move(space, device, LANE_CALLER, out ? tensor : packed, out ? packed : tensor,
                              shape->count, VECTOR_COPY);
}

gsync_status flight_fill(gsync_reducer *reducer, const struct layout *layout, size_t binding) {
    const struct binding *filled = &layout->bindings[binding];
    if (layout->plan.slots[binding % layout->plan.slot_count].shape.count == 0) return GSYNC_OK;
    return copy(reducer, layout, binding, filled->absent ? NULL : &filled->current,
                &reducer->flights[reducer->filling], false);
}

gsync_status flight_land(gsync_reducer *reducer) {
    if (reducer->flight != FLIGHT_UNDER_WAY) return GSYNC_OK;
    reducer->flight = FLIGHT_NONE;
    TRY(pass_complete(reducer));
    reducer->flight = FLIGHT_LANDED;
    return GSYNC_OK;
}

/* Returns the slab that holds the last result, which is zeros if there is none. */
static gsync_status take_result(gsync_reducer *reducer, const struct plan *plan, const struct slab **result) {
    *result = &reducer->flights[!reducer->filling];
    TRY(flight_land(reducer));
    if (reducer->flight == FLIGHT_NONE) {
        TRY(gsync_group_status(reducer->group));
        TRY(slab_zero(reducer->space, *result, plan->slab_bytes));
    }
    reducer->flight = FLIGHT_NONE;
    return GSYNC_OK;
}

gsync_status flight_exchange(gsync_reducer *reducer, struct layout *layout) {
    const struct slab *result, *filled = &reducer->flights[reducer->filling];
    TRY(take_result(reducer, &layout->plan, &result));
    struct pass pass = {layout, filled, filled, .sum = reducer->settings.config.sum};
    TRY(pass_start(reducer, &pass, PASS_IN_BACKGROUND));
    reducer->flight = FLIGHT_UNDER_WAY;
    reducer->filling = !reducer->filling;
    for (size_t i = 0; i < layout_bindings(reducer, layout); i++)
        TRY(copy(reducer, layout, i, &layout->bindings[i].current, result, true));
    return GSYNC_OK;
}

gsync_status gsync_reducer_drain(gsync_reducer *reducer) {
    TRY(reducer_check_idle(reducer));
    if (!reducer->settings.config.async_updates)
        return FAIL(GSYNC_ERR_STATE, "there is nothing to drain without async_updates");
    if (reducer->use == USE_NONE) return GSYNC_OK;
    TRY(reducer_check_use(reducer, reducer->use));
    const struct layout *layout = reducer->use == USE_FLAT ? &reducer->flat : &reducer->list;
    bool has_place = layout->plan.count == 0;
    for (size_t i = 0; i < layout_bindings(reducer, layout); i++)
        has_place |= layout->bindings[i].registered.memory.handle != NULL;
    if (!has_place)
        return FAIL(GSYNC_ERR_STATE, "the result has nowhere to go: register the tensors, or make a step");
    const struct slab *result;
    TRY(take_result(reducer, &layout->plan, &result));
    for (size_t i = 0; i < layout_bindings(reducer, layout); i++)
        TRY(copy(reducer, layout, i, &layout->bindings[i].registered, result, true));
    return GSYNC_OK;
}
