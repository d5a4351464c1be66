/* The two ways in which devices and the coordinator use threads. */
#ifndef DEVICE_THREADS_H
#define DEVICE_THREADS_H

#include <gradsync/core.h>

/* A thread that runs jobs in the order of their posting. */
struct worker;

struct worker_job {
    void (*run)(struct worker_job *job); /* may free the job */
    struct worker_job *next;
};

enum { ANY_CPU = -1 };

gsync_status worker_create(const char *name, int cpu, struct worker **worker);
void worker_destroy(struct worker *worker); /* after its jobs; accepts NULL */

/* Returns the job's ticket. */
uint64_t worker_post(struct worker *worker, struct worker_job *job);
bool worker_is_done(struct worker *worker, uint64_t ticket);
void worker_wait(struct worker *worker, uint64_t ticket);
void worker_drain(struct worker *worker);

/* Threads that share the items of a loop. The caller of pool_run is thread 0, and loops take turns. */
struct pool;

/* `cpus` is NULL, or has an entry for each thread, of which the first is the caller's own business. */
gsync_status pool_create(const char *name, int threads, const int *cpus, struct pool **pool);
void pool_destroy(struct pool *pool); /* accepts NULL */
void pool_run(struct pool *pool, size_t items, void (*run)(void *context, size_t item, int thread),
              void *context);

#endif
