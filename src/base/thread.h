/* The library's own threads, and how a waiting thread learns that it should give up. */
#ifndef BASE_THREAD_H
#define BASE_THREAD_H

#include <gradsync/core.h>
#include <pthread.h>

/* A sleeping thread wakes this often to look for failures and interrupts, so nobody has to wake it for them.
 */
#define CHECK_INTERVAL_NS INT64_C(20000000)

/* Starts a thread that blocks all signals, so that the program's handlers never run on it.
 * `name` has at most 15 characters. */
gsync_status thread_start(const char *name, void *(*run)(void *), void *argument, pthread_t *thread);

/* Returns whether thread_start made this thread. */
bool thread_is_background(void);

/* Waits like pthread_cond_wait, but for at most `ns` on the monotonic clock. */
void thread_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t ns);

/* Runs the check that this thread gave to gsync_set_interrupt_check, unless it ran a moment ago. The check is
 * the user's code, so the caller must hold no lock. */
bool thread_interrupted(void);

#endif
