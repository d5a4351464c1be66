/* A futex to sleep on until something changes, in private or shared memory. Ringing makes no system call
 * unless somebody sleeps.
 *
 *     ringer:  store the change;  event_count_notify
 *     sleeper: ticket = event_count_prepare;  look for the change;  event_count_wait if it is not there;
 * event_count_cancel
 *
 * Each side stores, fences and then loads what the other stores, so at least one sees the other. */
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
    /* Several times cheaper than mfence. Below the red zone, so that it waits for no store to a local. */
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
