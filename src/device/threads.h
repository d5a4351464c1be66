/* The two threading tools of the host backend and the coordinator: a serial job queue and a fork-join
 * thread pool. */
#ifndef DEVICE_THREADS_H
#define DEVICE_THREADS_H

#include <gradsync/core.h>

/* A job queue has one thread, which runs the jobs in the order in which they were posted. */
struct job_queue;

struct queued_job {
    void (*run)(struct queued_job *job); /* may free the job */
    struct queued_job *next;
};

enum { ANY_CPU = -1 };

gsync_status job_queue_create(const char *name, int cpu, struct job_queue **jobs);
void job_queue_destroy(struct job_queue *jobs); /* waits for its jobs; accepts NULL */

/* Returns a ticket, with which to test or wait for the job. */
uint64_t job_queue_post(struct job_queue *jobs, struct queued_job *job);
bool job_queue_is_done(struct job_queue *jobs, uint64_t ticket);
void job_queue_wait(struct job_queue *jobs, uint64_t ticket);
void job_queue_drain(struct job_queue *jobs);

/* A thread pool runs a parallel loop with dynamic scheduling. The caller of thread_pool_run takes part as
 * thread 0, and concurrent loops run one after another. */
struct thread_pool;

/* `cpus` is NULL, or has a core for each thread. The pool does not pin thread 0, since that is the caller. */
gsync_status thread_pool_create(const char *name, int threads, const int *cpus, struct thread_pool **pool);
void thread_pool_destroy(struct thread_pool *pool); /* accepts NULL */
void thread_pool_run(struct thread_pool *pool, size_t items,
                     void (*run)(void *context, size_t item, int thread), void *context);

#endif
