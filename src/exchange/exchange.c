/* Creating an exchange, choosing its path, and waiting for it. */
#include <sched.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/settings.h"
#include "base/sized.h"
#include "base/thread.h"
#include "base/types.h"
#include "exchange/state.h"
#include "group/agree.h"
#include "group/group.h"

/* Between ranks, chunks are small enough to overlap well; alone, large enough to hide their launches. */
enum { CHUNK_BETWEEN_RANKS = 2 << 20, CHUNK_SINGLE_RANK = 16 << 20, CHUNK_MAX = 1 << 30 };

#define EXCHANGE_SPIN_NS (300 * NS_PER_US)

/* Enough for queued copies, and for NCCL's guard to notice; not so long that a stuck device hides a failure.
 */
#define EXCHANGE_DRAIN_NS (10 * CHECK_INTERVAL_NS)

const char *gsync_device_path_name(gsync_device_path path) {
    return (unsigned)path <= GSYNC_DEVICE_PATH_OWN ? setting_get(SETTING_DEVICE_PATH)->choices[path]
                                                   : "unknown";
}

const struct exchange_recipe *exchange_recipe(const gsync_exchange *exchange) { return &exchange->recipe; }

gsync_device_path exchange_path(const gsync_exchange *exchange) { return exchange->path; }

void exchange_note_own_path(gsync_exchange *exchange) { exchange->path = GSYNC_DEVICE_PATH_OWN; }

gsync_status exchange_fail(gsync_exchange *exchange, gsync_status status) {
    return status != GSYNC_OK && exchange->group ? health_fail(group_health(exchange->group), status)
                                                 : status;
}

gsync_status exchange_status(gsync_exchange *exchange) {
    return exchange->group ? gsync_group_status(exchange->group) : GSYNC_OK;
}

gsync_status exchange_pause(gsync_exchange *exchange, struct patience *patience, const char *awaited) {
    int64_t now = clock_ns();
    if (!patience->since) patience->since = now;
    int64_t waited = now - patience->since;
    if (waited < EXCHANGE_SPIN_NS) {
        sched_yield();
        return GSYNC_OK;
    }
    TRY(exchange_status(exchange));
    if (thread_interrupted())
        return exchange_fail(exchange, FAIL(GSYNC_ERR_ABORTED, "interrupted while waiting for %s", awaited));
    if (exchange->group && waited > group_health(exchange->group)->timeout_ns)
        return exchange_fail(exchange, FAIL_RANK(GSYNC_ERR_TIMEOUT, exchange->rank,
                                                 "rank %d timed out after %.1f s waiting for %s",
                                                 exchange->rank, (double)waited / NS_PER_S, awaited));
    clock_sleep((int64_t)min_size(waited / 16, 2 * NS_PER_MS));
    return GSYNC_OK;
}

gsync_status exchange_wait(gsync_exchange *exchange, gsync_event *event) {
    struct patience patience = {0};
    for (bool done = !event; !done;) {
        TRY(exchange_fail(exchange, event_is_done(event, &done)));
        if (!done) TRY(exchange_pause(exchange, &patience, "its device"));
    }
    return GSYNC_OK;
}

gsync_status exchange_wait_queue(gsync_exchange *exchange, gsync_device *device, gsync_queue *queue) {
    gsync_event *event;
    TRY(gsync_event_record(device, queue, &event));
    gsync_status status = exchange_wait(exchange, event);
    gsync_event_destroy(event);
    return status;
}

void exchange_let_end(gsync_event *event) {
    struct saved_error earlier;
    error_save(GSYNC_ERR_STATE, &earlier);
    int64_t deadline = clock_ns() + EXCHANGE_DRAIN_NS;
    bool done;
    while (event_is_done(event, &done) == GSYNC_OK && !done && clock_ns() < deadline) clock_sleep(NS_PER_MS);
    error_restore(&earlier);
}

gsync_status gsync_exchange_synchronize(gsync_exchange *exchange) {
    REQUIRE(exchange);
    TRY(exchange_wait(exchange, exchange->last));
    return exchange_status(exchange);
}

/* What a rank brings. It has no padding. */
struct offer {
    uint8_t uuid[UUID_BYTES];
    uint64_t shared[3]; /* the device count, the path and chunk_bytes, which all ranks must share */
    uint64_t is_cuda, has_nccl;
};

static int compare_uuids(const void *a, const void *b) { return memcmp(a, b, UUID_BYTES); }

static gsync_status check_offers(const struct offer *offers, int ranks) {
    static const char *const NAMES[] = {"device_count", "path", "chunk_bytes"};
    int rank = agree_first_differing(offers->shared, ranks, sizeof *offers, sizeof offers->shared, 0);
    if (rank == NO_RANK) return GSYNC_OK;
    int field = 0;
    while (offers[rank].shared[field] == offers[0].shared[field]) field++;
    return FAIL_RANK(GSYNC_ERR_MISMATCH, rank, "the exchange's %s is %zu on rank %d, but %zu on rank 0",
                     NAMES[field], (size_t)offers[rank].shared[field], rank, (size_t)offers[0].shared[field]);
}

/* Sorts the offers. */
static gsync_status check_nccl(struct offer *offers, int ranks) {
    for (int r = 0; r < ranks; r++) {
        if (!offers[r].is_cuda || offers[r].shared[0] != 1)
            return FAIL_RANK(GSYNC_ERR_UNSUPPORTED, r,
                             "the nccl path needs exactly one CUDA device on each rank, unlike rank %d", r);
        if (!offers[r].has_nccl)
            return FAIL_RANK(GSYNC_ERR_UNSUPPORTED, r,
                             "rank %d cannot load libnccl.so.2, release 2.14 or later", r);
    }
    qsort(offers, ranks, sizeof *offers, compare_uuids);
    for (int r = 1; r < ranks; r++)
        if (compare_uuids(&offers[r - 1], &offers[r]) == 0)
            return FAIL(GSYNC_ERR_UNSUPPORTED,
                        "the nccl path needs a GPU for each rank, but two ranks share one");
    return GSYNC_OK;
}

static gsync_status agree_on_path(gsync_exchange *exchange, struct offer *offers) {
    gsync_device_path wanted = exchange->recipe.config.path;
    bool try_nccl =
        wanted == GSYNC_DEVICE_PATH_NCCL || (wanted == GSYNC_DEVICE_PATH_AUTO && exchange->ranks > 1);
    const gsync_device_info *info = device_info(exchange->recipe.devices[0]);
    struct offer *ours = &offers[exchange->rank];
    *ours = (struct offer){.shared = {exchange->devices, wanted, exchange->recipe.config.chunk_bytes},
                           .is_cuda = info->backend == GSYNC_DEVICE_CUDA};
    ours->has_nccl = try_nccl && ours->is_cuda && exchange->devices == 1 && nccl_load() == GSYNC_OK;
    memcpy(ours->uuid, info->uuid, UUID_BYTES);
    if (exchange->group) TRY(gsync_allgather(exchange->group, ours, offers, sizeof *ours, GSYNC_U8));
    TRY(check_offers(offers, exchange->ranks));
    gsync_status usable = try_nccl ? check_nccl(offers, exchange->ranks) : GSYNC_ERR_UNSUPPORTED;
    exchange->path = usable == GSYNC_OK ? GSYNC_DEVICE_PATH_NCCL : GSYNC_DEVICE_PATH_OWN;
    return wanted == GSYNC_DEVICE_PATH_NCCL ? usable : GSYNC_OK;
}

/* A path that cannot be had is refused alike on all ranks, so their group can go on. */
static gsync_status connect_ranks(gsync_exchange *exchange) {
    struct offer *offers = calloc(exchange->ranks, sizeof *offers);
    gsync_status status = offers ? agree_on_path(exchange, offers) : FAIL_MEMORY("an exchange");
    free(offers);
    if (status == GSYNC_ERR_UNSUPPORTED) return status;
    if (status == GSYNC_OK) status = local_devices_open(exchange);
    if (status == GSYNC_OK && exchange->path == GSYNC_DEVICE_PATH_NCCL) status = nccl_open(exchange);
    if (status == GSYNC_OK && exchange->group) status = gsync_barrier(exchange->group);
    return exchange_fail(exchange, status);
}

static void close_exchange(gsync_exchange *exchange) {
    exchange_wait(exchange, exchange->last);
    nccl_close(exchange);
    local_devices_close(exchange);
    for (int slot = 0; slot < STAGED_SLOTS; slot++) gsync_event_destroy(exchange->slot_events[slot]);
    gsync_event_destroy(exchange->last);
    if (exchange->owns_group) gsync_group_destroy(exchange->group);
    free(exchange);
}

gsync_status exchange_open(const struct exchange_recipe *recipe, gsync_group *group,
                           gsync_exchange **exchange) {
    gsync_exchange *made = calloc(1, sizeof *made);
    if (!made) return exchange_fail(&(gsync_exchange){.group = group}, FAIL_MEMORY("an exchange"));
    made->recipe = *recipe;
    made->group = group;
    made->rank = group ? gsync_rank(group) : 0;
    made->ranks = group ? gsync_world_size(group) : 1;
    made->devices = recipe->count;
    size_t chunk = recipe->config.chunk_bytes ? recipe->config.chunk_bytes
                   : made->ranks > 1          ? CHUNK_BETWEEN_RANKS
                                              : CHUNK_SINGLE_RANK;
    made->chunk_bytes = round_up(max_size(chunk, made->ranks * sizeof(uint64_t)), sizeof(uint64_t));
    struct saved_error error;
    error_save(connect_ranks(made), &error);
    if (error.status == GSYNC_OK) *exchange = made;
    else close_exchange(made);
    return error_restore(&error);
}

static gsync_status read_config(gsync_device *const *devices, int count, const gsync_exchange_config *config,
                                struct exchange_recipe *recipe) {
    int64_t path;
    TRY(sized_read("gsync_exchange_config", config, &recipe->config, sizeof recipe->config));
    TRY(setting_resolve(SETTING_DEVICE_PATH, "config.path", recipe->config.path, &path));
    recipe->config.path = (gsync_device_path)path;
    if (recipe->config.chunk_bytes > CHUNK_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "chunk_bytes is %zu: expected at most %d", recipe->config.chunk_bytes,
                    CHUNK_MAX);
    if (count < 1 || count > EXCHANGE_DEVICES_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "device_count is %d: expected 1 to %d", count, EXCHANGE_DEVICES_MAX);
    recipe->count = count;
    for (int d = 0; d < count; d++) {
        if (!devices || !devices[d]) return FAIL(GSYNC_ERR_ARGUMENT, "device %d of the exchange is NULL", d);
        recipe->devices[d] = devices[d];
    }
    return GSYNC_OK;
}

gsync_status gsync_exchange_create(gsync_group *group, gsync_device *const *devices, int device_count,
                                   const gsync_exchange_config *config, gsync_exchange **exchange) {
    REQUIRE(exchange);
    struct exchange_recipe recipe = {0};
    gsync_group *own = NULL;
    TRY(read_config(devices, device_count, config, &recipe));
    if (group) TRY(gsync_group_duplicate(group, NULL, &own));
    struct saved_error error;
    error_save(exchange_open(&recipe, own, exchange), &error);
    if (error.status == GSYNC_OK) (*exchange)->owns_group = true;
    else gsync_group_destroy(own);
    return error_restore(&error);
}

void gsync_exchange_destroy(gsync_exchange *exchange) {
    if (exchange && !device_is_inherited(exchange->recipe.devices[0])) close_exchange(exchange);
}

gsync_status gsync_exchange_get_stats(const gsync_exchange *exchange, gsync_exchange_stats *stats) {
    REQUIRE(exchange);
    gsync_exchange_stats now = {sizeof now,           exchange->path,         exchange->call_count,
                                exchange->peer_bytes, exchange->staged_bytes, exchange->nccl_bytes};
    return sized_write("gsync_exchange_stats", &now, sizeof now, stats);
}
