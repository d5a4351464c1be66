/* A sync, stage by stage. With asynchronous updates it is the previous step that is reduced and returned, and
 * the commit is what turns the accumulated sums into the next step in flight. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/sized.h"
#include "base/types.h"
#include "optimizer/optimizer.h"
#include "reducer/backend/host_vector.h"

static struct sums *source_of(gsync_optimizer *optimizer) {
    return &optimizer->sums[optimizer->asynchronous ? PART_IN_FLIGHT : PART_ACCUMULATED];
}

static bool has_source(const gsync_optimizer *optimizer) {
    return !optimizer->asynchronous || optimizer->owes;
}

static gsync_status zero_slab(gsync_optimizer *optimizer, const struct slab *slab) {
    return slab_zero(optimizer->space, slab, optimizer->plan->slab_bytes);
}

static gsync_status compare_plans(gsync_optimizer *optimizer) {
    if (optimizer->plan_compared) return GSYNC_OK;
    struct report total = {.digest = optimizer->plan->digest};
    TRY(backend_total(optimizer, &total));
    if (total.differs)
        return agree_explain(&optimizer->channel,
                             &(struct facts){"the optimizers' tensors", plan_fact, optimizer->plan});
    optimizer->plan_compared = true;
    return GSYNC_OK;
}

static bool compresses(const gsync_optimizer *optimizer) {
    return optimizer->backend.reducer && reducer_compresses(optimizer->backend.reducer);
}

/* A residual outlives its step, and the next may weigh far less, so what is compressed is the share of the
 * mean. */
static gsync_status divide_beforehand(gsync_optimizer *optimizer, const struct sums *source) {
    struct report total = {.reduced = source->tally};
    TRY(backend_total(optimizer, &total));
    struct vector_step step = {1, total.reduced.weight > 0 ? total.reduced.weight : 1, false};
    struct space *space = optimizer->space;
    for (int device = 0; device < space->devices; device++)
        for (size_t i = 0; i < optimizer->plan->bucket_count; i++) {
            const struct bucket *bucket = &optimizer->plan->buckets[i];
            struct vector to =
                vector_of(memory_at(optimizer->result.on[device], bucket->offset), bucket->dtype, 0);
            struct vector from =
                vector_of(memory_at(source->slab.on[device], bucket->offset), bucket->dtype, 0);
            if (bucket->count)
                TRY(space->calls->move(space, device, LANE_CALLER, to, from, bucket->count, step));
        }
    return GSYNC_OK;
}

static double divisor_of(const gsync_optimizer *optimizer, double weight) {
    return compresses(optimizer) ? 1 : weight;
}

static gsync_status start_pass(gsync_optimizer *optimizer, enum pass_start start) {
    gsync_reducer *reducer = optimizer->backend.reducer;
    struct sums *source = source_of(optimizer);
    if (!source->filled) TRY(reducer_fail_all(reducer, zero_slab(optimizer, &source->slab)));
    if (compresses(optimizer)) TRY(reducer_fail_all(reducer, divide_beforehand(optimizer, source)));
    const struct slab *from = compresses(optimizer) ? &optimizer->result : &source->slab;
    TRY(pass_start(reducer, &(struct pass){&reducer->list, from, &optimizer->result, .sum = true}, start));
    optimizer->stage = STAGE_REDUCING;
    return GSYNC_OK;
}

static gsync_status finish_pass(gsync_optimizer *optimizer) {
    gsync_status status = pass_finish(optimizer->backend.reducer);
    optimizer->stage = status == GSYNC_OK ? STAGE_REDUCED : STAGE_IDLE;
    return status;
}

static gsync_status reduce_by_table(gsync_optimizer *optimizer) {
    const struct plan *plan = optimizer->plan;
    const struct sums *source = source_of(optimizer);
    char *result = host_address(optimizer->result.on[0]);
    if (source->filled) memcpy(result, host_address(source->slab.on[0]), plan->slab_bytes);
    else memset(result, 0, plan->slab_bytes);
    for (size_t i = 0; i < plan->bucket_count; i++) {
        const struct bucket *bucket = &plan->buckets[i];
        if (bucket->count)
            TRY(backend_allreduce(optimizer, result + bucket->offset, bucket->count, bucket->dtype));
    }
    return GSYNC_OK;
}

static gsync_status reduce(gsync_optimizer *optimizer) {
    if (!optimizer->backend.reducer) return reduce_by_table(optimizer);
    if (optimizer->stage == STAGE_IDLE) TRY(start_pass(optimizer, PASS_NOW));
    return optimizer->stage == STAGE_REDUCING ? finish_pass(optimizer) : GSYNC_OK;
}

static gsync_status add_squares(gsync_optimizer *optimizer, gsync_memory array, size_t count,
                                gsync_dtype dtype, struct squares *squares) {
    struct range share = shard_of(count, optimizer->channel.rank, optimizer->channel.ranks);
    return squares_measure(optimizer->space, vector_of(array, dtype, share.start), share.count, squares);
}

/* Each rank measures a share. Shares of tensors give a norm whose bits do not depend on the buckets; but
 * shards are shares of buckets, and on a device each sum is a wait. */
static gsync_status measure_share(gsync_optimizer *optimizer, struct squares *squares) {
    const struct plan *plan = optimizer->plan;
    gsync_memory result = optimizer->result.on[0];
    bool by_tensor = optimizer->space->is_host && !optimizer->shard_only;
    for (size_t i = 0; by_tensor && i < plan->slot_count; i++) {
        const struct shape *shape = &plan->slots[i].shape;
        TRY(add_squares(optimizer, plan_place(plan, i, result), shape->count, shape->dtype, squares));
    }
    for (size_t i = 0; !by_tensor && i < plan->bucket_count; i++) {
        const struct bucket *bucket = &plan->buckets[i];
        TRY(add_squares(optimizer, memory_at(result, bucket->offset), bucket->count, bucket->dtype, squares));
    }
    return GSYNC_OK;
}

static bool call_fact(const void *context, size_t index, char text[AGREE_RECORD_MAX]) {
    const gsync_optimizer *optimizer = context;
    if (index == 0)
        snprintf(text, AGREE_RECORD_MAX, "a %s at step %" PRIu64,
                 optimizer->outcome.drains ? "drain" : "sync", optimizer->step + 1);
    return index == 0;
}

static void conclude(gsync_optimizer *optimizer, const struct report *total) {
    gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
    result.step = optimizer->step + 1;
    result.micro_batches = total->reduced.micro_batches;
    result.weight = total->reduced.weight;
    result.norm = result.weight > 0 ? squares_root(total->squares, divisor_of(optimizer, result.weight)) : 0;
    result.non_finite = !isfinite(result.norm);
    result.clipped =
        !result.non_finite && optimizer->config.clip_norm > 0 && result.norm > optimizer->config.clip_norm;
    optimizer->outcome.result = result;
    optimizer->outcome.rank = optimizer->channel.rank;
    optimizer->outcome.ranks = optimizer->channel.ranks;
}

/* From the reduced sums to the gradients that the caller gets. */
static struct vector_step final_step(const gsync_optimizer *optimizer) {
    const gsync_sync_result *result = &optimizer->outcome.result;
    return (struct vector_step){result->clipped ? optimizer->config.clip_norm / result->norm : 1,
                                result->weight > 0 ? divisor_of(optimizer, result->weight) : 1, false};
}

static struct range range_to_return(const gsync_optimizer *optimizer, size_t slot) {
    if (!optimizer->shard_only) return (struct range){0, optimizer->plan->slots[slot].shape.count};
    return plan_shard(optimizer->plan, slot, optimizer->outcome.rank, optimizer->outcome.ranks);
}

static gsync_status try_as(gsync_optimizer *optimizer, size_t slot, gsync_dtype dtype, bool *fits) {
    enum { CHUNK = 8192 };
    float sums[CHUNK];
    uint16_t rounded[CHUNK];
    struct vector to = vector_of((gsync_memory){rounded, 0}, dtype, 0);
    gsync_memory place = plan_place(optimizer->plan, slot, optimizer->result.on[0]);
    struct range range = range_to_return(optimizer, slot);
    for (size_t done = 0; *fits && done < range.count; done += CHUNK) {
        size_t count = min_size(CHUNK, range.count - done);
        TRY(optimizer->space->calls->read(optimizer->space, 0, sums,
                                          memory_at(place, (range.start + done) * sizeof *sums),
                                          count * sizeof *sums));
        host_move(to, vector_of((gsync_memory){sums, 0}, GSYNC_F32, 0), count, final_step(optimizer));
        *fits = host_is_finite(to, count);
    }
    return GSYNC_OK;
}

/* A finite mean may yet overflow a 16-bit tensor, though only if its norm does. */
static gsync_status check_narrowing(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count) {
    const double LARGEST_F16 = 65504, LARGEST_BF16 = 0x1.fep127;
    gsync_sync_result *result = &optimizer->outcome.result;
    double norm = result->norm * final_step(optimizer).factor;
    if (result->non_finite || norm <= LARGEST_F16) return GSYNC_OK;
    bool fits = true;
    for (size_t i = 0; i < count; i++) {
        gsync_dtype dtype = gradients[i].dtype.code == kDLBfloat ? GSYNC_BF16 : GSYNC_F16;
        if (gradients[i].data && gradients[i].dtype.bits == 16 && (dtype == GSYNC_F16 || norm > LARGEST_BF16))
            TRY(try_as(optimizer, i % optimizer->plan->slot_count, dtype, &fits));
    }
    struct report total = {.squares.plain = !fits};
    TRY(backend_total(optimizer, &total));
    result->non_finite = total.squares.plain > 0;
    return GSYNC_OK;
}

static gsync_status prepare(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count,
                            bool drains) {
    gsync_reducer *reducer = optimizer->backend.reducer;
    struct report total = {.digest = 2 * optimizer->step + drains,
                           .next_weight = optimizer->sums[PART_ACCUMULATED].tally.weight};
    optimizer->outcome.drains = drains;
    TRY(compare_plans(optimizer));
    if (has_source(optimizer)) {
        TRY(reduce(optimizer));
        total.reduced = source_of(optimizer)->tally;
        gsync_status status = measure_share(optimizer, &total.squares);
        TRY(reducer ? reducer_fail_all(reducer, status) : status);
    }
    TRY(backend_total(optimizer, &total));
    if (total.differs)
        return agree_explain(&optimizer->channel,
                             &(struct facts){"the optimizers' calls", call_fact, optimizer});
    if (!drains && total.next_weight == 0)
        return FAIL(GSYNC_ERR_STATE, "there is nothing to sync: no rank has accumulated any weight");
    conclude(optimizer, &total);
    TRY(check_narrowing(optimizer, gradients, count));
    optimizer->stage = STAGE_PREPARED;
    return GSYNC_OK;
}

void sync_land(gsync_optimizer *optimizer) {
    if (optimizer->stage == STAGE_REDUCING && finish_pass(optimizer) != GSYNC_OK) sync_abandon(optimizer);
}

void sync_abandon(gsync_optimizer *optimizer) {
    if (optimizer->stage == STAGE_REDUCING) finish_pass(optimizer);
    if (optimizer->backend.reducer) pass_settle(optimizer->backend.reducer, false, false);
    optimizer->stage = STAGE_IDLE;
}

void sync_commit(gsync_optimizer *optimizer) {
    const gsync_sync_result *result = &optimizer->outcome.result;
    if (optimizer->backend.reducer && has_source(optimizer))
        pass_settle(optimizer->backend.reducer, result->weight > 0 && !result->non_finite, true);
    struct sums *source = source_of(optimizer), spent = {.slab = source->slab};
    *source = spent;
    optimizer->owes = optimizer->asynchronous && !optimizer->outcome.drains;
    if (optimizer->owes) {
        *source = optimizer->sums[PART_ACCUMULATED];
        optimizer->sums[PART_ACCUMULATED] = spent;
    }
    optimizer->step++;
    optimizer->stage = STAGE_COMMITTED;
}

static gsync_status write_out(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count) {
    const struct plan *plan = optimizer->plan;
    struct space *space = optimizer->space;
    struct vector_step step = final_step(optimizer);
    if (optimizer->outcome.result.weight == 0) TRY(zero_slab(optimizer, &optimizer->result));
    for (size_t i = 0; i < count; i++) {
        size_t slot = i % plan->slot_count;
        int device = (int)(i / plan->slot_count);
        const struct shape *shape = &plan->slots[slot].shape;
        struct range range = range_to_return(optimizer, slot);
        struct view view;
        TRY(plan_view(plan, space, &gradients[i], i, TYPES_WIDENED, &view));
        struct vector sum =
            vector_of(plan_place(plan, slot, optimizer->result.on[device]), shape->dtype, range.start);
        if (view.memory.handle && range.count)
            TRY(space->calls->move(space, device, LANE_CALLER, view_vector(&view, range.start), sum,
                                   range.count, step));
    }
    return GSYNC_OK;
}

static gsync_status run_to_commit(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count,
                                  bool drains) {
    if (optimizer->stage != STAGE_PREPARED) {
        if (drains && !optimizer->owes) return FAIL(GSYNC_ERR_STATE, "there is no step in flight to drain");
        gsync_status status = prepare(optimizer, gradients, count, drains);
        if (status != GSYNC_OK) sync_abandon(optimizer);
        TRY(status);
    }
    TRY(backend_barrier(optimizer));
    sync_commit(optimizer);
    return GSYNC_OK;
}

static gsync_status run_sync(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count,
                             bool drains, gsync_sync_result *result) {
    /* A struct that cannot be filled in must be refused before the step commits. */
    gsync_sync_result empty = GSYNC_INIT(gsync_sync_result);
    if (result) TRY(sized_write("gsync_sync_result", &empty, sizeof empty, result));
    gsync_reducer *reducer = optimizer->backend.reducer;
    gsync_status status = optimizer_adopt(optimizer, gradients, count);
    TRY(reducer ? reducer_fail_unless_refused(reducer, status) : status);
    if (optimizer->stage != STAGE_COMMITTED) TRY(run_to_commit(optimizer, gradients, count, drains));
    TRY(write_out(optimizer, gradients, count));
    optimizer->stage = STAGE_IDLE;
    /* Just after a move, the step in flight starts with the next sync, as it does on the ranks that were
     * ahead. This step has committed, so a failure to start the next one is for that one to report. */
    if (optimizer->owes && optimizer->plan_compared) start_pass(optimizer, PASS_IN_BACKGROUND);
    return result ? sized_write("gsync_sync_result", &optimizer->outcome.result, sizeof empty, result)
                  : GSYNC_OK;
}

gsync_status gsync_optimizer_sync(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count,
                                  gsync_sync_result *result) {
    LOCKED(optimizer, run_sync(optimizer, gradients, count, false, result));
}

gsync_status gsync_optimizer_drain(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count,
                                   gsync_sync_result *result) {
    LOCKED(optimizer, run_sync(optimizer, gradients, count, true, result));
}
