#include "base/thread.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"

static _Thread_local struct {
    bool (*check)(void *context);
    void *context;
    int64_t due;
} interrupt;

static _Thread_local bool background;

struct start {
    void *(*run)(void *);
    void *argument;
};

static void *run_in_background(void *argument) {
    struct start start = *(struct start *)argument;
    free(argument);
    background = true;
    return start.run(start.argument);
}

bool thread_is_background(void) { return background; }

gsync_status thread_start(const char *name, void *(*run)(void *), void *argument, pthread_t *thread) {
    struct start *start = malloc(sizeof *start);
    if (!start) return FAIL_MEMORY("a thread");
    *start = (struct start){run, argument};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, run_in_background, start);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        free(start);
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
