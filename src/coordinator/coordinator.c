/* Creating a coordinator, and opening the devices of a list such as "cuda:0*2,host". */
#include "coordinator/coordinator.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/sized.h"
#include "kernels/reduce.h"
#include "os/fd.h"

enum { DEFAULT_TILE_BYTES = 32 << 20, ALL_ORDINALS = -1 };

gsync_status coordinator_blame(int index, gsync_status status) {
    return status == GSYNC_OK ? GSYNC_OK : FAIL(status, "device %d, %s", index, gsync_last_error());
}

void coordinator_release_scratch(struct coordinator_device *local) {
    for (int area = 0; area < SCRATCH_AREAS; area++)
        gsync_device_free(local->device, local->scratch[area].memory.handle);
    memset(local->scratch, 0, sizeof local->scratch);
}

gsync_status coordinator_check(const gsync_coordinator *coordinator) {
    if (!coordinator) return FAIL(GSYNC_ERR_ARGUMENT, "the coordinator is NULL");
    if (coordinator->process != process_token())
        return FAIL(GSYNC_ERR_STATE, "the coordinator was made before this process was forked");
    if (coordinator->count > 0) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE, "the coordinator has no devices: call gsync_coordinator_initialize");
}

gsync_status gsync_coordinator_create(const gsync_coordinator_config *config,
                                      gsync_coordinator **coordinator) {
    REQUIRE(coordinator);
    gsync_coordinator_config ours;
    TRY(sized_read("gsync_coordinator_config", config, &ours, sizeof ours));
    TRY(coordinator_check_policy(ours.policy));
    TRY(kernels_init());
    if (!ours.policy) ours.policy = GSYNC_POLICY_MEASURED;
    if (!ours.tile_bytes) ours.tile_bytes = DEFAULT_TILE_BYTES;
    gsync_coordinator *made = calloc(1, sizeof *made);
    if (!made) return FAIL_MEMORY("a coordinator");
    made->config = ours;
    made->process = process_token();
    pthread_mutex_init(&made->task_lock, NULL);
    pthread_mutex_init(&made->throughput_lock, NULL);
    gsync_status status = job_queue_create("gsync-tasks", ANY_CPU, &made->dispatcher);
    if (status == GSYNC_OK) *coordinator = made;
    else free(made);
    return status;
}

static void close_from(gsync_coordinator *coordinator, int first) {
    while (coordinator->count > first) {
        struct coordinator_device *local = &coordinator->devices[--coordinator->count];
        gsync_queue_destroy(local->device, local->queues[1]);
        gsync_device_destroy(local->device);
    }
}

void gsync_coordinator_destroy(gsync_coordinator *coordinator) {
    if (!coordinator || coordinator->process != process_token()) return;
    while (!LIST_EMPTY(&coordinator->tasks)) gsync_task_wait(LIST_FIRST(&coordinator->tasks), NULL);
    while (!LIST_EMPTY(&coordinator->arrays)) gsync_array_destroy(LIST_FIRST(&coordinator->arrays));
    job_queue_destroy(coordinator->dispatcher);
    thread_pool_destroy(coordinator->device_threads);
    for (int s = 0; s < SOURCES_MAX; s++) compiled_source_clear(&coordinator->sources[s]);
    close_from(coordinator, 0);
    free(coordinator);
}

static gsync_status open_one(gsync_coordinator *coordinator, const gsync_device_config *config) {
    if (coordinator->count == GSYNC_MAX_DEVICES)
        return FAIL(GSYNC_ERR_ARGUMENT, "a coordinator has at most %d devices", GSYNC_MAX_DEVICES);
    struct coordinator_device *local = &coordinator->devices[coordinator->count];
    *local = (struct coordinator_device){0};
    TRY(gsync_device_create(config, &local->device));
    coordinator->count++;
    return gsync_queue_create(local->device, &local->queues[1]);
}

static gsync_status open_copies(gsync_coordinator *coordinator, gsync_device_backend backend, int ordinal,
                                int copies) {
    gsync_device_config config = {.size = sizeof config,
                                  .backend = backend,
                                  .ordinal = ordinal,
                                  .memory_limit = coordinator->config.memory_limit};
    for (int copy = 0; copy < copies; copy++) TRY(open_one(coordinator, &config));
    return GSYNC_OK;
}

static bool has_through_other_backend(const gsync_coordinator *coordinator, const gsync_device_info *gpu) {
    for (int d = 0; d < coordinator->count && gpu->is_gpu; d++) {
        const gsync_device_info *held = device_info(coordinator->devices[d].device);
        if (held->backend != gpu->backend && memcmp(held->uuid, gpu->uuid, UUID_BYTES) == 0) return true;
    }
    return false;
}

static gsync_status open_backend(gsync_coordinator *coordinator, gsync_device_backend backend, int copies) {
    const gsync_device_info *infos;
    for (int i = 0, count = device_hardware(backend, &infos); i < count; i++)
        if (!has_through_other_backend(coordinator, &infos[i]))
            TRY(open_copies(coordinator, backend, i, copies));
    return GSYNC_OK;
}

static bool take_word(const char **at, const char *word) {
    *at += strspn(*at, " ");
    if (strncasecmp(*at, word, strlen(word)) != 0) return false;
    *at += strlen(word);
    return true;
}

/* Parses `mark` followed by a number. If they are not there, it returns `fallback` and does not advance
 * `at`. */
static int take_number(const char **at, char mark, int fallback) {
    if (**at != mark || !isdigit((unsigned char)(*at)[1])) return fallback;
    char *end;
    long number = strtol(*at + 1, &end, 10);
    *at = end;
    return number > INT32_MAX ? INT32_MAX : (int)number;
}

static gsync_status open_item(gsync_coordinator *coordinator, const char *list, const char **at) {
    int backend = 0;
    while (backend < DEVICE_BACKENDS && !take_word(at, gsync_device_backend_name(backend))) backend++;
    bool everything = backend == DEVICE_BACKENDS && take_word(at, "all");
    int ordinal = everything ? ALL_ORDINALS : take_number(at, ':', ALL_ORDINALS),
        copies = take_number(at, '*', 1);
    *at += strspn(*at, " ");
    if ((backend == DEVICE_BACKENDS && !everything) || copies == 0 || (**at && **at != ','))
        return FAIL(GSYNC_ERR_ARGUMENT,
                    "devices \"%s\": expected all, or a list such as cuda:0*2,opencl,host", list);
    if (everything) {
        for (backend = DEVICE_BACKENDS - 1; backend >= 0; backend--)
            TRY(open_backend(coordinator, backend, copies));
        return GSYNC_OK;
    }
    if (ordinal == ALL_ORDINALS && gsync_device_backend_count(backend) > 0)
        return open_backend(coordinator, backend, copies);
    return open_copies(coordinator, backend, ordinal == ALL_ORDINALS ? 0 : ordinal, copies);
}

static gsync_status open_list(gsync_coordinator *coordinator, const char *list) {
    const char *at = list;
    do TRY(open_item(coordinator, list, &at));
    while (*at++ == ',');
    return GSYNC_OK;
}

/* Adds the devices of `list`, or if that is NULL the device of `config`. On failure it adds none. */
static gsync_status add(gsync_coordinator *coordinator, const char *list, const gsync_device_config *config) {
    if (!coordinator || coordinator->process != process_token()) return coordinator_check(coordinator);
    if (!LIST_EMPTY(&coordinator->arrays))
        return FAIL(GSYNC_ERR_STATE, "devices cannot be added while arrays exist");
    job_queue_drain(coordinator->dispatcher);
    int before = coordinator->count;
    struct thread_pool *old = coordinator->device_threads;
    gsync_status status = list ? open_list(coordinator, list) : open_one(coordinator, config);
    if (status == GSYNC_OK)
        status = thread_pool_create("gsync-driver", coordinator->count, NULL, &coordinator->device_threads);
    if (status == GSYNC_OK) thread_pool_destroy(old);
    else close_from(coordinator, before);
    return status;
}

gsync_status gsync_coordinator_initialize(gsync_coordinator *coordinator, const char *devices) {
    return add(coordinator, devices ? devices : "all", NULL);
}

gsync_status gsync_coordinator_add_device(gsync_coordinator *coordinator, const gsync_device_config *config) {
    return add(coordinator, NULL, config);
}

int gsync_coordinator_device_count(const gsync_coordinator *coordinator) {
    return coordinator ? coordinator->count : 0;
}

gsync_device *gsync_coordinator_device(const gsync_coordinator *coordinator, int index) {
    return coordinator && index >= 0 && index < coordinator->count ? coordinator->devices[index].device
                                                                   : NULL;
}

gsync_status gsync_coordinator_synchronize(gsync_coordinator *coordinator) {
    TRY(coordinator_check(coordinator));
    job_queue_drain(coordinator->dispatcher);
    gsync_status status = GSYNC_OK;
    for (int d = 0; d < coordinator->count; d++) {
        gsync_status finished =
            coordinator_blame(d, gsync_queue_synchronize(coordinator->devices[d].device, NULL));
        if (finished != GSYNC_OK) status = finished;
    }
    return status;
}
