/* An event count lets a thread sleep until a lock-free condition holds, as a condition variable does for a
 * locked one. It is a futex, so it works in private and in shared memory. A notification makes no system call
 * unless somebody sleeps.
 *
 *     notifier                    waiter
 *     store the change            ticket = event_count_prepare()
 *     event_count_notify()        if the change is not there: event_count_wait(ticket)
 *                                 event_count_cancel()
 *
 * Each side stores, fences, and then loads what the other side stores. So at least one sees the other, and no
 * wake-up is lost. */
#ifndef OS_EVENT_COUNT_H
#define OS_EVENT_COUNT_H

#include <stdatomic.h>
#include <stdint.h>

struct event_count {
    _Atomic uint32_t ticket, sleepers;
};

/* Orders earlier stores before later loads. */
static inline void full_fence(void) {
#if defined(__x86_64__)
    /* A locked instruction is several times cheaper than mfence. Its operand lies below the red zone, so that
     * it does not wait for a store to a local variable. */
    __asm__ volatile("lock orl $0, -132(%%rsp)" ::: "memory", "cc");
#else
    __sync_synchronize();
#endif
}

void event_count_wake(struct event_count *event_count);
void event_count_wait(struct event_count *event_count, uint32_t ticket, int64_t ns);

static inline void event_count_notify(struct event_count *event_count) {
    full_fence();
    if (atomic_load_explicit(&event_count->sleepers, memory_order_relaxed)) event_count_wake(event_count);
}

static inline uint32_t event_count_prepare(struct event_count *event_count) {
    atomic_fetch_add(&event_count->sleepers, 1);
    full_fence();
    return atomic_load(&event_count->ticket);
}

static inline void event_count_cancel(struct event_count *event_count) {
    atomic_fetch_sub(&event_count->sleepers, 1);
}

#endif
