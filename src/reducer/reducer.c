/* A reducer's life: what it allocates, and how it takes up a group. */
#include "reducer/reducer.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/sized.h"
#include "base/thread.h"
#include "base/types.h"
#include "group/group.h"
#include "os/fd.h"

gsync_status reducer_check_idle(gsync_reducer *reducer) {
    if (!reducer) return FAIL(GSYNC_ERR_ARGUMENT, "the reducer is NULL");
    pthread_mutex_lock(&reducer->mutex);
    bool marking = reducer->marking;
    pthread_mutex_unlock(&reducer->mutex);
    if (!marking) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE,
                "tensors are marked ready: end that step with gsync_reducer_synchronize_all");
}

gsync_status reducer_check_use(const gsync_reducer *reducer, enum use use) {
    static const char *const USES[] = {"nothing", "flat buffers", "a list of tensors", "an optimizer"};
    if (reducer->use == USE_OPTIMIZER) return FAIL(GSYNC_ERR_STATE, "this reducer serves an optimizer");
    bool keeps_state = reducer_compresses(reducer) || reducer->settings.config.async_updates;
    if (!keeps_state || reducer->use == USE_NONE || reducer->use == use) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE, "this reducer keeps state between steps for %s: create another for %s",
                USES[reducer->use], USES[use]);
}

void reducer_set_step(gsync_reducer *reducer, uint64_t step) {
    pthread_mutex_lock(&reducer->mutex);
    reducer->step = step;
    pthread_mutex_unlock(&reducer->mutex);
}

gsync_status reducer_fail_all(gsync_reducer *reducer, gsync_status status) {
    return status == GSYNC_OK ? GSYNC_OK : health_fail(group_health(reducer->group), status);
}

static size_t largest_bucket_bytes(const gsync_reducer *reducer) {
    const struct plan_limits *limits = &reducer->list.plan.limits;
    return min_size(limits->bucket_bytes, max_size(limits->count, 1) * sizeof(double));
}

static size_t largest_bucket_count(const gsync_reducer *reducer) {
    const struct plan_limits *limits = &reducer->list.plan.limits;
    return max_size(1, min_size(limits->count, limits->bucket_bytes / dtype_size(GSYNC_F16)));
}

static gsync_status create_space(gsync_reducer *reducer, size_t max_count) {
    const gsync_reducer_config *config = &reducer->settings.config;
    struct space_needs needs = {.shared = true, .show_gathered = config->on_gathered != NULL};
    if (config->strategy == GSYNC_STRATEGY_ALLGATHER) needs.gather_bytes = largest_bucket_bytes(reducer);
    if (reducer_compresses(reducer)) {
        needs.residual_count = max_size(max_count, 1);
        needs.bucket_count = largest_bucket_count(reducer);
    }
    if (reducer->settings.compression.codec == CODEC_TOPK) {
        needs.topk_count = min_size(max_count, INT32_MAX);
        needs.k = compression_k(reducer->settings.compression.ratio, needs.topk_count);
    }
    if (!config->exchange) return space_create_host(&needs, &reducer->space);
    TRY(space_create_device(config->exchange, &needs, &reducer->space));
    if (!config->shard_only || reducer->space->devices == 1) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "shard_only needs one device for each rank, not %d",
                reducer->space->devices);
}

/* All that needs no group. */
static gsync_status allocate(gsync_reducer *reducer, size_t max_count) {
    const gsync_reducer_config *config = &reducer->settings.config;
    struct plan_limits limits = {config->max_tensors, max_count, config->bucket_bytes, config->dense_below};
    TRY(plan_init(&reducer->list.plan, &limits));
    limits.tensors = 1;
    TRY(plan_init(&reducer->flat.plan, &limits));
    TRY(create_space(reducer, max_count));

    size_t devices = (size_t)reducer->space->devices;
    reducer->list.bindings = calloc(config->max_tensors * devices, sizeof(struct binding));
    reducer->flat.bindings = calloc(devices, sizeof(struct binding));
    reducer->progress.unmarked = calloc(config->max_tensors, sizeof(size_t));
    if (!reducer->list.bindings || !reducer->flat.bindings || !reducer->progress.unmarked)
        return FAIL_MEMORY("the list of tensors");
    TRY(trace_open(&reducer->trace));

    if (config->no_overlap && !config->async_updates) return GSYNC_OK;
    TRY(thread_start("gsync-reducer", pass_thread, reducer, &reducer->thread));
    reducer->has_thread = true;
    return GSYNC_OK;
}

/* Compares the settings, and brings a rank that has just joined to the step of the others. This runs on the
 * caller's group, since the duplicate is made from those very settings. */
static gsync_status agree_on_settings(gsync_reducer *reducer, gsync_group *group) {
    struct facts facts = {"the reducers' configs", settings_fact, &reducer->settings};
    uint64_t step = reducer->step;
    TRY(agree_on_facts(group, &facts, facts_digest(&facts), &step));
    reducer_set_step(reducer, step);
    return GSYNC_OK;
}

static void leave_group(gsync_reducer *reducer, gsync_group *next) {
    if (reducer->compressor) compressor_destroy(reducer->compressor);
    reducer->compressor = NULL;
    if (reducer->space) reducer->space->calls->detach(reducer->space);
    gsync_group *old = reducer->group;
    pthread_mutex_lock(&reducer->mutex);
    reducer->group = next;
    pthread_mutex_unlock(&reducer->mutex);
    gsync_group_destroy(old);
}

static gsync_status reserve_flights(gsync_reducer *reducer, size_t bytes) {
    if (!reducer->settings.config.async_updates || reducer->use == USE_OPTIMIZER) return GSYNC_OK;
    reducer->space->slab_bytes = bytes;
    TRY(slab_reserve(reducer->space, bytes, &reducer->flights[0]));
    return slab_reserve(reducer->space, bytes, &reducer->flights[1]);
}

/* A shard is one run of a tensor, so with shard_only a tensor is packed whole. A flat buffer never is. */
static gsync_status reserve_for_shards(gsync_reducer *reducer, const struct plan *plan) {
    size_t bytes = 0;
    for (size_t i = 0; plan == &reducer->list.plan && i < plan->bucket_count; i++)
        bytes = max_size(bytes, plan->buckets[i].count * dtype_size(plan->buckets[i].dtype));
    return slab_reserve(reducer->space, bytes, &reducer->staging);
}

gsync_status reducer_reserve(gsync_reducer *reducer, struct layout *layout, bool was_bound) {
    struct plan *plan = &layout->plan;
    gsync_status status = reducer->settings.config.shard_only ? reserve_for_shards(reducer, plan)
                                                              : reserve_flights(reducer, plan->slab_bytes);
    if (status != GSYNC_OK) plan->bound = was_bound;
    return status;
}

static gsync_status equip(gsync_reducer *reducer) {
    const gsync_reducer_config *config = &reducer->settings.config;
    struct space *space = reducer->space;
    reducer->list_compared = false;
    TRY(space->calls->attach(space, reducer->group));
    TRY(tuner_init(&reducer->tuner, reducer->group, config->adapt_interval));
    if (reducer_compresses(reducer)) {
        struct compressor_config wanted = {reducer->settings.compression, largest_bucket_count(reducer),
                                           .interval = config->adapt_interval};
        TRY(compressor_create(reducer->group, &wanted, &reducer->compressor));
    }
    pthread_mutex_lock(&reducer->mutex);
    reducer->device_path = space->calls->path(space);
    pthread_mutex_unlock(&reducer->mutex);

    TRY(slab_reserve(space, largest_bucket_bytes(reducer), &reducer->staging));
    return reserve_flights(reducer, plan_slab_limit(&reducer->list.plan.limits, config->element_size));
}

/* Creating and moving make the same collectives, so that a rank can join the others. */
static gsync_status take_up_group(gsync_reducer *reducer, gsync_group *group) {
    const gsync_reducer_config *config = &reducer->settings.config;
    TRY(agree_on_settings(reducer, group));
    gsync_group_config changes = GSYNC_INIT(gsync_group_config);
    changes.algorithm = config->algorithm;
    changes.local_group_size = config->local_group_size;
    changes.pipeline_depth = config->pipeline_depth;
    changes.checksum = config->checksum;
    changes.timeout_ms = config->timeout_ms;
    gsync_group *duplicate;
    TRY(gsync_group_duplicate(group, &changes, &duplicate));
    leave_group(reducer, duplicate);
    return reducer_fail_all(reducer, equip(reducer));
}

static void begin_trace(gsync_reducer *reducer) {
    const struct health *health = group_health(reducer->group);
    int member = health->members[health->rank];
    char name[32];
    snprintf(name, sizeof name, "rank %d", member);
    trace_begin(reducer->trace, job_member(health->job, 0)->process, member, name, reducer->step > 0);
}

static gsync_status set_up(gsync_reducer *reducer, gsync_group *group, const gsync_reducer_config *config,
                           size_t max_count) {
    TRY(settings_resolve(config, group, &reducer->settings));
    gsync_status status = allocate(reducer, max_count);
    if (status == GSYNC_ERR_ARGUMENT) return status;
    if (status != GSYNC_OK) return health_fail(group_health(group), status);
    TRY(take_up_group(reducer, group));
    begin_trace(reducer);
    return GSYNC_OK;
}

gsync_status gsync_reducer_create(gsync_group *group, const gsync_reducer_config *config, size_t max_count,
                                  gsync_reducer **reducer) {
    if (!group || !reducer) return FAIL(GSYNC_ERR_ARGUMENT, "the group or the reducer to set is NULL");
    if (max_count > ELEMENTS_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "max_count is %zu: the limit is 2^48", max_count);
    gsync_reducer *created = calloc(1, sizeof *created);
    if (!created) return health_fail(group_health(group), FAIL_MEMORY("a reducer"));
    created->process = process_token();
    pthread_mutex_init(&created->mutex, NULL);
    pthread_cond_init(&created->work_arrived, NULL);
    pthread_cond_init(&created->work_done, NULL);
    gsync_status status = set_up(created, group, config, max_count);
    if (status == GSYNC_OK) {
        *reducer = created;
        return GSYNC_OK;
    }
    struct saved_error error;
    error_save(status, &error);
    gsync_reducer_destroy(created);
    return error_restore(&error);
}

static void stop_thread(gsync_reducer *reducer) {
    pthread_mutex_lock(&reducer->mutex);
    reducer->stopping = true;
    pthread_cond_signal(&reducer->work_arrived);
    pthread_mutex_unlock(&reducer->mutex);
    pthread_join(reducer->thread, NULL);
}

void gsync_reducer_destroy(gsync_reducer *reducer) {
    if (!reducer || reducer->process != process_token()) return;
    pass_give_up(reducer);
    if (reducer->has_thread) stop_thread(reducer);
    trace_close(reducer->trace);
    leave_group(reducer, NULL);
    if (reducer->space) {
        struct slab *slabs[] = {&reducer->staging, &reducer->views, &reducer->flights[0],
                                &reducer->flights[1]};
        for (size_t i = 0; i < COUNT_OF(slabs); i++) slab_release(reducer->space, slabs[i]);
        reducer->space->calls->destroy(reducer->space);
    }
    plan_release(&reducer->list.plan);
    plan_release(&reducer->flat.plan);
    free(reducer->list.bindings);
    free(reducer->flat.bindings);
    free(reducer->progress.unmarked);
    pthread_cond_destroy(&reducer->work_arrived);
    pthread_cond_destroy(&reducer->work_done);
    pthread_mutex_destroy(&reducer->mutex);
    free(reducer);
}

void reducer_forget(gsync_reducer *reducer) {
    reducer->use = USE_NONE;
    if (reducer_compresses(reducer))
        reducer_fail_all(reducer, reducer->space->calls->residual_clear(reducer->space));
    if (reducer->views.bytes || !reducer->list.plan.bound) return;
    memset(reducer->list.bindings, 0,
           layout_bindings(reducer, &reducer->list) * sizeof *reducer->list.bindings);
    reducer->list.plan.bound = reducer->list_compared = false;
}

gsync_status reducer_move(gsync_reducer *reducer, gsync_group *group) {
    parts_settle(reducer);
    pass_give_up(reducer);
    reducer->flight = FLIGHT_NONE;
    return take_up_group(reducer, group);
}

gsync_status gsync_reducer_move(gsync_reducer *reducer, gsync_group *group) {
    if (!reducer || !group) return FAIL(GSYNC_ERR_ARGUMENT, "the reducer or the group is NULL");
    if (reducer->use == USE_OPTIMIZER)
        return FAIL(GSYNC_ERR_STATE, "this reducer serves an optimizer: call gsync_optimizer_move");
    gsync_status status = reducer_move(reducer, group);
    pass_settle(reducer, false, false);
    return status;
}

gsync_status gsync_reducer_get_config(const gsync_reducer *reducer, gsync_reducer_config *config) {
    if (!reducer) return FAIL(GSYNC_ERR_ARGUMENT, "the reducer is NULL");
    return sized_write("gsync_reducer_config", &reducer->settings.config, sizeof reducer->settings.config,
                       config);
}

gsync_status gsync_reducer_set_queues(gsync_reducer *reducer, gsync_queue *const *queues) {
    if (!reducer) return FAIL(GSYNC_ERR_ARGUMENT, "the reducer is NULL");
    for (int device = 0; device < reducer->space->devices; device++)
        reducer->space->queues[device] = queues ? queues[device] : NULL;
    return GSYNC_OK;
}
