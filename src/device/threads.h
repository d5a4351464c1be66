/* The two ways in which devices and the coordinator use threads. */
#ifndef DEVICE_THREADS_H
#define DEVICE_THREADS_H

#include <gradsync/core.h>

/* A thread that runs jobs in the order of their posting. */
struct job_queue;

struct queued_job {
    void (*run)(struct queued_job *job); /* may free the job */
    struct queued_job *next;
};

enum { ANY_CPU = -1 };

gsync_status job_queue_create(const char *name, int cpu, struct job_queue **jobs);
void job_queue_destroy(struct job_queue *jobs); /* after its jobs; accepts NULL */

/* Returns the job's ticket. */
uint64_t job_queue_post(struct job_queue *jobs, struct queued_job *job);
bool job_queue_is_done(struct job_queue *jobs, uint64_t ticket);
void job_queue_wait(struct job_queue *jobs, uint64_t ticket);
void job_queue_drain(struct job_queue *jobs);

/* Threads that share the items of a loop. The caller of thread_pool_run is thread 0, and loops take turns. */
struct thread_pool;

/* `cpus` is NULL, or has an entry for each thread, of which the first is the caller's own business. */
gsync_status thread_pool_create(const char *name, int threads, const int *cpus, struct thread_pool **pool);
void thread_pool_destroy(struct thread_pool *pool); /* accepts NULL */
void thread_pool_run(struct thread_pool *pool, size_t items,
                     void (*run)(void *context, size_t item, int thread), void *context);

#endif
