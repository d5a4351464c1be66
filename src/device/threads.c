#include "device/threads.h"

#include <fenv.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/thread.h"
#include "base/types.h"
#include "os/cpu.h"

struct worker {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t posted_one, finished_one;
    struct worker_job *head, *tail;
    uint64_t posted, finished;
    bool stopping;
};

static void *serve(void *argument) {
    struct worker *worker = argument;
    fesetenv(FE_DFL_ENV); /* a thread inherits its creator's rounding and flush-to-zero modes */
    pthread_mutex_lock(&worker->lock);
    while (worker->head || !worker->stopping) {
        struct worker_job *job = worker->head;
        if (!job) {
            pthread_cond_wait(&worker->posted_one, &worker->lock);
            continue;
        }
        worker->head = job->next;
        pthread_mutex_unlock(&worker->lock);
        job->run(job);
        pthread_mutex_lock(&worker->lock);
        worker->finished++;
        pthread_cond_broadcast(&worker->finished_one);
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

gsync_status worker_create(const char *name, int cpu, struct worker **worker) {
    struct worker *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("a thread");
    *made = (struct worker){.lock = PTHREAD_MUTEX_INITIALIZER,
                            .posted_one = PTHREAD_COND_INITIALIZER,
                            .finished_one = PTHREAD_COND_INITIALIZER};
    gsync_status status = thread_start(name, serve, made, &made->thread);
    if (status != GSYNC_OK) {
        free(made);
        return status;
    }
    if (cpu != ANY_CPU) status = cpu_pin(made->thread, cpu);
    if (status == GSYNC_OK) *worker = made;
    else worker_destroy(made);
    return status;
}

void worker_destroy(struct worker *worker) {
    if (!worker) return;
    pthread_mutex_lock(&worker->lock);
    worker->stopping = true;
    pthread_cond_signal(&worker->posted_one);
    pthread_mutex_unlock(&worker->lock);
    pthread_join(worker->thread, NULL);
    free(worker);
}

uint64_t worker_post(struct worker *worker, struct worker_job *job) {
    job->next = NULL;
    pthread_mutex_lock(&worker->lock);
    *(worker->head ? &worker->tail->next : &worker->head) = job;
    worker->tail = job;
    uint64_t ticket = ++worker->posted;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->posted_one);
    return ticket;
}

bool worker_is_done(struct worker *worker, uint64_t ticket) {
    pthread_mutex_lock(&worker->lock);
    bool done = worker->finished >= ticket;
    pthread_mutex_unlock(&worker->lock);
    return done;
}

void worker_wait(struct worker *worker, uint64_t ticket) {
    pthread_mutex_lock(&worker->lock);
    if (ticket > worker->posted) ticket = worker->posted;
    while (worker->finished < ticket) pthread_cond_wait(&worker->finished_one, &worker->lock);
    pthread_mutex_unlock(&worker->lock);
}

void worker_drain(struct worker *worker) { worker_wait(worker, UINT64_MAX); }

struct helper {
    struct worker_job job;
    struct pool *pool;
    struct worker *worker;
    int thread;
};

struct pool {
    pthread_mutex_t turn;
    void (*run)(void *context, size_t item, int thread);
    void *context;
    size_t items;
    atomic_size_t next;
    int threads;
    struct helper helpers[];
};

static void take_items(struct worker_job *job) {
    const struct helper *helper = (struct helper *)job;
    struct pool *pool = helper->pool;
    for (size_t item; (item = atomic_fetch_add_explicit(&pool->next, 1, memory_order_relaxed)) < pool->items;)
        pool->run(pool->context, item, helper->thread);
}

gsync_status pool_create(const char *name, int threads, const int *cpus, struct pool **pool) {
    struct pool *made = calloc(1, sizeof *made + threads * sizeof *made->helpers);
    if (!made) return FAIL_MEMORY("threads");
    pthread_mutex_init(&made->turn, NULL);
    made->threads = threads;
    gsync_status status = GSYNC_OK;
    for (int t = 0; t < threads && status == GSYNC_OK; t++) {
        made->helpers[t] = (struct helper){.job.run = take_items, .pool = made, .thread = t};
        if (t > 0) status = worker_create(name, cpus ? cpus[t] : ANY_CPU, &made->helpers[t].worker);
    }
    if (status == GSYNC_OK) *pool = made;
    else pool_destroy(made);
    return status;
}

void pool_destroy(struct pool *pool) {
    if (!pool) return;
    for (int t = 1; t < pool->threads; t++) worker_destroy(pool->helpers[t].worker);
    free(pool);
}

void pool_run(struct pool *pool, size_t items, void (*run)(void *context, size_t item, int thread),
              void *context) {
    pthread_mutex_lock(&pool->turn);
    pool->run = run;
    pool->context = context;
    pool->items = items;
    atomic_store_explicit(&pool->next, 0, memory_order_relaxed);
    size_t threads = min_size(items, pool->threads);
    for (size_t t = 1; t < threads; t++) worker_post(pool->helpers[t].worker, &pool->helpers[t].job);
    take_items(&pool->helpers[0].job);
    for (size_t t = 1; t < threads; t++) worker_drain(pool->helpers[t].worker);
    pthread_mutex_unlock(&pool->turn);
}
