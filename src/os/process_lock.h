/* A lock for state that belongs to the process, and that a forked child must start afresh. The child may
 * inherit it held by a thread that it does not have, so it records which process holds it. */
#ifndef OS_PROCESS_LOCK_H
#define OS_PROCESS_LOCK_H

#include <stdatomic.h>

#include "base/backoff.h"
#include "base/clock.h"
#include "os/fd.h"

struct process_lock {
    _Atomic uint64_t holder;
    uint64_t owner;
};

/* Takes the lock. Returns true the first time in each process, and the caller then resets the state. It must
 * not free that state, which may have been half changed at the fork. */
static inline bool process_lock(struct process_lock *lock) {
    uint64_t self = process_token();
    for (struct backoff backoff = {.wait_policy = WAIT_OVERSUBSCRIBED};
         atomic_exchange(&lock->holder, self) == self;)
        if (!backoff_spin(&backoff)) clock_sleep(backoff_nap(&backoff));
    bool first = lock->owner != self;
    lock->owner = self;
    return first;
}

static inline void process_unlock(struct process_lock *lock) {
    atomic_store_explicit(&lock->holder, 0, memory_order_release);
}

#endif
