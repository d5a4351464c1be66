#include "collective/direct.h"

#include "base/copy.h"
#include "collective/communicator.h"
#include "transport/shm/segment.h"

/* Below DIRECT_BYTES, the receipt costs more than the copy that it saves. */
enum { DIRECT_BYTES = 32 << 10, STAGING_STEP_BYTES = 256 << 10 };

static struct shm_segment *shared_segment(const struct communicator *comm) {
    return comm->base.topology.hosts > 1 ? segment_of(&comm->base) : NULL;
}

bool direct_suits(const struct communicator *comm, int peer, size_t bytes) {
    const int *host = comm->base.topology.host;
    size_t chunk = comm->base.config.chunk_bytes;
    return bytes > (chunk ? min_size(chunk / 2, DIRECT_BYTES) : DIRECT_BYTES) && shared_segment(comm) &&
           host[peer] == host[comm->base.rank];
}

struct address_range {
    uintptr_t start, end;
};

/* Returns a range around all that a stage's local steps write to the output. They run while peers read. */
static struct address_range overwritten_by(const struct tick_window *window,
                                           const struct block_stage *stage) {
    struct address_range range = {UINTPTR_MAX, 0};
    for (const struct plan_step *step = stage->steps; step < stage->steps + stage->count; step++) {
        if (step->kind < STEP_COPY || step->span.buffer != SPAN_IN_RECV || step->span.bytes == 0) continue;
        uintptr_t start = (uintptr_t)window_address(window, stage, step->span);
        range = (struct address_range){min_size(range.start, start),
                                       max_size(range.end, start + step->span.bytes)};
    }
    return range;
}

/* Locates the sends that can be read in place, and leaves the others with a length of 0. Returns the bytes
 * that those need for staging. */
static size_t locate_sends(const struct tick_window *window, const struct block_stage *stage,
                           struct arena_location *const *locations) {
    struct address_range overwritten = overwritten_by(window, stage);
    size_t staged = 0;
    const char *previous = NULL;
    for (size_t i = 0, previous_bytes = 0; i < stage->count; i++) {
        if (!locations[i] || stage->steps[i].kind != STEP_SEND) continue;
        char *address = window_address(window, stage, stage->steps[i].span);
        size_t bytes = stage->steps[i].span.bytes;
        bool changes = (uintptr_t)address < overwritten.end && (uintptr_t)address + bytes > overwritten.start;
        *locations[i] = changes ? (struct arena_location){0} : arena_locate(address, bytes);
        if (locations[i]->length) continue;
        /* Only the first of several sends of one span keeps its address, and is copied. */
        if (address == previous && bytes == previous_bytes) continue;
        previous = locations[i]->address = address;
        previous_bytes = bytes;
        staged += round_up(bytes, CACHE_LINE);
    }
    return staged;
}

static gsync_status reserve_staging(struct tick *tick, size_t bytes) {
    if (bytes <= tick->staging.length) return GSYNC_OK;
    void *buffer;
    TRY(arena_alloc(round_up(bytes, STAGING_STEP_BYTES), &buffer));
    if (tick->staging.length) arena_free(tick->staging.address);
    tick->staging = arena_locate(buffer, bytes);
    return GSYNC_OK;
}

static void stage_sends(const struct tick *tick, const struct block_stage *stage,
                        struct arena_location *const *locations, size_t *used) {
    struct arena_location copy = tick->staging;
    for (size_t i = 0; i < stage->count; i++) {
        if (!locations[i] || stage->steps[i].kind != STEP_SEND || locations[i]->length) continue;
        if (locations[i]->address) {
            copy.offset = *used;
            copy_bytes(tick->staging.address + *used, locations[i]->address, stage->steps[i].span.bytes);
            *used += round_up(stage->steps[i].span.bytes, CACHE_LINE);
        }
        *locations[i] = copy;
    }
}

gsync_status direct_offer(const struct tick_window *window, struct tick *tick) {
    size_t needed = 0, used = 0;
    for (int i = 0; i < tick->stage_count; i++)
        needed += locate_sends(window, &tick->stages[i], tick_locations(tick, i));
    TRY(reserve_staging(tick, needed));
    for (int i = 0; i < tick->stage_count; i++)
        stage_sends(tick, &tick->stages[i], tick_locations(tick, i), &used);
    return GSYNC_OK;
}

static gsync_status map_receives(const struct communicator *comm, const struct block_stage *stage,
                                 struct arena_location *const *locations) {
    for (size_t i = 0; i < stage->count; i++) {
        const struct plan_step *step = &stage->steps[i];
        if (!locations[i] || step->kind != STEP_RECV) continue;
        int local = topology_local_rank(&comm->base.topology, step->peer);
        TRY(peer_mapping_find(&shared_segment(comm)->peer_arenas[local], locations[i], step->span.bytes,
                              &locations[i]->address));
    }
    return GSYNC_OK;
}

static void copy_receives(const struct tick_window *window, const struct block_stage *stage,
                          struct arena_location *const *locations) {
    bool is_large = window->args->count * dtype_size(window->args->dtype) >= UNCACHED_BYTES;
    for (size_t i = 0; i < stage->count; i++) {
        const struct plan_step *step = &stage->steps[i];
        if (!locations[i] || step->kind != STEP_RECV || step->span.buffer == SPAN_IN_INBOX) continue;
        (is_large && step->span.buffer == SPAN_IN_RECV ? copy_bytes_uncached : copy_bytes)(
            window_address(window, stage, step->span), locations[i]->address, step->span.bytes);
    }
}

gsync_status direct_fetch(const struct tick_window *window, struct tick *tick) {
    for (int i = 0; i < tick->stage_count; i++)
        TRY(map_receives(window->comm, &tick->stages[i], tick_locations(tick, i)));
    /* Mapping one allocation unmaps those that have been freed, as a failed peer's may have been. */
    TRY(direct_check(window));
    for (int i = 0; i < tick->stage_count; i++)
        copy_receives(window, &tick->stages[i], tick_locations(tick, i));
    return GSYNC_OK;
}

const char *direct_operand(const struct block_stage *stage, struct arena_location *const *locations,
                           size_t index) {
    struct plan_span span = stage->steps[index].span;
    while (span.buffer == SPAN_IN_INBOX && index-- > 0) {
        const struct plan_step *step = &stage->steps[index];
        if (step->kind == STEP_RECV && step->span.buffer == SPAN_IN_INBOX &&
            step->span.offset == span.offset && step->span.bytes > 0)
            return locations[index] ? locations[index]->address : NULL;
    }
    return NULL;
}

/* The flags alternate, so that a slow rank can still finish the call before the one that failed. */
static _Atomic bool *abort_flag(const struct communicator *comm) {
    return &segment_abort_flags(shared_segment(comm))[comm->network.calls & 1];
}

/* This fence pairs with the one in direct_abort. */
gsync_status direct_check(const struct tick_window *window) {
    full_fence();
    if (!atomic_load(abort_flag(window->comm))) return GSYNC_OK;
    return transport_await_failure(&window->comm->base, &window->args->signature);
}

void direct_abort(const struct communicator *comm) {
    if (!shared_segment(comm)) return;
    atomic_store(abort_flag(comm), true);
    full_fence();
}
