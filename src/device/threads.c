#include "device/threads.h"

#include <fenv.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/thread.h"
#include "base/types.h"
#include "os/cpu.h"

struct job_queue {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t posted_one, finished_one;
    struct queued_job *head, *tail;
    uint64_t posted, finished;
    bool stopping;
};

static void *run_jobs(void *argument) {
    struct job_queue *jobs = argument;
    fesetenv(FE_DFL_ENV); /* a thread inherits its creator's rounding and flush-to-zero modes */
    pthread_mutex_lock(&jobs->lock);
    while (jobs->head || !jobs->stopping) {
        struct queued_job *job = jobs->head;
        if (!job) {
            pthread_cond_wait(&jobs->posted_one, &jobs->lock);
            continue;
        }
        jobs->head = job->next;
        pthread_mutex_unlock(&jobs->lock);
        job->run(job);
        pthread_mutex_lock(&jobs->lock);
        jobs->finished++;
        pthread_cond_broadcast(&jobs->finished_one);
    }
    pthread_mutex_unlock(&jobs->lock);
    return NULL;
}

gsync_status job_queue_create(const char *name, int cpu, struct job_queue **jobs) {
    struct job_queue *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("a thread");
    *made = (struct job_queue){.lock = PTHREAD_MUTEX_INITIALIZER,
                               .posted_one = PTHREAD_COND_INITIALIZER,
                               .finished_one = PTHREAD_COND_INITIALIZER};
    gsync_status status = thread_start(name, run_jobs, made, &made->thread);
    if (status != GSYNC_OK) {
        free(made);
        return status;
    }
    if (cpu != ANY_CPU) status = cpu_pin(made->thread, cpu);
    if (status == GSYNC_OK) *jobs = made;
    else job_queue_destroy(made);
    return status;
}

void job_queue_destroy(struct job_queue *jobs) {
    if (!jobs) return;
    pthread_mutex_lock(&jobs->lock);
    jobs->stopping = true;
    pthread_cond_signal(&jobs->posted_one);
    pthread_mutex_unlock(&jobs->lock);
    pthread_join(jobs->thread, NULL);
    free(jobs);
}

uint64_t job_queue_post(struct job_queue *jobs, struct queued_job *job) {
    job->next = NULL;
    pthread_mutex_lock(&jobs->lock);
    *(jobs->head ? &jobs->tail->next : &jobs->head) = job;
    jobs->tail = job;
    uint64_t ticket = ++jobs->posted;
    pthread_mutex_unlock(&jobs->lock);
    pthread_cond_signal(&jobs->posted_one);
    return ticket;
}

bool job_queue_is_done(struct job_queue *jobs, uint64_t ticket) {
    pthread_mutex_lock(&jobs->lock);
    bool done = jobs->finished >= ticket;
    pthread_mutex_unlock(&jobs->lock);
    return done;
}

void job_queue_wait(struct job_queue *jobs, uint64_t ticket) {
    pthread_mutex_lock(&jobs->lock);
    if (ticket > jobs->posted) ticket = jobs->posted;
    while (jobs->finished < ticket) pthread_cond_wait(&jobs->finished_one, &jobs->lock);
    pthread_mutex_unlock(&jobs->lock);
}

void job_queue_drain(struct job_queue *jobs) { job_queue_wait(jobs, UINT64_MAX); }

struct pool_thread {
    struct queued_job job;
    struct thread_pool *pool;
    struct job_queue *jobs;
    int thread;
};

struct thread_pool {
    pthread_mutex_t call_lock;
    void (*run)(void *context, size_t item, int thread);
    void *context;
    size_t items;
    atomic_size_t next;
    int threads;
    struct pool_thread slots[];
};

static void take_items(struct queued_job *job) {
    const struct pool_thread *self = (struct pool_thread *)job;
    struct thread_pool *pool = self->pool;
    for (size_t item; (item = atomic_fetch_add_explicit(&pool->next, 1, memory_order_relaxed)) < pool->items;)
        pool->run(pool->context, item, self->thread);
}

gsync_status thread_pool_create(const char *name, int threads, const int *cpus, struct thread_pool **pool) {
    struct thread_pool *made = calloc(1, sizeof *made + threads * sizeof *made->slots);
    if (!made) return FAIL_MEMORY("threads");
    pthread_mutex_init(&made->call_lock, NULL);
    made->threads = threads;
    gsync_status status = GSYNC_OK;
    for (int t = 0; t < threads && status == GSYNC_OK; t++) {
        made->slots[t] = (struct pool_thread){.job.run = take_items, .pool = made, .thread = t};
        if (t > 0) status = job_queue_create(name, cpus ? cpus[t] : ANY_CPU, &made->slots[t].jobs);
    }
    if (status == GSYNC_OK) *pool = made;
    else thread_pool_destroy(made);
    return status;
}

void thread_pool_destroy(struct thread_pool *pool) {
    if (!pool) return;
    for (int t = 1; t < pool->threads; t++) job_queue_destroy(pool->slots[t].jobs);
    free(pool);
}

void thread_pool_run(struct thread_pool *pool, size_t items,
                     void (*run)(void *context, size_t item, int thread), void *context) {
    pthread_mutex_lock(&pool->call_lock);
    pool->run = run;
    pool->context = context;
    pool->items = items;
    atomic_store_explicit(&pool->next, 0, memory_order_relaxed);
    size_t threads = min_size(items, pool->threads);
    for (size_t t = 1; t < threads; t++) job_queue_post(pool->slots[t].jobs, &pool->slots[t].job);
    take_items(&pool->slots[0].job);
    for (size_t t = 1; t < threads; t++) job_queue_drain(pool->slots[t].jobs);
    pthread_mutex_unlock(&pool->call_lock);
}
