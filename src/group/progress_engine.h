/* Gets pending requests done. Whoever holds the baton drives them: a thread that waits for one, so that
 * it needs no hand-off, and else the worker's own thread, which starts with the first non-blocking call. */
#ifndef GROUP_PROGRESS_ENGINE_H
#define GROUP_PROGRESS_ENGINE_H

#include <gradsync/collectives.h>
#include <pthread.h>

#include "os/event_count.h"

struct progress_engine {
    _Atomic bool locked; /* the baton */
    _Atomic int pending;
    struct event_count work, finished;
    gsync_group *group;
    void (*progress)(gsync_group *group); /* finishes at least one request, unless relieved; there is one */

    /* A receive may be pending for hours, and would keep the baton with the worker's thread. So where there
     * is a way to wake that, a waiter relieves it. */
    void (*wake)(gsync_group *group);
    _Atomic bool wanted, in_background;
    _Atomic bool started, stopping;
    pthread_t thread;
};

static inline bool progress_try_lock(struct progress_engine *engine) {
    return !atomic_exchange(&engine->locked, true);
}

/* For a call that must come after all that are pending. */
static inline bool progress_try_lock_idle(struct progress_engine *engine) {
    return atomic_load(&engine->pending) == 0 && progress_try_lock(engine);
}

static inline void progress_unlock(struct progress_engine *engine) {
    atomic_exchange(&engine->locked, false);
    if (atomic_load(&engine->pending) == 0) return;
    event_count_notify(&engine->work);
    event_count_notify(&engine->finished);
}

/* For a driver with nothing to do but wait: whether it should return instead. */
static inline bool progress_should_yield(const struct progress_engine *engine) {
    return atomic_load(&engine->in_background) && atomic_load(&engine->wanted);
}

/* Has the thread take up a request that nobody waits for. */
static inline void progress_wake_thread(struct progress_engine *engine) {
    atomic_store(&engine->wanted, false);
    event_count_notify(&engine->work);
}

/* Makes sure that the thread runs, or else fails the group. */
gsync_status progress_start(struct progress_engine *engine);

/* Returns once `done` is set, driving whenever nobody else does. */
void progress_await(struct progress_engine *engine, const _Atomic bool *done);

/* Finishes what is pending, and ends the thread. */
void progress_stop(struct progress_engine *engine);

#endif
