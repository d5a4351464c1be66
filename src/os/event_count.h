/* A futex to sleep on until something changes, in private or shared memory. Ringing makes no system call
 * unless somebody sleeps.
 *
 *     ringer:  store the change;  bell_ring
 *     sleeper: ticket = bell_arm;  look for the change;  bell_sleep if it is not there;  bell_disarm
 *
 * Each side stores, fences and then loads what the other stores, so at least one sees the other. */
#ifndef OS_EVENT_COUNT_H
#define OS_EVENT_COUNT_H

#include <stdatomic.h>
#include <stdint.h>

struct bell {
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

void bell_wake(struct bell *bell);
void bell_sleep(struct bell *bell, uint32_t ticket, int64_t ns);

static inline void bell_ring(struct bell *bell) {
    full_fence();
    if (atomic_load_explicit(&bell->sleepers, memory_order_relaxed)) bell_wake(bell);
}

static inline uint32_t bell_arm(struct bell *bell) {
    atomic_fetch_add(&bell->sleepers, 1);
    full_fence();
    return atomic_load(&bell->ticket);
}

static inline void bell_disarm(struct bell *bell) { atomic_fetch_sub(&bell->sleepers, 1); }

#endif
