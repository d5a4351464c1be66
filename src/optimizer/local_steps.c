#include "optimizer/local_steps.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "optimizer/optimizer.h"

gsync_status local_read_config(gsync_optimizer_config *config) {
    if (config->local_steps < 0)
        return FAIL(GSYNC_ERR_ARGUMENT, "local_steps is %d: expected 0 or more", config->local_steps);
    if (config->local_steps == 0) {
        bool unused = !config->fragments && config->outer_rate == 0 && config->outer_momentum == 0 &&
                      !config->keeps_pace && config->local_residual == 0;
        return unused ? GSYNC_OK
                      : FAIL(GSYNC_ERR_ARGUMENT, "fragments, outer_rate, outer_momentum, keeps_pace and "
                                                 "local_residual need local_steps");
    }
    if (config->micro_batches) return FAIL(GSYNC_ERR_ARGUMENT, "local_steps does not go with micro_batches");
    if (config->fragments == 0) config->fragments = 1;
    if (config->outer_rate == 0) config->outer_rate = 1;
    if (config->fragments < 0 || config->fragments > FRAGMENTS_MAX || config->local_steps % config->fragments)
        return FAIL(GSYNC_ERR_ARGUMENT, "fragments is %d: expected a divisor of local_steps (%d), up to %d",
                    config->fragments, config->local_steps, FRAGMENTS_MAX);
    if (!(config->outer_rate > 0 && isfinite(config->outer_rate)))
        return FAIL(GSYNC_ERR_ARGUMENT, "outer_rate is %g: expected a positive number", config->outer_rate);
    if (!(config->outer_momentum >= 0 && config->outer_momentum < 1))
        return FAIL(GSYNC_ERR_ARGUMENT, "outer_momentum is %g: expected 0 or more, and less than 1",
                    config->outer_momentum);
    if (!(config->local_residual >= 0 && config->local_residual <= 1))
        return FAIL(GSYNC_ERR_ARGUMENT, "local_residual is %g: expected 0 to 1", config->local_residual);
    return GSYNC_OK;
}

gsync_status local_create(gsync_optimizer *optimizer) {
    if (!optimizer->backend.reducer || optimizer->shard_only || optimizer->memory->devices > 1)
        return FAIL(GSYNC_ERR_ARGUMENT,
                    "local steps need a backend with a reducer, which has one device and no shard_only");
    optimizer->local = calloc(1, sizeof *optimizer->local);
    if (!optimizer->local) return reducer_fail_group(optimizer->backend.reducer, FAIL_MEMORY("an optimizer"));
    local_start_round(optimizer);
    return GSYNC_OK;
}

gsync_status local_reserve(gsync_optimizer *optimizer) {
    struct outer_state *outer = &optimizer->local->outer;
    TRY(flat_buffer_reserve(optimizer->memory, optimizer->layout->flat_bytes, &outer->weights));
    if (optimizer->config.outer_momentum == 0) return GSYNC_OK;
    return flat_buffer_reserve(optimizer->memory, optimizer->layout->flat_bytes, &outer->momentum);
}

void local_destroy(gsync_optimizer *optimizer) {
    if (!optimizer->local) return;
    flat_buffer_release(optimizer->memory, &optimizer->local->outer.weights);
    flat_buffer_release(optimizer->memory, &optimizer->local->outer.momentum);
    free(optimizer->local);
}

static uint64_t speed_of(const struct local_steps *local) {
    return local->meter.pace ? ~local->meter.pace : 0;
}

/* A rank that keeps pace takes the steps that fit in the time of the fastest rank's, and at least one. Equal
 * ranks measure different paces, and would lose steps to that noise, so one that is nearly as fast takes all.
 */
void local_start_round(gsync_optimizer *optimizer) {
    static const double NEARLY_AS_FAST = 0.75;
    struct local_steps *local = optimizer->local;
    local->quota = optimizer->config.local_steps / optimizer->config.fragments;
    if (optimizer->config.keeps_pace && local->meter.pace && local->highest_speed > speed_of(local)) {
        double share = (double)~local->highest_speed / (double)local->meter.pace;
        if (share < NEARLY_AS_FAST) local->quota = (int)fmax(1, round(local->quota * share));
    }
    local->timed_steps = 0;
    local->started_ns = clock_ns();
}

int local_steps_left(const gsync_optimizer *optimizer) {
    const struct local_steps *local = optimizer->local;
    if (optimizer->state == SYNC_COMMITTED && !optimizer->swap_is_due) return 0;
    return local->outer.counters.steps < (uint64_t)local->quota
               ? local->quota - (int)local->outer.counters.steps
               : 0;
}

static gsync_status check_local(const gsync_optimizer *optimizer, bool needs_weights) {
    if (!optimizer->local)
        return FAIL(GSYNC_ERR_STATE, "this optimizer syncs gradients: set local_steps in its config");
    if (optimizer->local->outer.begun || !needs_weights) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE, "there are no shared weights yet: call gsync_optimizer_begin_local_steps");
}

static gsync_status check_parameters(const gsync_optimizer *optimizer, const gsync_tensor *parameters) {
    for (size_t i = 0; i < optimizer->layout->tensor_count; i++)
        if (!parameters[i].data && optimizer->layout->tensors[i].shape.count)
            return FAIL(GSYNC_ERR_ARGUMENT, "the data of parameter %zu is NULL", i);
    return GSYNC_OK;
}

/* Applies `step` from a fragment of `buffer` to the parameters, or with `packs` from the parameters to it. */
static gsync_status move_fragment(gsync_optimizer *optimizer, const gsync_tensor *parameters,
                                  const struct flat_buffer *buffer, const struct range *fragment, bool packs,
                                  struct vector_step step) {
    const struct bucket_layout *layout = optimizer->layout;
    for (size_t i = 0; i < layout->tensor_count; i++) {
        struct range range = layout_tensor_fragment(layout, i, fragment);
        struct tensor_view view;
        TRY(layout_view(layout, optimizer->memory, &parameters[i], i, TYPES_WIDENED, &view));
        struct vector own = view_vector(&view, range.start),
                      packed = vector_of(layout_address(layout, i, buffer->on[0]),
                                         layout->tensors[i].shape.dtype, range.start);
        TRY(backend_move(optimizer->memory, 0, STREAM_CALLER, packs ? packed : own, packs ? own : packed,
                         range.count, step));
    }
    return GSYNC_OK;
}

/* Applies `step` from one buffer to another, over the fragment that is being reduced. */
static gsync_status move_between(gsync_optimizer *optimizer, const struct flat_buffer *to,
                                 const struct flat_buffer *from, struct vector_step step) {
    return flat_buffer_move(optimizer->memory, optimizer->layout, STREAM_CALLER, to, from,
                            &optimizer->local->outer.counters.reduced, step);
}

static struct vector_step times(double factor) { return (struct vector_step){factor, 1, .add = false}; }
static struct vector_step plus(double factor) { return (struct vector_step){factor, 1, .add = true}; }

static gsync_status digest_weights(gsync_optimizer *optimizer, uint64_t *digest) {
    enum { CHUNK_BYTES = 64 << 10 };
    char chunk[CHUNK_BYTES];
    const struct bucket_layout *layout = optimizer->layout;
    for (size_t i = 0; i < layout->tensor_count; i++) {
        gsync_memory tensor = layout_address(layout, i, optimizer->local->outer.weights.on[0]);
        for (size_t done = 0, bytes = shape_bytes(&layout->tensors[i].shape); done < bytes;
             done += CHUNK_BYTES) {
            size_t part = min_size(CHUNK_BYTES, bytes - done);
            TRY(backend_read(optimizer->memory, 0, STREAM_CALLER, chunk, memory_at(tensor, done), part));
            *digest = hash_bytes(chunk, part, *digest);
        }
    }
    return GSYNC_OK;
}

static gsync_status refuse_before_repeat(void) {
    return FAIL(GSYNC_ERR_STATE, "a committed outer step has not been returned yet: repeat it first");
}

static gsync_status begin(gsync_optimizer *optimizer, const gsync_tensor *parameters, size_t count) {
    TRY(check_local(optimizer, false));
    if (optimizer->state == SYNC_COMMITTED) return refuse_before_repeat();
    TRY(optimizer_adopt(optimizer, parameters, count));
    TRY(check_parameters(optimizer, parameters));
    struct outer_state *outer = &optimizer->local->outer;
    TRY(move_fragment(optimizer, parameters, &outer->weights, NULL, !outer->begun, VECTOR_COPY));
    if (!outer->begun) {
        outer->counters = (struct outer_counters){.has_momentum = outer->momentum.bytes != 0};
        if (outer->momentum.bytes)
            TRY(flat_buffer_zero(optimizer->memory, &outer->momentum, optimizer->layout->flat_bytes));
        TRY(digest_weights(optimizer, &outer->counters.first_weights));
    }
    outer->begun = true;
    outer->counters.set_back = optimizer->buffers.pending;
    outer->counters.steps = 0;
    memset(outer->counters.weights, 0, sizeof outer->counters.weights);
    local_start_round(optimizer);
    return GSYNC_OK;
}

gsync_status gsync_optimizer_begin_local_steps(gsync_optimizer *optimizer, const gsync_tensor *parameters,
                                               size_t count) {
    LOCKED(optimizer, begin(optimizer, parameters, count));
}

static gsync_status copy_outer_state(gsync_optimizer *optimizer, const gsync_tensor *weights,
                                     const gsync_tensor *momentum, size_t count, bool sets) {
    TRY(check_local(optimizer, true));
    struct outer_state *outer = &optimizer->local->outer;
    const gsync_tensor *lists[] = {weights, outer->momentum.bytes ? momentum : NULL};
    const struct flat_buffer *buffers[] = {&outer->weights, &outer->momentum};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        if (lists[i]) TRY(optimizer_adopt(optimizer, lists[i], count));
        if (lists[i]) TRY(check_parameters(optimizer, lists[i]));
    }
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (lists[i]) TRY(move_fragment(optimizer, lists[i], buffers[i], NULL, sets, VECTOR_COPY));
    return GSYNC_OK;
}

gsync_status gsync_optimizer_get_outer_state(gsync_optimizer *optimizer, const gsync_tensor *weights,
                                             const gsync_tensor *momentum, size_t count) {
    LOCKED(optimizer, copy_outer_state(optimizer, weights, momentum, count, false));
}

gsync_status gsync_optimizer_set_outer_state(gsync_optimizer *optimizer, const gsync_tensor *weights,
                                             const gsync_tensor *momentum, size_t count) {
    LOCKED(optimizer, copy_outer_state(optimizer, weights, momentum, count, true));
}

static gsync_status count_step(gsync_optimizer *optimizer, double weight) {
    TRY(check_local(optimizer, true));
    TRY(accumulate_check(optimizer, weight));
    if (optimizer->state == SYNC_COMMITTED && !optimizer->asynchronous) return refuse_before_repeat();
    struct local_steps *local = optimizer->local;
    outcome_note_accumulation(&optimizer->outcome);
    for (int i = 0; i < optimizer->config.fragments; i++) local->outer.counters.weights[i] += weight;
    local->outer.counters.steps++;
    local->timed_steps++;
    local->stepped_ns = clock_ns();
    return GSYNC_OK;
}

gsync_status gsync_optimizer_local_step(gsync_optimizer *optimizer, double weight) {
    LOCKED(optimizer, count_step(optimizer, weight));
}

static gsync_status get_steps_left(const gsync_optimizer *optimizer, int *left) {
    TRY(check_local(optimizer, false));
    if (!left) return FAIL(GSYNC_ERR_ARGUMENT, "the count to set is NULL");
    *left = local_steps_left(optimizer);
    return GSYNC_OK;
}

gsync_status gsync_optimizer_get_steps_left(gsync_optimizer *optimizer, int *left) {
    LOCKED(optimizer, get_steps_left(optimizer, left));
}

/* A loaded state may have had more fragments. */
static int fragment_at(const gsync_optimizer *optimizer, int offset) {
    int fragments = optimizer->config.fragments;
    return ((int)optimizer->local->outer.counters.fragment + fragments + offset) % fragments;
}

static struct range next_fragment(const gsync_optimizer *optimizer) {
    size_t count = optimizer->layout->count;
    return optimizer->prepared.ends ? (struct range){0, count}
                                    : shard_of(count, fragment_at(optimizer, 0), optimizer->config.fragments);
}

/* The last outer step sends all fragments with the weight of the one that has waited longest. */
double local_next_weight(const gsync_optimizer *optimizer) {
    return optimizer->local->outer.counters.weights[fragment_at(optimizer, 0)];
}

static gsync_status collect_change(gsync_optimizer *optimizer, const gsync_tensor *parameters,
                                   double weight) {
    struct outer_state *outer = &optimizer->local->outer;
    struct gradient_buffer *change = reduction_input(optimizer);
    change->totals = (struct batch_totals){weight, outer->counters.steps};
    change->filled = weight > 0;
    if (!change->filled) return GSYNC_OK;
    TRY(move_between(optimizer, &change->buffer, &outer->weights, VECTOR_COPY));
    TRY(move_fragment(optimizer, parameters, &change->buffer, &outer->counters.reduced, true, plus(-1)));
    return move_between(optimizer, &change->buffer, &change->buffer, times(weight));
}

gsync_status local_collect(gsync_optimizer *optimizer, const gsync_tensor *parameters) {
    optimizer->local->outer.counters.reduced = next_fragment(optimizer);
    return reducer_fail_group(optimizer->backend.reducer,
                              collect_change(optimizer, parameters, local_next_weight(optimizer)));
}

static bool updates(const gsync_optimizer *optimizer) {
    return optimizer->prepared.result.weight > 0 && !optimizer->prepared.result.non_finite;
}

/* With overlap, this leaves in the result what the parameters must gain. */
static gsync_status update_weights(gsync_optimizer *optimizer) {
    struct outer_state *outer = &optimizer->local->outer;
    const struct flat_buffer *result = &optimizer->result;
    const struct gradient_buffer *sent = reduction_input(optimizer);
    double momentum = optimizer->config.outer_momentum;
    TRY(move_between(optimizer, result, result, mean_scaling(optimizer)));
    if (momentum > 0) {
        TRY(move_between(optimizer, &outer->momentum, &outer->momentum, times(momentum)));
        TRY(move_between(optimizer, &outer->momentum, result, plus(1)));
        TRY(move_between(optimizer, result, &outer->momentum, plus(momentum)));
    }
    TRY(move_between(optimizer, result, result, times(-optimizer->config.outer_rate)));
    TRY(move_between(optimizer, &outer->weights, result, plus(1)));
    if (!optimizer->asynchronous || !sent->filled || outer->counters.set_back) return GSYNC_OK;
    return move_between(optimizer, result, &sent->buffer,
                        (struct vector_step){1, sent->totals.weight, .add = true});
}

void local_commit(gsync_optimizer *optimizer) {
    struct outer_counters *counters = &optimizer->local->outer.counters;
    if (updates(optimizer)) reducer_fail_group(optimizer->backend.reducer, update_weights(optimizer));
    optimizer->local->applied = counters->reduced;
    optimizer->local->weight_share =
        updates(optimizer) ? reduction_input(optimizer)->totals.weight / optimizer->prepared.result.weight
                           : 0;
    counters->set_back = false;
    counters->ending = optimizer->asynchronous && optimizer->prepared.ends;
    if (optimizer->prepared.drains) return;
    counters->reduced = next_fragment(optimizer);
    counters->fragment = (uint64_t)fragment_at(optimizer, 1);
}

/* The residual is in units of the mean, and so is a change times the rank's share of the weight. A rank with
 * less than an even share moves less, since its residual may come from rounds in which it weighed far more.
 */
static gsync_status move_residual_to_parameters(gsync_optimizer *optimizer, const gsync_tensor *parameters) {
    const struct local_steps *local = optimizer->local;
    const struct bucket_layout *layout = optimizer->layout;
    struct memory_backend *memory = optimizer->memory;
    double moved =
        optimizer->config.local_residual * fmin(1, local->weight_share * optimizer->prepared.ranks);
    if (!memory->residual || moved == 0) return GSYNC_OK;
    for (size_t i = 0; i < layout->tensor_count; i++) {
        struct range range = layout_tensor_fragment(layout, i, &local->applied);
        if (range.count == 0 || layout->buckets[layout->tensors[i].bucket].dense) continue;
        struct tensor_view view;
        TRY(layout_view(layout, memory, &parameters[i], i, TYPES_WIDENED, &view));
        struct vector unsent = vector_of(
            memory->residual->expose(memory->residual, layout_position(layout, i) + range.start, range.count),
            GSYNC_F32, 0);
        TRY(backend_move(memory, 0, STREAM_CALLER, view_vector(&view, range.start), unsent, range.count,
                         plus(-moved / local->weight_share)));
        TRY(backend_move(memory, 0, STREAM_CALLER, unsent, unsent, range.count, times(1 - moved)));
    }
    gsync_event *scaled = NULL;
    TRY(backend_record_event(memory, 0, &scaled));
    return backend_wait_event(memory, 0, &scaled);
}

gsync_status local_write(gsync_optimizer *optimizer, const gsync_tensor *parameters) {
    struct local_steps *local = optimizer->local;
    struct outer_counters *counters = &local->outer.counters;
    const struct prepared_sync *prepared = &optimizer->prepared;
    bool resets = prepared->result.non_finite || prepared->drains;
    if (resets || !optimizer->asynchronous)
        TRY(move_fragment(optimizer, parameters, &local->outer.weights, resets ? NULL : &local->applied,
                          false, VECTOR_COPY));
    else if (updates(optimizer))
        TRY(move_fragment(optimizer, parameters, &optimizer->result, &local->applied, false, plus(1)));
    if (!resets && !prepared->ends) TRY(move_residual_to_parameters(optimizer, parameters));
    double *sent_weight = &counters->weights[fragment_at(optimizer, -1)];
    if (optimizer->buffers.pending) TRY(collect_change(optimizer, parameters, *sent_weight));
    if (prepared->ends || prepared->drains) memset(counters->weights, 0, sizeof counters->weights);
    *sent_weight = 0;
    counters->steps = 0;
    local->speed = speed_of(local);
    local_start_round(optimizer);
    return GSYNC_OK;
}

/* With overlap, the last outer step is two commits: one sends all that is left, and a drain applies it. */
static gsync_status outer_step(gsync_optimizer *optimizer, const gsync_tensor *parameters, size_t count,
                               bool last, gsync_sync_result *result) {
    TRY(check_local(optimizer, true));
    TRY(optimizer_adopt(optimizer, parameters, count));
    TRY(check_parameters(optimizer, parameters));
    struct local_steps *local = optimizer->local;
    if (local->timed_steps)
        pace_record(&local->meter, local->stepped_ns - local->started_ns, local->timed_steps);
    local->timed_steps = 0;
    if (!optimizer->asynchronous) local->speed = speed_of(local);
    do {
        bool drains = last && optimizer->buffers.pending && local->outer.counters.ending;
        TRY(sync_run(optimizer, parameters, count, drains, last && !drains, result));
    } while (last && optimizer->buffers.pending);
    return GSYNC_OK;
}

gsync_status gsync_optimizer_outer_step(gsync_optimizer *optimizer, const gsync_tensor *parameters,
                                        size_t count, bool last, gsync_sync_result *result) {
    LOCKED(optimizer, outer_step(optimizer, parameters, count, last, result));
}
