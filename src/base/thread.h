/* The library's own threads, and how a waiting thread learns that it should give up. */
#ifndef BASE_THREAD_H
#define BASE_THREAD_H

#include <gradsync/core.h>
#include <pthread.h>

/* A sleeper looks for failures and interrupts this often, so nobody has to wake it for them. */
#define CHECK_INTERVAL_NS INT64_C(20000000)

/* The thread blocks all signals, so that the program's handlers never run on it.
 * `name` has at most 15 characters. */
gsync_status thread_start(const char *name, void *(*run)(void *), void *argument, pthread_t *thread);

/* Whether thread_start made this thread. */
bool thread_is_background(void);

/* pthread_cond_wait, for at most `ns` on the monotonic clock. */
void thread_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t ns);

/* Runs this thread's gsync_set_interrupt_check, at most once an interval. Call it with no lock held. */
bool thread_interrupted(void);

#endif
