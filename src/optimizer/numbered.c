/* Which numbered micro-batches are this rank's, and the calls that hand them over. */
#include "optimizer/numbered.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "optimizer/optimizer.h"

gsync_status numbered_create(gsync_optimizer *optimizer) {
    if (optimizer->asynchronous)
        return FAIL(GSYNC_ERR_ARGUMENT, "numbered micro-batches do not go with a reducer's async_updates");
    if (optimizer->memory->devices > 1)
        return FAIL(GSYNC_ERR_ARGUMENT, "numbered micro-batches need one device for each rank, not %d",
                    optimizer->memory->devices);
    struct numbered *numbered = optimizer->numbered = calloc(1, sizeof *numbered);
    if (numbered) numbered->given = calloc(optimizer->config.micro_batches, sizeof *numbered->given);
    gsync_status status = numbered && numbered->given ? GSYNC_OK : FAIL_MEMORY("the micro-batches");
    if (numbered) numbered->open.index = -1;
    if (status == GSYNC_OK)
        status = flat_buffer_reserve(optimizer->memory, sizeof(uint32_t), &numbered->non_finite);
    return reducer_fail_group(optimizer->backend.reducer, status);
}

void numbered_destroy(gsync_optimizer *optimizer) {
    struct numbered *numbered = optimizer->numbered;
    if (!numbered) return;
    numbered_drop_subtrees(numbered);
    while (numbered->spare_count)
        flat_buffer_release(optimizer->memory, &numbered->spare[--numbered->spare_count]);
    flat_buffer_release(optimizer->memory, &numbered->sum.buffer);
    flat_buffer_release(optimizer->memory, &numbered->non_finite);
    subtrees_release(optimizer->memory, &numbered->scratch);
    shares_release(&numbered->shares);
    free(numbered->given);
    free(numbered->open.added);
    free(numbered->held);
    free(numbered->spare);
    free(numbered->by_round);
    free(numbered);
}

static bool is_left(const gsync_optimizer *optimizer, int index) {
    const struct numbered *numbered = optimizer->numbered;
    return !numbered->given[index] && numbered->shares.owners[index] == optimizer->channel.rank;
}

static void skip_to_next(gsync_optimizer *optimizer) {
    struct numbered *numbered = optimizer->numbered;
    while (numbered->next < numbered->shares.micro_batches && !is_left(optimizer, numbered->next))
        numbered->next++;
}

static void count_left(gsync_optimizer *optimizer) {
    struct numbered *numbered = optimizer->numbered;
    numbered->next = numbered->left = 0;
    for (int index = 0; index < numbered->shares.micro_batches; index++)
        numbered->left += is_left(optimizer, index);
    skip_to_next(optimizer);
    numbered->started_ns = 0;
}

void numbered_clear(gsync_optimizer *optimizer) {
    struct numbered *numbered = optimizer->numbered;
    numbered_drop_subtrees(numbered);
    memset(numbered->given, 0, optimizer->config.micro_batches * sizeof *numbered->given);
    numbered->summary = (struct share_summary){0};
    reducer_fail_group(optimizer->backend.reducer,
                       flat_buffer_zero(optimizer->memory, &numbered->non_finite, sizeof(uint32_t)));
    count_left(optimizer);
}

void numbered_next_step(gsync_optimizer *optimizer) {
    struct numbered *numbered = optimizer->numbered;
    if (numbered->sum.totals.micro_batches == 0) pace_record(&numbered->meter, 0, 0);
    shares_next_step(&numbered->shares);
    numbered_clear(optimizer);
}

void numbered_leave(gsync_optimizer *optimizer) {
    optimizer->numbered->joined = false;
    if (optimizer->state == SYNC_REDUCING) sync_abort(optimizer);
}

/* One all-reduce sums the claims to each micro-batch, and gathers the paces. A claim is CLAIM plus the rank,
 * so the sum shows how many there are. Two can meet only if a rank was out of the job for a while, and then
 * all start afresh. */
static gsync_status find_holders(gsync_optimizer *optimizer, double *sums) {
    const double CLAIM = 0x1p32;
    struct numbered *numbered = optimizer->numbered;
    int count = (int)optimizer->config.micro_batches, rank = optimizer->channel.rank,
        ranks = optimizer->channel.ranks;
    TRY(shares_resize(&numbered->shares, count, ranks));
    for (int index = 0; index < count; index++)
        if (numbered->given[index] || index == numbered->open.index) sums[index] = CLAIM + rank;
    sums[count + rank] = (double)numbered->meter.pace;
    TRY(optimizer_allreduce(optimizer, sums, (size_t)count + (size_t)ranks, GSYNC_F64));
    bool contested = false;
    for (int index = 0; index < count; index++) contested |= sums[index] >= 2 * CLAIM;
    for (int index = 0; index < count; index++)
        numbered->shares.owners[index] =
            sums[index] != 0 && !contested ? (int)(sums[index] - CLAIM) : NO_RANK;
    for (int other = 0; other < ranks; other++)
        numbered->shares.of[other].pace = (uint64_t)sums[count + other];
    if (contested) numbered_clear(optimizer);
    return GSYNC_OK;
}

gsync_status numbered_join(gsync_optimizer *optimizer) {
    double *sums = calloc(optimizer->config.micro_batches + (size_t)optimizer->channel.ranks, sizeof *sums);
    gsync_status status =
        sums ? find_holders(optimizer, sums) : FAIL_MEMORY("the shares of the micro-batches");
    free(sums);
    TRY(reducer_fail_group(optimizer->backend.reducer, status));
    shares_complete(&optimizer->numbered->shares);
    count_left(optimizer);
    optimizer->numbered->joined = true;
    return GSYNC_OK;
}

int numbered_left(const gsync_optimizer *optimizer) {
    return optimizer->state == SYNC_COMMITTED ? 0 : optimizer->numbered->left;
}

static gsync_status check_numbered(const gsync_optimizer *optimizer) {
    if (!optimizer->numbered)
        return FAIL(GSYNC_ERR_STATE,
                    "this optimizer's micro-batches have no numbers: set micro_batches in its config");
    if (optimizer->numbered->joined) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE, "the last gsync_optimizer_move failed: shrink, and move again");
}

gsync_status numbered_check_done(const gsync_optimizer *optimizer) {
    TRY(check_numbered(optimizer));
    const struct numbered *numbered = optimizer->numbered;
    if (numbered->left == 0) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE,
                "micro-batch %d is this rank's, and has not been accumulated; it has %d left", numbered->next,
                numbered->left);
}

static gsync_status list_share(gsync_optimizer *optimizer, int64_t *indices, size_t capacity, size_t *count) {
    TRY(check_numbered(optimizer));
    if (!count || (capacity && !indices))
        return FAIL(GSYNC_ERR_ARGUMENT, "the index or the count to set is NULL");
    struct numbered *numbered = optimizer->numbered;
    *count = (size_t)numbered_left(optimizer);
    size_t listed = 0;
    for (int index = numbered->next; listed < min_size(capacity, *count); index++)
        if (is_left(optimizer, index)) indices[listed++] = index;
    if (*count && numbered->sum.totals.micro_batches == 0 && numbered->open.index < 0)
        numbered->started_ns = clock_ns();
    return GSYNC_OK;
}

gsync_status gsync_optimizer_get_share(gsync_optimizer *optimizer, int64_t *indices, size_t capacity,
                                       size_t *count) {
    LOCKED(optimizer, list_share(optimizer, indices, capacity, count));
}

gsync_status gsync_optimizer_next_micro_batch(gsync_optimizer *optimizer, int64_t *index) {
    size_t count = 0;
    TRY(gsync_optimizer_get_share(optimizer, index, 1, &count));
    if (count == 0) *index = -1;
    return GSYNC_OK;
}

static gsync_status check_micro_batch(const gsync_optimizer *optimizer, int64_t index, double weight) {
    TRY(check_numbered(optimizer));
    TRY(accumulate_check(optimizer, weight));
    const struct numbered *numbered = optimizer->numbered;
    const struct open_micro_batch *open = &numbered->open;
    if (index < 0 || index >= numbered->shares.micro_batches)
        return FAIL(GSYNC_ERR_ARGUMENT, "there is no micro-batch %" PRId64 ": a step has 0 to %d", index,
                    numbered->shares.micro_batches - 1);
    if (optimizer->state == SYNC_COMMITTED)
        return FAIL(GSYNC_ERR_STATE, "a committed step has not been returned yet: repeat the sync first");
    if (numbered->given[index])
        return FAIL(GSYNC_ERR_STATE, "micro-batch %d has been accumulated already in this step", (int)index);
    if (!is_left(optimizer, (int)index))
        return FAIL(GSYNC_ERR_STATE,
                    "micro-batch %d is rank %d's in this step: ask gsync_optimizer_next_micro_batch",
                    (int)index, numbered->shares.owners[index]);
    if (open->index >= 0 && open->index != index)
        return FAIL(GSYNC_ERR_STATE,
                    "micro-batch %d has tensors marked ready: accumulate it before micro-batch %d",
                    open->index, (int)index);
    if (open->index >= 0 && open->weight != weight)
        return FAIL(GSYNC_ERR_ARGUMENT,
                    "the weight is %g, but tensors of micro-batch %d were marked ready with %g", weight,
                    open->index, open->weight);
    return GSYNC_OK;
}

/* A device that fails part of the way leaves sums that nobody can repair, so the step loses them. */
static gsync_status give_up_on_failure(gsync_optimizer *optimizer, gsync_status status) {
    if (status == GSYNC_OK) return status;
    struct saved_error error;
    error_save(reducer_fail_group(optimizer->backend.reducer, status), &error);
    sync_abort(optimizer);
    numbered_clear(optimizer);
    return error_restore(&error);
}

static gsync_status add_tensor(gsync_optimizer *optimizer, size_t tensor, const struct tensor_view *view) {
    TRY(give_up_on_failure(optimizer, numbered_add(optimizer, tensor, view)));
    /* A mark that fails has failed the group, and the sync reports that. */
    if (optimizer->state == SYNC_REDUCING) reducer_mark(optimizer->backend.reducer, tensor);
    return GSYNC_OK;
}

static gsync_status mark_ready(gsync_optimizer *optimizer, int64_t index, size_t tensor,
                               const gsync_tensor *gradient, double weight) {
    TRY(check_micro_batch(optimizer, index, weight));
    struct numbered *numbered = optimizer->numbered;
    const struct bucket_layout *layout = optimizer->layout;
    if (!layout->bound)
        return FAIL(GSYNC_ERR_STATE,
                    "the optimizer has no tensors yet: call gsync_optimizer_register_tensors");
    if (tensor >= layout->tensor_count)
        return FAIL(GSYNC_ERR_ARGUMENT, "there is no tensor %zu: the list has %zu", tensor,
                    layout->tensor_count);
    if (!gradient) return FAIL(GSYNC_ERR_ARGUMENT, "the gradient is NULL");
    struct tensor_view view;
    TRY(layout_view(layout, optimizer->memory, gradient, tensor, TYPES_WIDENED, &view));
    if (numbered->open.index >= 0 && numbered->open.added[tensor])
        return FAIL(GSYNC_ERR_STATE, "tensor %zu of micro-batch %d is already marked ready", tensor,
                    (int)index);
    if (numbered->open.index < 0) {
        TRY(optimizer_reserve(optimizer, true));
        TRY(numbered_open(optimizer, (int)index, weight));
        outcome_note_accumulation(&optimizer->outcome);
        /* A start that fails has failed the group, and the sync reports that. */
        if (numbered->left == 1 && optimizer->backend.reducer && reduction_sums_subtrees(optimizer))
            numbered_start_reduction(optimizer, START_AS_MARKED);
    }
    return add_tensor(optimizer, tensor, &view);
}

gsync_status gsync_optimizer_mark_ready(gsync_optimizer *optimizer, int64_t index, size_t tensor,
                                        const gsync_tensor *gradient, double weight) {
    LOCKED(optimizer, mark_ready(optimizer, index, tensor, gradient, weight));
}

/* Reading the flag waits for a device's stream, so the time includes all the work that the share queued
 * there. */
static gsync_status end_share(gsync_optimizer *optimizer) {
    struct numbered *numbered = optimizer->numbered;
    TRY(backend_read(optimizer->memory, 0, STREAM_CALLER, &numbered->summary.non_finite,
                     numbered->non_finite.on[0], sizeof(uint32_t)));
    if (numbered->started_ns)
        pace_record(&numbered->meter, clock_ns() - numbered->started_ns,
                    (int)numbered->sum.totals.micro_batches);
    return GSYNC_OK;
}

static gsync_status accumulate_numbered(gsync_optimizer *optimizer, int64_t index,
                                        const gsync_tensor *gradients, size_t count, double weight) {
    TRY(check_micro_batch(optimizer, index, weight));
    TRY(optimizer_adopt(optimizer, gradients, count));
    struct numbered *numbered = optimizer->numbered;
    if (numbered->open.index < 0) TRY(numbered_open(optimizer, (int)index, weight));
    outcome_note_accumulation(&optimizer->outcome);
    for (size_t tensor = count; tensor-- > 0;) {
        if (numbered->open.added[tensor]) continue;
        struct tensor_view view;
        TRY(layout_view(optimizer->layout, optimizer->memory, &gradients[tensor], tensor, TYPES_WIDENED,
                        &view));
        TRY(add_tensor(optimizer, tensor, &view));
    }
    numbered_close(numbered);
    numbered->given[index] = true;
    numbered->sum.totals.micro_batches++;
    numbered->sum.totals.weight += weight;
    exact_weight_add(&numbered->summary.weight, weight);
    skip_to_next(optimizer);
    return --numbered->left ? GSYNC_OK : give_up_on_failure(optimizer, end_share(optimizer));
}

gsync_status gsync_optimizer_accumulate_numbered(gsync_optimizer *optimizer, int64_t index,
                                                 const gsync_tensor *gradients, size_t count, double weight) {
    LOCKED(optimizer, accumulate_numbered(optimizer, index, gradients, count, weight));
}
