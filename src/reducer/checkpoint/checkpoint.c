/* What of a reducer is saved, and how it comes back. */
#include "base/types.h"
#include "reducer/checkpoint/format.h"

static gsync_status check_between_steps(gsync_reducer *reducer) {
    TRY(reducer_check_idle(reducer));
    parts_settle(reducer);
    if (reducer->use != USE_OPTIMIZER) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE, "this reducer serves an optimizer, whose state includes the reducer's");
}

/* A flat residual has one plan for all the buffers that it has stood for. */
static gsync_status plan_flat_state(gsync_reducer *reducer) {
    struct plan *plan = &reducer->flat.plan;
    return plan_flat(plan, reducer->flat_extent, plan->slots[0].shape.dtype);
}

static struct state_place place_of(const gsync_reducer *reducer, const struct layout *layout) {
    struct state_place place = {&layout->plan, reducer->space, reducer_compresses(reducer), {NULL}};
    if (reducer->flight == FLIGHT_LANDED) place.parts[PART_IN_FLIGHT] = &reducer->flights[!reducer->filling];
    return place;
}

gsync_status gsync_reducer_save(gsync_reducer *reducer, void *state, size_t capacity, size_t *bytes) {
    TRY(check_between_steps(reducer));
    TRY(flight_land(reducer));
    bool flat = reducer->use == USE_FLAT, owes = reducer->flight == FLIGHT_LANDED;
    if (flat) TRY(plan_flat_state(reducer));
    struct state_header header = {.kind = STATE_OF_REDUCER,
                                  .rank = (uint32_t)gsync_rank(reducer->group),
                                  .ranks = (uint32_t)gsync_world_size(reducer->group),
                                  .flags = (flat ? STATE_IS_FLAT : 0) | (owes ? STATE_OWES_RESULT : 0),
                                  .copies = 1,
                                  .reducer_step = reducer->step};
    struct state_place place = place_of(reducer, flat ? &reducer->flat : &reducer->list);
    return state_save(header, &place, state, capacity, bytes);
}

/* Unless steps are asynchronous, a flat buffer may change, so the saved one need only be within the limits.
 */
static gsync_status adopt_flat(gsync_reducer *reducer, const struct state_selection *selection) {
    if (reducer->settings.config.async_updates && reducer->flat.plan.bound)
        TRY(state_adopt_shapes(selection, &reducer->flat.plan));
    struct slot slot;
    struct bucket bucket;
    struct plan saved = {reducer->flat.plan.limits, .slots = &slot, .buckets = &bucket};
    TRY(state_adopt_shapes(selection, &saved));
    pass_give_up(reducer);
    for (int device = 0; device < reducer->space->devices; device++)
        reducer->flat.bindings[device].registered.memory = (gsync_memory){0};
    return plan_flat(&reducer->flat.plan, slot.shape.count, slot.shape.dtype);
}

gsync_status gsync_reducer_load(gsync_reducer *reducer, const void *state, size_t bytes) {
    TRY(check_between_steps(reducer));
    struct state_selection selection;
    TRY(state_select(state, bytes, STATE_OF_REDUCER, gsync_rank(reducer->group),
                     gsync_world_size(reducer->group), &selection));
    bool flat = selection.header.flags & STATE_IS_FLAT, owes = selection.header.flags & STATE_OWES_RESULT;
    enum use use = !selection.shapes ? reducer->use : flat ? USE_FLAT : USE_LIST;
    TRY(reducer_check_use(reducer, use));
    if (owes && !reducer->settings.config.async_updates)
        return FAIL(GSYNC_ERR_ARGUMENT, "the saved state has a step in flight, which needs async_updates");
    struct layout *layout = flat ? &reducer->flat : &reducer->list;
    bool was_bound = layout->plan.bound;
    TRY(flat ? adopt_flat(reducer, &selection) : state_adopt_shapes(&selection, &layout->plan));
    if (selection.shapes) TRY(reducer_reserve(reducer, layout, was_bound));

    pass_give_up(reducer);
    pass_settle(reducer, false, false);
    reducer->use = use;
    if (flat) reducer->flat_extent = layout->plan.slots[0].shape.count;
    reducer->flight = owes ? FLIGHT_LANDED : FLIGHT_NONE;
    reducer_set_step(reducer, selection.header.reducer_step);
    struct state_place place = place_of(reducer, layout);
    return state_restore(&selection, &place, true);
}
