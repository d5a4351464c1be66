/* An optimizer's life, and accumulation. */
#include "optimizer/optimizer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/sized.h"
#include "base/types.h"
#include "os/fd.h"

/* Sums are float32, which must hold a weight times a gradient. */
static const double LEAST_WEIGHT = 1e-18, MOST_WEIGHT = 1e18;

enum { PLAIN_BUCKET_BYTES = 25 << 20 };

static bool config_fact(const void *config, size_t index, char text[AGREE_RECORD_MAX]) {
    if (index == 0)
        snprintf(text, AGREE_RECORD_MAX, "clip_norm %.17g",
                 ((const gsync_optimizer_config *)config)->clip_norm);
    return index == 0;
}

/* Collective. Creating and moving both end with this, so that a rank can join the others. */
static gsync_status meet(gsync_optimizer *optimizer, struct report *total) {
    optimizer->plan_compared = false;
    TRY(backend_connect(optimizer));
    *total = (struct report){.step = optimizer->step, .owes = optimizer->owes};
    memcpy(&total->digest, &optimizer->config.clip_norm, sizeof total->digest);
    TRY(backend_total(optimizer, total));
    if (!total->differs) return GSYNC_OK;
    return agree_explain(&optimizer->channel,
                         &(struct facts){"the optimizers' configs", config_fact, &optimizer->config});
}

static gsync_status read_config(const gsync_optimizer_config *given, gsync_optimizer_config *config) {
    TRY(sized_read("gsync_optimizer_config", given, config, sizeof *config));
    if (config->accumulation_steps < 0)
        return FAIL(GSYNC_ERR_ARGUMENT, "accumulation_steps is %d: expected 1 or more",
                    config->accumulation_steps);
    if (!(config->clip_norm >= 0))
        return FAIL(GSYNC_ERR_ARGUMENT, "clip_norm is %g: expected 0 or more", config->clip_norm);
    if (config->accumulation_steps == 0) config->accumulation_steps = 1;
    return GSYNC_OK;
}

static gsync_status claim_reducer(gsync_optimizer *optimizer, gsync_reducer *reducer) {
    TRY(reducer_check_idle(reducer));
    TRY(reducer_check_use(reducer, USE_OPTIMIZER));
    reducer->use = USE_OPTIMIZER;
    /* The optimizer keeps a step in flight in slabs of its own, where a failure cannot lose it. */
    slab_release(reducer->space, &reducer->flights[0]);
    slab_release(reducer->space, &reducer->flights[1]);
    optimizer->space = reducer->space;
    optimizer->plan = &reducer->list.plan;
    optimizer->asynchronous = reducer->settings.config.async_updates;
    optimizer->shard_only = reducer->settings.config.shard_only;
    return GSYNC_OK;
}

static gsync_status set_up(gsync_optimizer *optimizer, const gsync_optimizer_backend *backend,
                           const gsync_optimizer_config *config) {
    TRY(read_config(config, &optimizer->config));
    TRY(backend_read(backend, &optimizer->backend));
    optimizer->plan = &optimizer->own_plan;
    if (optimizer->backend.reducer) TRY(claim_reducer(optimizer, optimizer->backend.reducer));
    else TRY(space_create_host(&(struct space_needs){0}, &optimizer->space));
    struct report total;
    TRY(meet(optimizer, &total));
    optimizer->step = total.step;
    optimizer->owes = total.owes;
    return GSYNC_OK;
}

gsync_status gsync_optimizer_create(const gsync_optimizer_backend *backend,
                                    const gsync_optimizer_config *config, gsync_optimizer **optimizer) {
    if (!optimizer) return FAIL(GSYNC_ERR_ARGUMENT, "the optimizer to set is NULL");
    gsync_optimizer *created = calloc(1, sizeof *created);
    if (!created) return FAIL_MEMORY("an optimizer");
    created->process = process_token();
    pthread_mutex_init(&created->mutex, NULL);
    gsync_status status = set_up(created, backend, config);
    if (status == GSYNC_OK) *optimizer = created;
    else gsync_optimizer_destroy(created);
    return status;
}

static void release_slabs(gsync_optimizer *optimizer) {
    for (int part = 0; part < PARTS; part++) slab_release(optimizer->space, &optimizer->sums[part].slab);
    slab_release(optimizer->space, &optimizer->result);
}

static void leave_space(gsync_optimizer *optimizer) {
    gsync_reducer *reducer = optimizer->backend.reducer;
    sync_abandon(optimizer);
    release_slabs(optimizer);
    if (reducer) reducer_forget(reducer);
    else optimizer->space->calls->destroy(optimizer->space);
}

void gsync_optimizer_destroy(gsync_optimizer *optimizer) {
    if (!optimizer || optimizer->process != process_token()) return;
    if (optimizer->space) leave_space(optimizer);
    plan_release(&optimizer->own_plan);
    free(optimizer->reports);
    pthread_mutex_destroy(&optimizer->mutex);
    free(optimizer);
}

gsync_status gsync_optimizer_get_config(const gsync_optimizer *optimizer, gsync_optimizer_config *config) {
    if (!optimizer) return FAIL(GSYNC_ERR_ARGUMENT, "the optimizer is NULL");
    return sized_write("gsync_optimizer_config", &optimizer->config, sizeof optimizer->config, config);
}

static gsync_status move(gsync_optimizer *optimizer, gsync_group *group, bool *committed) {
    gsync_reducer *reducer = optimizer->backend.reducer;
    if (!reducer != !group)
        return FAIL(GSYNC_ERR_ARGUMENT,
                    group ? "a backend without a reducer takes no group" : "the group is NULL");
    sync_land(optimizer);
    if (reducer) TRY(reducer_move(reducer, group));
    struct report total;
    TRY(meet(optimizer, &total));
    if (total.step == optimizer->step + 1 && optimizer->stage == STAGE_PREPARED) {
        /* The reducer has already caught up with the ranks that counted this step. */
        uint64_t reducer_step = reducer ? reducer->step : 0;
        sync_commit(optimizer);
        if (reducer) reducer_set_step(reducer, reducer_step);
    } else if (total.step != optimizer->step) {
        return FAIL(GSYNC_ERR_MISMATCH, "this optimizer is at step %" PRIu64 ", but another at step %" PRIu64,
                    optimizer->step, total.step);
    } else if (optimizer->stage != STAGE_COMMITTED) {
        sync_abandon(optimizer);
    }
    if (committed) *committed = optimizer->stage == STAGE_COMMITTED;
    return GSYNC_OK;
}

gsync_status gsync_optimizer_move(gsync_optimizer *optimizer, gsync_group *group, bool *committed) {
    LOCKED(optimizer, move(optimizer, group, committed));
}

gsync_status optimizer_prepare_plan(gsync_optimizer *optimizer, size_t tensors) {
    if (optimizer->backend.reducer || optimizer->plan->bound) return GSYNC_OK;
    if (tensors > TENSORS_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "%zu tensors: the limit is %d", tensors, TENSORS_MAX);
    plan_release(optimizer->plan);
    return plan_init(optimizer->plan, &(struct plan_limits){tensors, ELEMENTS_MAX, PLAIN_BUCKET_BYTES, 0});
}

gsync_status optimizer_reserve(gsync_optimizer *optimizer, bool was_bound) {
    struct slab *slabs[] = {&optimizer->result, &optimizer->sums[PART_ACCUMULATED].slab,
                            &optimizer->sums[PART_IN_FLIGHT].slab};
    optimizer->space->slab_bytes = optimizer->plan->slab_bytes;
    gsync_status status = GSYNC_OK;
    for (int i = 0; status == GSYNC_OK && i < 2 + optimizer->asynchronous; i++)
        status = slab_reserve(optimizer->space, optimizer->plan->slab_bytes, slabs[i]);
    if (status == GSYNC_OK || was_bound) return status;
    release_slabs(optimizer);
    optimizer->plan->bound = false;
    return status;
}

gsync_status optimizer_adopt(gsync_optimizer *optimizer, const gsync_tensor *tensors, size_t count) {
    bool was_bound = optimizer->plan->bound;
    TRY(optimizer_prepare_plan(optimizer, count));
    TRY(plan_adopt_tensors(optimizer->plan, optimizer->space, tensors, count, TYPES_WIDENED));
    return optimizer_reserve(optimizer, was_bound);
}

static int devices_with_data(const gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count) {
    uint64_t devices = 0;
    for (size_t i = 0; i < count; i++)
        if (gradients[i].data) devices |= UINT64_C(1) << (i / optimizer->plan->slot_count);
    return devices ? __builtin_popcountll(devices) : 1;
}

/* The first micro-batch overwrites the sums, which saves clearing them. */
static gsync_status add_gradients(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count,
                                  double weight) {
    const struct plan *plan = optimizer->plan;
    struct space *space = optimizer->space;
    struct sums *sums = &optimizer->sums[PART_ACCUMULATED];
    struct vector_step step = {weight / devices_with_data(optimizer, gradients, count), 1, sums->filled};
    for (size_t i = 0; i < count; i++) {
        size_t slot = i % plan->slot_count;
        int device = (int)(i / plan->slot_count);
        const struct shape *shape = &plan->slots[slot].shape;
        gsync_memory place = plan_place(plan, slot, sums->slab.on[device]);
        struct view view;
        TRY(plan_view(plan, space, &gradients[i], i, TYPES_WIDENED, &view));
        if (view.memory.handle)
            TRY(space->calls->move(space, device, LANE_CALLER, vector_of(place, shape->dtype, 0),
                                   view_vector(&view, 0), shape->count, step));
        else if (!sums->filled && shape->count)
            TRY(space->calls->zero(space, device, LANE_CALLER, place, shape_bytes(shape)));
    }
    sums->filled = true;
    return GSYNC_OK;
}

static gsync_status accumulate(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count,
                               double weight) {
    if (weight != 0 && !(weight >= LEAST_WEIGHT && weight <= MOST_WEIGHT))
        return FAIL(GSYNC_ERR_ARGUMENT, "the weight is %g: expected 0, or %g to %g", weight, LEAST_WEIGHT,
                    MOST_WEIGHT);
    if (optimizer->stage == STAGE_PREPARED)
        return FAIL(GSYNC_ERR_STATE, "the sync that failed may have committed on another rank: call "
                                     "gsync_optimizer_move, or repeat the sync, before accumulating more");
    TRY(optimizer_adopt(optimizer, gradients, count));
    if (weight > 0) TRY(add_gradients(optimizer, gradients, count, weight));
    optimizer->sums[PART_ACCUMULATED].tally.weight += weight;
    optimizer->sums[PART_ACCUMULATED].tally.micro_batches++;
    return GSYNC_OK;
}

gsync_status gsync_optimizer_accumulate_weighted(gsync_optimizer *optimizer, const gsync_tensor *gradients,
                                                 size_t count, double weight) {
    LOCKED(optimizer, accumulate(optimizer, gradients, count, weight));
}

gsync_status gsync_optimizer_accumulate(gsync_optimizer *optimizer, const gsync_tensor *gradients,
                                        size_t count) {
    return gsync_optimizer_accumulate_weighted(optimizer, gradients, count, 1);
}

bool gsync_optimizer_should_sync(gsync_optimizer *optimizer) {
    if (!optimizer) return false;
    pthread_mutex_lock(&optimizer->mutex);
    uint64_t micro_batches = optimizer->sums[PART_ACCUMULATED].tally.micro_batches;
    pthread_mutex_unlock(&optimizer->mutex);
    return micro_batches >= (uint64_t)optimizer->config.accumulation_steps;
}
