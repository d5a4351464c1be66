#include "group/worker.h"

#include "base/clock.h"
#include "base/thread.h"
#include "group/state.h"

static bool can_drive(const struct worker *worker) {
    return atomic_load(&worker->pending) > 0 && !atomic_load(&worker->driven);
}

/* The last driver may just have set `done`, and the next request may take any time. */
static bool drive_once(struct worker *worker, const _Atomic bool *done) {
    if (!can_drive(worker) || !worker_take(worker)) return false;
    if (atomic_load(&worker->pending) > 0 && !(done && atomic_load(done))) worker->drive(worker->group);
    worker_give(worker);
    return true;
}

static void *serve(void *argument) {
    struct worker *worker = argument;
    while (!atomic_load(&worker->stopping)) {
        if (drive_once(worker, NULL)) continue;
        uint32_t ticket = bell_arm(&worker->work);
        if (!can_drive(worker) && !atomic_load(&worker->stopping))
            bell_sleep(&worker->work, ticket, 3600 * NS_PER_S);
        bell_disarm(&worker->work);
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
    return status;
}

/* The driver may share this thread's core, so this hardly spins. */
void worker_await(struct worker *worker, const _Atomic bool *done) {
    struct backoff backoff = {.pace = PACE_THROTTLED};
    while (!atomic_load(done)) {
        if (drive_once(worker, done) || backoff_spin(&backoff)) continue;
        if (thread_interrupted()) gsync_group_abort(worker->group, "interrupted");
        uint32_t ticket = bell_arm(&worker->finished);
        if (!atomic_load(done) && !can_drive(worker))
            bell_sleep(&worker->finished, ticket, CHECK_INTERVAL_NS);
        bell_disarm(&worker->finished);
    }
}

void worker_stop(struct worker *worker) {
    atomic_store(&worker->stopping, true);
    bell_ring(&worker->work);
    if (atomic_load(&worker->started)) pthread_join(worker->thread, NULL);
    while (atomic_load(&worker->pending) > 0 || atomic_load(&worker->driven))
        if (!drive_once(worker, NULL)) clock_sleep(NS_PER_MS);
}
