#include "optimizer/reduction.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "optimizer/optimizer.h"
#include "reducer/backend/host_vector.h"

struct gradient_buffer *reduction_input(gsync_optimizer *optimizer) {
    if (optimizer->numbered) return &optimizer->numbered->sum;
    if (!optimizer->asynchronous) return &optimizer->buffers.sums[BUFFER_COLLECTING];
    return optimizer->buffers.pending ? &optimizer->buffers.sums[BUFFER_IN_FLIGHT] : NULL;
}

bool reduction_sums_subtrees(const gsync_optimizer *optimizer) {
    return optimizer->numbered && !optimizer->memory->residual;
}

static const struct range *fragment_of(const gsync_optimizer *optimizer) {
    return optimizer->local ? &optimizer->local->outer.counters.reduced : NULL;
}

static bool call_fact(const void *context, size_t index, char text[AGREE_RECORD_MAX]) {
    const gsync_optimizer *optimizer = context;
    const struct sync_call *call = &optimizer->reduction.call;
    const char *plain = optimizer->local ? "an outer step that is not the last" : "a sync";
    const char *name = call->drains ? "a drain" : call->ends ? "a last outer step" : plain;
    if (index == 0) snprintf(text, AGREE_RECORD_MAX, "%s at step %" PRIu64, name, call->step);
    if (index == 1)
        snprintf(text, AGREE_RECORD_MAX, "first weights with the digest %016" PRIx64, call->first_weights);
    return index <= 1;
}

gsync_status reduction_combine(gsync_optimizer *optimizer, struct rank_summary *summary) {
    const struct sync_call *call = &optimizer->reduction.call;
    uint64_t fields[] = {call->step, call->first_weights, call->drains, call->ends};
    summary->digest = hash_bytes(fields, sizeof fields, 0);
    return optimizer_combine(optimizer, summary,
                             &(struct facts){"the optimizers' calls", call_fact, optimizer});
}

/* A residual outlives its step, and the next step may have far less weight. So each rank divides its sums by
 * the total weight first, and compresses its share of the mean. */
static gsync_status divide_by_weight(gsync_optimizer *optimizer, double weight) {
    return flat_buffer_move(optimizer->memory, optimizer->layout, STREAM_REDUCER, &optimizer->result,
                            &reduction_input(optimizer)->buffer, fragment_of(optimizer),
                            (struct vector_step){1, weight > 0 ? weight : 1, false});
}

static gsync_status add_squares(gsync_optimizer *optimizer, struct vector from, size_t count,
                                struct sum_of_squares *squares) {
    struct range share = shard_of(count, optimizer->channel.rank, optimizer->channel.ranks);
    from.first += share.start;
    return squares_measure(optimizer->memory, from, share.count, squares);
}

/* Each rank sums the squares of its share of the result. Taking a share of each tensor gives a norm whose
 * bits do not depend on the buckets. We take a share of each bucket instead with shard_only, where a rank has
 * only that, and on a device, where each sum waits for the stream. */
static gsync_status measure_share(gsync_optimizer *optimizer, struct sum_of_squares *squares) {
    if (reduction_sums_subtrees(optimizer)) return numbered_measure(optimizer, squares);
    const struct bucket_layout *layout = optimizer->layout;
    bool by_tensor = optimizer->memory->is_host && !optimizer->shard_only;
    for (size_t i = 0; by_tensor && i < layout->tensor_count; i++) {
        struct range range = layout_tensor_fragment(layout, i, fragment_of(optimizer));
        gsync_memory tensor = layout_address(layout, i, optimizer->result.on[0]);
        TRY(add_squares(optimizer, vector_of(tensor, layout->tensors[i].shape.dtype, range.start),
                        range.count, squares));
    }
    for (size_t i = 0; !by_tensor && i < layout->bucket_count; i++) {
        struct range range = layout_bucket_fragment(layout, &layout->buckets[i], fragment_of(optimizer));
        TRY(add_squares(optimizer,
                        flat_buffer_vector(&optimizer->result, 0, &layout->buckets[i], range.start),
                        range.count, squares));
    }
    return GSYNC_OK;
}

static gsync_status summarize(gsync_optimizer *optimizer, struct rank_summary *summary) {
    const struct gradient_buffer *input = reduction_input(optimizer);
    if (optimizer->local) summary->highest = optimizer->local->speed;
    if (!input) return GSYNC_OK;
    summary->reduced = input->totals;
    if (optimizer->numbered) summary->share = numbered_summary(optimizer);
    return reducer_fail_group(optimizer->backend.reducer, measure_share(optimizer, summary->squares));
}

/* The next two may run on the reducer's thread. Meanwhile the caller's changes nothing that they read. */
static gsync_status open_reduction(void *context) {
    gsync_optimizer *optimizer = context;
    struct sync_reduction *reduction = &optimizer->reduction;
    /* A reduction that runs in the foreground compares the calls in its closing, where a difference fails no
     * group. */
    if (reduction->opens && reduction->call.step > optimizer->step)
        TRY(optimizer_combine(optimizer, &reduction->opening, NULL));
    else if (reduction->opens) TRY(reduction_combine(optimizer, &reduction->opening));
    return optimizer->memory->residual ? divide_by_weight(optimizer, reduction->opening.next_weight)
                                       : GSYNC_OK;
}

static gsync_status close_in_background(void *context) {
    gsync_optimizer *optimizer = context;
    struct sync_reduction *reduction = &optimizer->reduction;
    reduction->closing = (struct rank_summary){0};
    TRY(summarize(optimizer, &reduction->closing));
    reduction->closes = true;
    TRY(optimizer_combine(optimizer, &reduction->closing, NULL));
    reduction->closed = true;
    return GSYNC_OK;
}

static gsync_status start(gsync_optimizer *optimizer, enum step_trigger trigger) {
    gsync_reducer *reducer = optimizer->backend.reducer;
    struct gradient_buffer *input = reduction_input(optimizer);
    size_t bytes = optimizer->layout->flat_bytes;
    gsync_status status = flat_buffer_reserve(optimizer->memory, bytes, &input->buffer);
    if (status == GSYNC_OK && !input->filled)
        status = flat_buffer_zero(optimizer->memory, &input->buffer, bytes);
    TRY(reducer_fail_group(reducer, status));
    struct step_extras extras = {fragment_of(optimizer), open_reduction, .context = optimizer};
    if (trigger == START_IN_BACKGROUND && optimizer->commits_by_combining) extras.after = close_in_background;
    optimizer->reduction.closes = optimizer->reduction.closed = false;
    TRY(reducer_start_sum(reducer, optimizer->memory->residual ? &optimizer->result : &input->buffer,
                          &optimizer->result, extras, trigger));
    optimizer->state = SYNC_REDUCING;
    return GSYNC_OK;
}

gsync_status reduction_start_in_background(gsync_optimizer *optimizer) {
    return start(optimizer, START_IN_BACKGROUND);
}

static gsync_status start_now(gsync_optimizer *optimizer) {
    struct sync_reduction *reduction = &optimizer->reduction;
    struct weight_guess *guess = &reduction->guess;
    bool compresses = optimizer->memory->residual;
    if (reduction_sums_subtrees(optimizer)) return numbered_start_reduction(optimizer, START_NOW);
    guess->in_use = compresses && !optimizer->asynchronous && guess->repeats > guess->patience;
    reduction->opens = compresses && !guess->in_use;
    reduction->opening = (struct rank_summary){
        .next_weight = guess->in_use ? guess->weight : reduction_input(optimizer)->totals.weight};
    return start(optimizer, START_NOW);
}

/* Without a reducer, each bucket goes through the all-reduce of the user's backend. */
static gsync_status reduce_without_reducer(gsync_optimizer *optimizer) {
    if (optimizer->numbered) return numbered_reduce_without_reducer(optimizer);
    const struct bucket_layout *layout = optimizer->layout;
    const struct gradient_buffer *input = reduction_input(optimizer);
    char *result = host_address(optimizer->result.on[0]);
    if (input->filled) memcpy(result, host_address(input->buffer.on[0]), layout->flat_bytes);
    else memset(result, 0, layout->flat_bytes);
    for (size_t i = 0; i < layout->bucket_count; i++) {
        const struct bucket *bucket = &layout->buckets[i];
        if (bucket->count)
            TRY(optimizer_allreduce(optimizer, result + bucket->offset, bucket->count, bucket->dtype));
    }
    return GSYNC_OK;
}

gsync_status reduction_finish(gsync_optimizer *optimizer) {
    if (!optimizer->backend.reducer) return reduce_without_reducer(optimizer);
    if (optimizer->state == SYNC_IDLE) TRY(start_now(optimizer));
    if (optimizer->state != SYNC_REDUCING) return GSYNC_OK;
    gsync_status status = reducer_finish_step(optimizer->backend.reducer);
    optimizer->state = status == GSYNC_OK || optimizer->reduction.closes ? SYNC_REDUCED : SYNC_IDLE;
    return status;
}

/* Returns whether the reduction has assumed another weight than `weight`. */
static bool update_guess(struct weight_guess *guess, double weight) {
    bool same = weight == guess->weight && weight > 0, wrong = guess->in_use && !same && weight > 0;
    *guess = (struct weight_guess){weight, same ? guess->repeats + 1 : 0,
                                   wrong ? 4 * guess->patience + 4 : guess->patience, false};
    return wrong;
}

gsync_status reduction_close(gsync_optimizer *optimizer, struct rank_summary *summary) {
    if (optimizer->reduction.closed) {
        *summary = optimizer->reduction.closing;
        return GSYNC_OK;
    }
    struct rank_summary given = *summary;
    if (optimizer->commits_by_combining) optimizer->state = SYNC_PREPARED;
    TRY(summarize(optimizer, summary));
    TRY(reduction_combine(optimizer, summary));
    if (!update_guess(&optimizer->reduction.guess, summary->reduced.weight)) return GSYNC_OK;
    sync_abort(optimizer);
    TRY(reduction_finish(optimizer));
    *summary = given;
    return reduction_close(optimizer, summary);
}
