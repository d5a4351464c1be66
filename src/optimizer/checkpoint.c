/* What of an optimizer is saved, and how it comes back. A step in flight is saved as it was before it left,
 * and is reduced again after loading: to the same bits, or over whatever ranks there are then. */
#include "optimizer/optimizer.h"

static struct state_place place_of(const gsync_optimizer *optimizer) {
    const gsync_reducer *reducer = optimizer->backend.reducer;
    struct state_place place = {
        optimizer->plan, optimizer->space, reducer && reducer_compresses(reducer), {NULL}};
    for (int part = 0; part < PARTS; part++)
        if (optimizer->sums[part].filled) place.parts[part] = &optimizer->sums[part].slab;
    return place;
}

gsync_status checkpoint_save(gsync_optimizer *optimizer, void *state, size_t capacity, size_t *bytes) {
    if (optimizer->stage == STAGE_COMMITTED)
        return FAIL(GSYNC_ERR_STATE,
                    "a committed step has not been returned yet: repeat the sync before saving");
    sync_land(optimizer);
    struct state_header header = {.kind = STATE_OF_OPTIMIZER,
                                  .rank = (uint32_t)optimizer->channel.rank,
                                  .ranks = (uint32_t)optimizer->channel.ranks,
                                  .flags = optimizer->owes ? STATE_OWES_RESULT : 0,
                                  .copies = (uint32_t)optimizer->space->devices,
                                  .reducer_step =
                                      optimizer->backend.reducer ? optimizer->backend.reducer->step : 0,
                                  .step = optimizer->step};
    for (int part = 0; part < PARTS; part++) header.tallies[part] = optimizer->sums[part].tally;
    struct state_place place = place_of(optimizer);
    return state_save(header, &place, state, capacity, bytes);
}

gsync_status checkpoint_select(gsync_optimizer *optimizer, const void *state, size_t bytes,
                               struct state_selection *selection) {
    TRY(state_select(state, bytes, STATE_OF_OPTIMIZER, optimizer->channel.rank, optimizer->channel.ranks,
                     selection));
    if (selection->header.flags & STATE_OWES_RESULT && !optimizer->asynchronous)
        return FAIL(GSYNC_ERR_ARGUMENT, "the saved state has a step in flight, which needs async_updates");
    if (!selection->shapes) return GSYNC_OK;
    bool was_bound = optimizer->plan->bound;
    TRY(optimizer_prepare_plan(optimizer, selection->header.tensors));
    TRY(state_adopt_shapes(selection, optimizer->plan));
    return optimizer_reserve(optimizer, was_bound);
}

gsync_status checkpoint_restore(gsync_optimizer *optimizer, const struct state_selection *selection) {
    const struct state_header *header = &selection->header;
    sync_abandon(optimizer);
    for (int part = 0; part < PARTS; part++) {
        optimizer->sums[part].tally = header->tallies[part];
        optimizer->sums[part].filled = header->flags >> part & 1;
    }
    optimizer->step = header->step;
    optimizer->owes = header->flags & STATE_OWES_RESULT;
    if (optimizer->backend.reducer) reducer_set_step(optimizer->backend.reducer, header->reducer_step);
    struct state_place place = place_of(optimizer);
    return state_restore(selection, &place, false);
}

static gsync_status load(gsync_optimizer *optimizer, const void *state, size_t bytes) {
    struct state_selection selection;
    TRY(checkpoint_select(optimizer, state, bytes, &selection));
    return checkpoint_restore(optimizer, &selection);
}

gsync_status gsync_optimizer_save(gsync_optimizer *optimizer, void *state, size_t capacity, size_t *bytes) {
    LOCKED(optimizer, checkpoint_save(optimizer, state, capacity, bytes));
}

gsync_status gsync_optimizer_load(gsync_optimizer *optimizer, const void *state, size_t bytes) {
    LOCKED(optimizer, load(optimizer, state, bytes));
}
