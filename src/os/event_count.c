#include "os/event_count.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

void event_count_wake(struct event_count *event_count) {
    atomic_fetch_add(&event_count->ticket, 1);
    syscall(SYS_futex, &event_count->ticket, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void event_count_wait(struct event_count *event_count, uint32_t ticket, int64_t ns) {
    struct timespec limit = clock_timespec(ns);
    syscall(SYS_futex, &event_count->ticket, FUTEX_WAIT, ticket, &limit, NULL, 0);
}
