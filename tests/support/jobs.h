/* Jobs and watches for test ranks, without the group layer above them. */
#ifndef SUPPORT_JOBS_H
#define SUPPORT_JOBS_H

#include "base/clock.h"
#include "membership/health.h"
#include "support/ranks.h"

enum { WORLD_ID = 1, TEST_RANKS_MAX = 64 };

static inline gsync_status create_job(const struct rank *self, struct job **job) {
    gsync_group_config config = self->config;
    if (!config.silence_ms) config.silence_ms = 25000;
    return job_create(&config, job);
}

static inline struct watch *watch_all(struct job *job, uint64_t id, int64_t timeout_ms, struct watch *twin) {
    int members[TEST_RANKS_MAX];
    for (int member = 0; member < job_size(job); member++) members[member] = member;
    struct watch *watch;
    CHECK_OK(watch_create(job, id, members, job_size(job), timeout_ms, twin, &watch));
    return watch;
}

/* The watch holds the only reference to its job. */
static inline struct watch *open_world(const struct rank *self) {
    struct job *job;
    CHECK_OK(create_job(self, &job));
    struct watch *watch = watch_all(job, WORLD_ID, self->config.timeout_ms, NULL);
    job_release(job);
    return watch;
}

/* Waits as a transport does for data that never comes. */
static inline gsync_status wait_in(struct watch *watch, struct call_id call, int rank) {
    atomic_store(&watch->started, call.number);
    struct stall stall = {0};
    for (;; clock_sleep(2 * NS_PER_MS)) TRY(watch_stalled(watch, &call, rank, &stall));
}

static inline struct call_id barrier_call(uint64_t number) { return (struct call_id){.number = number}; }

/* meet_outside for `count` of the ranks, once in a run. It uses the start of `shared`. */
static inline void meet_some(const struct rank *self, int count) {
    atomic_int *arrived = self->shared;
    atomic_fetch_add(arrived, 1);
    while (atomic_load(arrived) < count) clock_sleep(NS_PER_MS);
}

#endif
