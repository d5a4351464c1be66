/* Gets pending requests done. Whoever holds the baton drives them: a thread that waits for one, so that
 * it needs no hand-off, and else the worker's own thread, which starts with the first non-blocking call. */
#ifndef GROUP_PROGRESS_ENGINE_H
#define GROUP_PROGRESS_ENGINE_H

#include <gradsync/collectives.h>
#include <pthread.h>

#include "os/event_count.h"

struct worker {
    _Atomic bool driven; /* the baton */
    _Atomic int pending;
    struct event_count work, finished;
    gsync_group *group;
    void (*drive)(gsync_group *group); /* finishes at least one request, unless relieved; there is one */

    /* A receive may be pending for hours, and would keep the baton with the worker's thread. So where there
     * is a way to wake that, a waiter relieves it. */
    void (*kick)(gsync_group *group);
    _Atomic bool wanted, in_background;
    _Atomic bool started, stopping;
    pthread_t thread;
};

static inline bool worker_take(struct worker *worker) { return !atomic_exchange(&worker->driven, true); }

/* For a call that must come after all that are pending. */
static inline bool worker_take_idle(struct worker *worker) {
    return atomic_load(&worker->pending) == 0 && worker_take(worker);
}

static inline void worker_give(struct worker *worker) {
    atomic_exchange(&worker->driven, false);
    if (atomic_load(&worker->pending) == 0) return;
    event_count_notify(&worker->work);
    event_count_notify(&worker->finished);
}

/* For a driver with nothing to do but wait: whether it should return instead. */
static inline bool worker_is_relieved(const struct worker *worker) {
    return atomic_load(&worker->in_background) && atomic_load(&worker->wanted);
}

/* Has the thread take up a request that nobody waits for. */
static inline void worker_summon(struct worker *worker) {
    atomic_store(&worker->wanted, false);
    event_count_notify(&worker->work);
}

/* Makes sure that the thread runs, or else fails the group. */
gsync_status worker_start(struct worker *worker);

/* Returns once `done` is set, driving whenever nobody else does. */
void worker_await(struct worker *worker, const _Atomic bool *done);

/* Finishes what is pending, and ends the thread. */
void worker_stop(struct worker *worker);

#endif
