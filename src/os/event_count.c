#include "os/event_count.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

void bell_wake(struct bell *bell) {
    atomic_fetch_add(&bell->ticket, 1);
    syscall(SYS_futex, &bell->ticket, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void bell_sleep(struct bell *bell, uint32_t ticket, int64_t ns) {
    struct timespec limit = clock_timespec(ns);
    syscall(SYS_futex, &bell->ticket, FUTEX_WAIT, ticket, &limit, NULL, 0);
}
