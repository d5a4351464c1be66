#include "group/progress_engine.h"

#include "base/clock.h"
#include "base/thread.h"
#include "group/state.h"

/* A thread that has just waited is likely to wait again soon. The progress thread stays away for this long,
 * because waking it for the moment in between would cost more than a message. */
static const int64_t YIELD_TO_WAITER_NS = 200 * NS_PER_US;

static bool can_progress(const struct progress_engine *engine) {
    return atomic_load(&engine->pending) > 0 && !atomic_load(&engine->locked);
}

/* `done` is NULL unless the caller waits for a request. It is checked again under the progress lock, because
 * the previous holder may just have set it, and the next request may take long. */
static bool progress_once(struct progress_engine *engine, const _Atomic bool *done) {
    if (!can_progress(engine) || !progress_try_lock(engine)) return false;
    if (!done) atomic_store(&engine->in_background, true);
    if (atomic_load(&engine->pending) > 0 && !(done && atomic_load(done))) engine->progress(engine->group);
    if (!done) atomic_store(&engine->in_background, false);
    progress_unlock(engine);
    return true;
}

static void *serve(void *argument) {
    struct progress_engine *engine = argument;
    while (!atomic_load(&engine->stopping)) {
        while (atomic_exchange(&engine->wanted, false)) clock_sleep(YIELD_TO_WAITER_NS);
        if (progress_once(engine, NULL)) continue;
        uint32_t ticket = event_count_prepare(&engine->work);
        if (!can_progress(engine) && !atomic_load(&engine->stopping))
            event_count_wait(&engine->work, ticket, 3600 * NS_PER_S);
        event_count_cancel(&engine->work);
    }
    return NULL;
}

gsync_status progress_start(struct progress_engine *engine) {
    if (atomic_load(&engine->started)) return GSYNC_OK;
    pthread_mutex_lock(&engine->group->lock);
    gsync_status status = atomic_load(&engine->started)
                              ? GSYNC_OK
                              : thread_start("gsync-requests", serve, engine, &engine->thread);
    atomic_store(&engine->started, status == GSYNC_OK);
    pthread_mutex_unlock(&engine->group->lock);
    return status == GSYNC_OK ? status : health_fail(engine->group->health, status);
}

/* Asks the progress thread for the progress lock. Another thread may be destroying the group, so the group's
 * lock keeps progress_stop from returning during the call to `wake`. */
static void request_lock(struct progress_engine *engine) {
    atomic_store(&engine->wanted, true);
    if (!atomic_load(&engine->in_background)) return;
    pthread_mutex_lock(&engine->group->lock);
    if (atomic_load(&engine->in_background)) engine->wake(engine->group);
    pthread_mutex_unlock(&engine->group->lock);
}

/* The holder of the progress lock may share this thread's core, so this hardly spins. */
void progress_await(struct progress_engine *engine, const _Atomic bool *done) {
    struct backoff backoff = {.wait_policy = WAIT_THROTTLED};
    while (!atomic_load(done)) {
        if (engine->wake) request_lock(engine);
        if (progress_once(engine, done) || backoff_spin(&backoff)) continue;
        if (thread_interrupted()) gsync_group_abort(engine->group, "interrupted");
        uint32_t ticket = event_count_prepare(&engine->finished);
        if (!atomic_load(done) && !can_progress(engine))
            event_count_wait(&engine->finished, ticket, CHECK_INTERVAL_NS);
        event_count_cancel(&engine->finished);
    }
}

void progress_stop(struct progress_engine *engine) {
    atomic_store(&engine->stopping, true);
    event_count_notify(&engine->work);
    if (atomic_load(&engine->started)) pthread_join(engine->thread, NULL);
    atomic_store(&engine->wanted, false);
    while (atomic_load(&engine->pending) > 0 || atomic_load(&engine->locked))
        if (!progress_once(engine, NULL)) clock_sleep(NS_PER_MS);
    pthread_mutex_lock(&engine->group->lock);
    pthread_mutex_unlock(&engine->group->lock);
}
