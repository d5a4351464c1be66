/* One bucket's way through the group: pack it unless it lies in one run, transfer it, and unpack it. */
#include <stdio.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/types.h"
#include "group/group.h"
#include "reducer/backend/host_vector.h"
#include "reducer/reducer.h"

/* What travels in one operation: a bucket, or a run of a large one. */
struct piece {
    const struct bucket *bucket;
    struct range range;
    gsync_dtype dtype;
};

gsync_status await_event(struct space *space, int device, gsync_event **event) {
    gsync_event *taken = *event;
    *event = NULL;
    return taken ? space->calls->await(space, device, taken) : GSYNC_OK;
}

static struct binding *binding_of(const gsync_reducer *reducer, size_t slot, int device) {
    const struct layout *layout = reducer->pass.layout;
    return &layout->bindings[(size_t)device * layout->plan.slot_count + slot];
}

static bool may_compress(const gsync_reducer *reducer, const struct bucket *bucket) {
    return reducer_compresses(reducer) && !reducer->pass.gathers && !bucket->dense && bucket->count &&
           reducer->progress.step >= (uint64_t)reducer->settings.config.warmup_steps;
}

/* A compressed result comes whole, so it needs no shards. */
static bool is_sharded(const gsync_reducer *reducer, const struct bucket *bucket) {
    return reducer->settings.config.shard_only && !may_compress(reducer, bucket);
}

static size_t piece_count(const gsync_reducer *reducer, const struct bucket *bucket) {
    if (is_sharded(reducer, bucket)) return max_size(bucket->count, 1);
    return reducer->settings.config.bucket_bytes / dtype_size(bucket->dtype);
}

size_t bucket_pieces(const gsync_reducer *reducer, const struct bucket *bucket) {
    return max_size(1, divide_up(bucket->count, piece_count(reducer, bucket)));
}

static bool pass_fact(const void *context, size_t index, char text[AGREE_RECORD_MAX]) {
    const gsync_reducer *reducer = context;
    const struct pass *pass = &reducer->pass;
    if (index > 2) return plan_fact(&pass->layout->plan, index - 3, text);
    if (index == 0)
        snprintf(text, AGREE_RECORD_MAX, "%s in %s", pass->gathers ? "parameters" : "gradients",
                 pass->layout == &reducer->flat ? "a flat buffer" : "a list");
    if (index == 1) snprintf(text, AGREE_RECORD_MAX, "step %llu", (unsigned long long)reducer->step + 1);
    if (index == 2) snprintf(text, AGREE_RECORD_MAX, "the part from element %zu", pass->base);
    return true;
}

/* The group compares each call, but a rank with fewer buckets than the others would finish without noticing.
 * A pass of one dense call needs nothing more, once its tensors are known to be the same. */
static gsync_status compare_with_others(gsync_reducer *reducer) {
    const struct pass *pass = &reducer->pass;
    const struct plan *plan = &pass->layout->plan;
    bool flat = pass->layout == &reducer->flat;
    if (plan->bucket_count == 1 && bucket_pieces(reducer, plan->buckets) == 1 &&
        (flat || reducer->list_compared) && !reducer_compresses(reducer))
        return GSYNC_OK;
    uint64_t fields[] = {pass->gathers, flat, reducer->step, pass->base};
    TRY(agree_on_facts(reducer->group, &(struct facts){"the reducers' steps", pass_fact, reducer},
                       hash_bytes(fields, sizeof fields, plan->digest), NULL));
    reducer->list_compared |= !flat;
    return GSYNC_OK;
}

gsync_status pass_open(gsync_reducer *reducer) {
    TRY(gsync_group_status(reducer->group));
    for (int device = 0; device < reducer->space->devices; device++)
        TRY(await_event(reducer->space, device, &reducer->progress.written[device]));
    TRY(compare_with_others(reducer));
    bool tunes = reducer->settings.config.adaptive && !reducer->pass.gathers && reducer->pass.base == 0;
    return tunes ? tuner_begin_step(&reducer->tuner, reducer->group) : GSYNC_OK;
}

static bool same_place(gsync_memory a, gsync_memory b, bool by_address) {
    if (by_address) return (uintptr_t)a.handle + a.offset == (uintptr_t)b.handle + b.offset;
    return a.handle == b.handle && a.offset == b.offset;
}

/* Whether the bucket's tensors lie back to back on the device from `*start`, which the first sets if NULL. */
static bool lies_from(const gsync_reducer *reducer, const struct piece *piece, int device, bool by_address,
                      gsync_memory *start) {
    const struct slot *slots = reducer->pass.layout->plan.slots;
    for (size_t i = piece->bucket->first_slot; i != NO_SLOT; i = slots[i].next) {
        const struct binding *binding = binding_of(reducer, i, device);
        if (slots[i].shape.count == 0) continue;
        if (binding->absent || binding->current.dimensions) return false;
        if (!start->handle) *start = binding->current.memory;
        gsync_memory expected = memory_at(*start, slots[i].start * dtype_size(piece->dtype));
        if (!same_place(binding->current.memory, expected, by_address)) return false;
    }
    return start->handle != NULL;
}

/* A device's pointers may be neighbours and yet belong to two allocations, unless they are our own views. */
static bool lies_in_one_run(const gsync_reducer *reducer, const struct piece *piece, int device,
                            gsync_memory *start) {
    const struct space *space = reducer->space;
    *start = (gsync_memory){0};
    if (lies_from(reducer, piece, device, space->is_host, start)) return true;
    *start = memory_at(reducer->views.on[device], piece->bucket->offset);
    return start->handle && space->calls->where(space, device).device_type != kDLOpenCL &&
           lies_from(reducer, piece, device, true, start);
}

/* Copies `range` of the bucket between its tensors and the staging buffer, which holds the piece. */
static gsync_status stage(gsync_reducer *reducer, const struct piece *piece, struct range range, int device,
                          bool unpack) {
    const struct plan *plan = &reducer->pass.layout->plan;
    struct space *space = reducer->space;
    gsync_memory staging = reducer->staging.on[device];
    size_t size = dtype_size(piece->dtype);
    for (size_t i = piece->bucket->first_slot; i != NO_SLOT; i = plan->slots[i].next) {
        const struct binding *binding = binding_of(reducer, i, device);
        struct range part = plan_overlap(plan, i, range);
        if (part.count == 0 || (unpack && !binding->current.memory.handle)) continue;
        size_t at = plan->slots[i].start + part.start - piece->range.start;
        struct vector packed = vector_of(staging, piece->dtype, at),
                      tensor = view_vector(&binding->current, part.start);
        if (unpack) TRY(space->calls->move(space, device, LANE_OWN, tensor, packed, part.count, VECTOR_COPY));
        else if (!binding->absent)
            TRY(space->calls->move(space, device, LANE_OWN, packed, tensor, part.count, VECTOR_COPY));
        else
            TRY(space->calls->zero(space, device, LANE_OWN, memory_at(staging, at * size),
                                   part.count * size));
    }
    return GSYNC_OK;
}

static void show_gathered(const gsync_reducer *reducer, const struct piece *piece, const char *copies) {
    const gsync_reducer_config *config = &reducer->settings.config;
    const struct plan *plan = &reducer->pass.layout->plan;
    gsync_gathered gathered = GSYNC_INIT(gsync_gathered);
    gathered.dtype = piece->dtype;
    gathered.ranks = gsync_world_size(reducer->group) * reducer->space->devices;
    gathered.rank_stride = piece->range.count * dtype_size(piece->dtype);
    for (size_t i = piece->bucket->first_slot; i != NO_SLOT; i = plan->slots[i].next) {
        struct range part = plan_overlap(plan, i, piece->range);
        if (part.count == 0) continue;
        gathered.tensor = i;
        gathered.first = reducer->pass.base + part.start;
        gathered.count = part.count;
        gathered.copies =
            copies + (plan->slots[i].start + part.start - piece->range.start) * dtype_size(piece->dtype);
        config->on_gathered(config->gathered_context, &gathered);
    }
}

static gsync_status transfer_dense(gsync_reducer *reducer, const struct piece *piece,
                                   const struct transfer *transfer) {
    const gsync_reducer_config *config = &reducer->settings.config;
    struct space *space = reducer->space;
    if (reducer->pass.gathers) return space->calls->gather_shards(space, transfer);
    if (config->strategy == GSYNC_STRATEGY_ALLREDUCE) return space->calls->allreduce(space, transfer);
    if (config->strategy == GSYNC_STRATEGY_REDUCE_SCATTER)
        return space->calls->reduce_shards(space, transfer, !is_sharded(reducer, piece->bucket));
    const void *copies = NULL;
    TRY(space->calls->gather_and_reduce(space, transfer, &copies));
    if (config->on_gathered) show_gathered(reducer, piece, copies);
    return GSYNC_OK;
}

static gsync_status transfer_compressed(gsync_reducer *reducer, const struct piece *piece,
                                        struct transfer transfer, size_t *bytes_after) {
    struct space *space = reducer->space;
    enum codec codec;
    TRY(compressor_choose(reducer->compressor, transfer.count, transfer.dtype, &codec));
    if (codec == CODEC_NONE) {
        bool flushed;
        TRY(space->calls->residual_flush(space, &transfer, &flushed));
        if (flushed) transfer.from = transfer.to;
        TRY(transfer_dense(reducer, piece, &transfer));
    } else {
        struct compressor_outcome outcome;
        TRY(space->calls->compress(space, &transfer, reducer->compressor, codec, &outcome));
        reducer->progress.finite &= outcome.finite;
        reducer->progress.codec = codec;
        *bytes_after = outcome.bytes;
    }
    TRY(space->calls->finish(space));
    compressor_done(reducer->compressor);
    return GSYNC_OK;
}

/* An overflow in a dense bucket must undo the residuals of the step's compressed ones too. An optimizer looks
 * for itself, and the automatic mode should cost nothing while it compresses nothing. */
static bool watches_dense(const gsync_reducer *reducer) {
    if (!reducer_compresses(reducer) || !reducer->space->is_host || reducer->pass.gathers) return false;
    if (reducer->use == USE_OPTIMIZER ||
        reducer->progress.step < (uint64_t)reducer->settings.config.warmup_steps)
        return false;
    return !reducer->settings.compression.automatic || reducer->progress.codec != CODEC_NONE ||
           reducer->stats.codec != CODEC_NONE;
}

static gsync_status run_piece(gsync_reducer *reducer, const struct piece *piece, size_t *bytes_after) {
    const struct pass *pass = &reducer->pass;
    struct space *space = reducer->space;
    size_t skip = piece->range.start * dtype_size(piece->dtype);
    gsync_memory from[SPACE_DEVICES_MAX], to[SPACE_DEVICES_MAX];
    bool staged[SPACE_DEVICES_MAX];

    /* Only a shard has to go in when gathering, and only a shard has to come out after scattering. */
    struct range in = piece->range, out = piece->range;
    if (is_sharded(reducer, piece->bucket))
        *(pass->gathers ? &in : &out) =
            shard_of(piece->range.count, gsync_rank(reducer->group), gsync_world_size(reducer->group));

    int devices = space->devices;
    for (int device = 0; device < devices; device++) {
        staged[device] = !pass->from && !lies_in_one_run(reducer, piece, device, &to[device]);
        if (pass->from) {
            from[device] = memory_at(pass->from->on[device], piece->bucket->offset + skip);
            to[device] = memory_at(pass->to->on[device], piece->bucket->offset + skip);
        } else {
            from[device] = to[device] =
                staged[device] ? reducer->staging.on[device] : memory_at(to[device], skip);
        }
        if (staged[device]) TRY(stage(reducer, piece, in, device, false));
    }
    size_t position = pass->base + piece->bucket->position + piece->range.start;
    struct transfer transfer = {from, to, piece->range.count, piece->dtype, pass->sum, position};
    if (may_compress(reducer, piece->bucket)) TRY(transfer_compressed(reducer, piece, transfer, bytes_after));
    else TRY(transfer_dense(reducer, piece, &transfer));
    if (*bytes_after == piece->range.count * dtype_size(piece->dtype) && watches_dense(reducer)) {
        reducer->progress.finite &=
            host_is_finite(vector_of(*transfer.to, piece->dtype, out.start - piece->range.start), out.count);
        /* Only its owner sees an overflow in a shard. */
        uint8_t finite = reducer->progress.finite;
        if (is_sharded(reducer, piece->bucket))
            TRY(gsync_allreduce(reducer->group, &finite, &finite, 1, GSYNC_U8, GSYNC_MIN));
        reducer->progress.finite = finite;
    }
    for (int device = 0; device < devices; device++)
        if (staged[device]) TRY(stage(reducer, piece, out, device, true));
    return space->calls->finish(space);
}

static void record(gsync_reducer *reducer, const struct piece *piece, const struct operation *operation) {
    const char *name = reducer->pass.gathers ? "gather parameters" : "bucket";
    if (!reducer->pass.gathers)
        tuner_observe(&reducer->tuner, operation->bytes_before, operation->end - operation->start);
    pthread_mutex_lock(&reducer->mutex);
    stats_add(&reducer->stats, operation, gsync_world_size(reducer->group));
    reducer->stats.pending--;
    reducer->device_path = reducer->space->calls->path(reducer->space);
    if (reducer->trace)
        trace_span(
            reducer->trace, TRACK_BUCKETS, name, operation->start, operation->end,
            "\"first_tensor\":%zu,\"tensors\":%zu,\"bytes\":%zu,\"sent_bytes\":%zu,\"algorithm\":\"%s\"",
            piece->bucket->first_slot, piece->bucket->slots, operation->bytes_before, operation->sent_bytes,
            gsync_algorithm_name(operation->algorithm));
    pthread_mutex_unlock(&reducer->mutex);
}

static gsync_status measure_piece(gsync_reducer *reducer, const struct piece *piece) {
    gsync_group_stats before = GSYNC_INIT(gsync_group_stats), after = before;
    TRY(gsync_group_get_stats(reducer->group, &before));
    size_t bytes = piece->range.count * dtype_size(piece->dtype);
    struct operation operation = {.start = clock_ns(), .bytes_before = bytes, .bytes_after = bytes};
    TRY(run_piece(reducer, piece, &operation.bytes_after));
    operation.end = clock_ns();
    TRY(gsync_group_get_stats(reducer->group, &after));
    operation.sent_bytes = after.sent_bytes - before.sent_bytes;
    operation.algorithm = after.algorithm;
    record(reducer, piece, &operation);
    return GSYNC_OK;
}

gsync_status bucket_run(gsync_reducer *reducer, const struct bucket *bucket) {
    const struct pass *pass = &reducer->pass;
    struct piece piece = {bucket, .dtype = bucket->dtype};
    if (pass->gathers) piece.dtype = binding_of(reducer, bucket->first_slot, 0)->current.dtype;
    for (size_t i = bucket->first_slot; !pass->from && i != NO_SLOT; i = pass->layout->plan.slots[i].next)
        for (int device = 0; device < reducer->space->devices; device++)
            TRY(await_event(reducer->space, device, &binding_of(reducer, i, device)->written));
    do {
        piece.range.count = min_size(piece_count(reducer, bucket), bucket->count - piece.range.start);
        TRY(measure_piece(reducer, &piece));
        piece.range.start += piece.range.count;
    } while (piece.range.start < bucket->count);
    return GSYNC_OK;
}
