#include "base/thread.h"

#include <errno.h>
#include <signal.h>

#include "base/clock.h"
#include "base/error.h"

static _Thread_local struct {
    bool (*check)(void *context);
    void *context;
    int64_t due;
} interrupt;

gsync_status thread_start(const char *name, void *(*run)(void *), void *argument, pthread_t *thread) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        errno = failure;
        return FAIL_ERRNO("cannot start the thread %s", name);
    }
    pthread_setname_np(*thread, name);
    return GSYNC_OK;
}

void thread_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t ns) {
    struct timespec until = clock_timespec(clock_ns() + ns);
    pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &until);
}

void gsync_set_interrupt_check(bool (*check)(void *context), void *context) {
    interrupt.check = check;
    interrupt.context = context;
    interrupt.due = 0;
}

bool thread_interrupted(void) {
    if (!interrupt.check) return false;
    int64_t now = clock_ns();
    if (now < interrupt.due) return false;
    interrupt.due = now + CHECK_INTERVAL_NS / 2;
    return interrupt.check(interrupt.context);
}
