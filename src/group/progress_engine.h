/* A progress engine completes pending requests. Whichever thread holds its progress lock does the work. That
 * is a thread that waits for a request if there is one, which saves a hand-off between threads. Otherwise it
 * is the engine's progress thread, which starts with the first non-blocking call. */
#ifndef GROUP_PROGRESS_ENGINE_H
#define GROUP_PROGRESS_ENGINE_H

#include <gradsync/collectives.h>
#include <pthread.h>

#include "os/event_count.h"

struct progress_engine {
    _Atomic bool locked; /* the progress lock */
    _Atomic int pending;
    struct event_count work, finished;
    gsync_group *group;
    void (*progress)(gsync_group *group); /* finishes at least one request, unless it yields */

    /* A receive may be pending for hours, and the progress thread would hold the lock all that time. If the
     * engine has a `wake` function, a waiter sets `wanted` and calls it, and the progress thread yields the
     * lock. */
    void (*wake)(gsync_group *group);
    _Atomic bool wanted, in_background;
    _Atomic bool started, stopping;
    pthread_t thread;
};

static inline bool progress_try_lock(struct progress_engine *engine) {
    return !atomic_exchange(&engine->locked, true);
}

/* Takes the lock only if nothing is pending, for a call that must run after all earlier ones. */
static inline bool progress_try_lock_idle(struct progress_engine *engine) {
    return atomic_load(&engine->pending) == 0 && progress_try_lock(engine);
}

static inline void progress_unlock(struct progress_engine *engine) {
    atomic_exchange(&engine->locked, false);
    if (atomic_load(&engine->pending) == 0) return;
    event_count_notify(&engine->work);
    event_count_notify(&engine->finished);
}

/* Returns whether a holder of the lock that is about to wait should return instead, to let a waiter take
 * over. */
static inline bool progress_should_yield(const struct progress_engine *engine) {
    return atomic_load(&engine->in_background) && atomic_load(&engine->wanted);
}

/* Has the progress thread take up a request that no thread waits for. */
static inline void progress_wake_thread(struct progress_engine *engine) {
    atomic_store(&engine->wanted, false);
    event_count_notify(&engine->work);
}

/* Starts the progress thread unless it runs already. An error fails the group. */
gsync_status progress_start(struct progress_engine *engine);

/* Returns once `done` is set, and makes progress whenever no other thread does. */
void progress_await(struct progress_engine *engine, const _Atomic bool *done);

/* Finishes what is pending, and ends the progress thread. */
void progress_stop(struct progress_engine *engine);

#endif
