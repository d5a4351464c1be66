#include "group/progress_engine.h"

#include "base/clock.h"
#include "base/thread.h"
#include "group/state.h"

/* A thread that has just waited is likely to do so again, and waking the worker's for the moment between
 * would cost more than a message. */
static const int64_t STAND_BACK_NS = 200 * NS_PER_US;

static bool can_drive(const struct worker *worker) {
    return atomic_load(&worker->pending) > 0 && !atomic_load(&worker->driven);
}

/* `done` is NULL if nobody waits. The last driver may just have set it, and the next request take long. */
static bool drive_once(struct worker *worker, const _Atomic bool *done) {
    if (!can_drive(worker) || !worker_take(worker)) return false;
    if (!done) atomic_store(&worker->in_background, true);
    if (atomic_load(&worker->pending) > 0 && !(done && atomic_load(done))) worker->drive(worker->group);
    if (!done) atomic_store(&worker->in_background, false);
    worker_give(worker);
    return true;
}

static void *serve(void *argument) {
    struct worker *worker = argument;
    while (!atomic_load(&worker->stopping)) {
        while (atomic_exchange(&worker->wanted, false)) clock_sleep(STAND_BACK_NS);
        if (drive_once(worker, NULL)) continue;
        uint32_t ticket = event_count_prepare(&worker->work);
        if (!can_drive(worker) && !atomic_load(&worker->stopping))
            event_count_wait(&worker->work, ticket, 3600 * NS_PER_S);
        event_count_cancel(&worker->work);
    }
    return NULL;
}

gsync_status worker_start(struct worker *worker) {
    if (atomic_load(&worker->started)) return GSYNC_OK;
    pthread_mutex_lock(&worker->group->lock);
    gsync_status status = atomic_load(&worker->started)
                              ? GSYNC_OK
                              : thread_start("gsync-requests", serve, worker, &worker->thread);
    atomic_store(&worker->started, status == GSYNC_OK);
    pthread_mutex_unlock(&worker->group->lock);
    return status == GSYNC_OK ? status : health_fail(worker->group->health, status);
}

/* Another thread may be destroying the group. The lock keeps worker_stop from returning during a kick. */
static void relieve(struct worker *worker) {
    atomic_store(&worker->wanted, true);
    if (!atomic_load(&worker->in_background)) return;
    pthread_mutex_lock(&worker->group->lock);
    if (atomic_load(&worker->in_background)) worker->kick(worker->group);
    pthread_mutex_unlock(&worker->group->lock);
}

/* The driver may share this thread's core, so this hardly spins. */
void worker_await(struct worker *worker, const _Atomic bool *done) {
    struct backoff backoff = {.wait_policy = WAIT_THROTTLED};
    while (!atomic_load(done)) {
        if (worker->kick) relieve(worker);
        if (drive_once(worker, done) || backoff_spin(&backoff)) continue;
        if (thread_interrupted()) gsync_group_abort(worker->group, "interrupted");
        uint32_t ticket = event_count_prepare(&worker->finished);
        if (!atomic_load(done) && !can_drive(worker))
            event_count_wait(&worker->finished, ticket, CHECK_INTERVAL_NS);
        event_count_cancel(&worker->finished);
    }
}

void worker_stop(struct worker *worker) {
    atomic_store(&worker->stopping, true);
    event_count_notify(&worker->work);
    if (atomic_load(&worker->started)) pthread_join(worker->thread, NULL);
    atomic_store(&worker->wanted, false);
    while (atomic_load(&worker->pending) > 0 || atomic_load(&worker->driven))
        if (!drive_once(worker, NULL)) clock_sleep(NS_PER_MS);
    pthread_mutex_lock(&worker->group->lock);
    pthread_mutex_unlock(&worker->group->lock);
}
