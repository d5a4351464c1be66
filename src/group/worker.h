/* Gets pending requests done. Whoever holds the baton drives them: a thread that waits for one, so that
 * it needs no hand-off, and else the worker's own thread, which starts with the first non-blocking call. */
#ifndef GROUP_WORKER_H
#define GROUP_WORKER_H

#include <gradsync/collectives.h>
#include <pthread.h>

#include "base/bell.h"

struct worker {
    _Atomic bool driven; /* the baton */
    _Atomic int pending;
    struct bell work, finished;
    gsync_group *group;
    void (*drive)(gsync_group *group); /* finishes at least one request; there is one */
    _Atomic bool started, stopping;
    pthread_t thread;
};

static inline bool worker_take(struct worker *worker) { return !atomic_exchange(&worker->driven, true); }

static inline void worker_give(struct worker *worker) {
    atomic_exchange(&worker->driven, false);
    if (atomic_load(&worker->pending) == 0) return;
    bell_ring(&worker->work);
    bell_ring(&worker->finished);
}

/* Makes sure that the thread runs. */
gsync_status worker_start(struct worker *worker);

/* Returns once `done` is set, driving whenever nobody else does. */
void worker_await(struct worker *worker, const _Atomic bool *done);

/* Finishes what is pending, and ends the thread. */
void worker_stop(struct worker *worker);

#endif
