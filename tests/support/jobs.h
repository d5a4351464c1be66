/* Gives test ranks a job and group health, without the group layer above them. */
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

static inline struct health *create_health(struct job *job, uint64_t id, int64_t timeout_ms,
                                           struct health *sibling) {
    int members[TEST_RANKS_MAX];
    for (int member = 0; member < job_size(job); member++) members[member] = member;
    struct health *health;
    CHECK_OK(health_create(job, id, members, job_size(job), timeout_ms, sibling, &health));
    return health;
}

/* The result holds the only reference to its job. */
static inline struct health *open_world(const struct rank *self) {
    struct job *job;
    CHECK_OK(create_job(self, &job));
    struct health *health = create_health(job, WORLD_ID, self->config.timeout_ms, NULL);
    job_release(job);
    return health;
}

/* Waits as a transport does for data that never comes. */
static inline gsync_status wait_in(struct health *health, struct call_signature call, int rank) {
    atomic_store(&health->started, call.number);
    struct watchdog watchdog = {0};
    for (;; clock_sleep(2 * NS_PER_MS)) TRY(watchdog_check(health, &call, rank, &watchdog));
}

static inline struct call_signature barrier_call(uint64_t number) {
    return (struct call_signature){.number = number};
}

/* A barrier outside the library for `count` of the ranks. It works once in a run, and uses the start of
 * `shared`. */
static inline void barrier_of_some(const struct rank *self, int count) {
    atomic_int *arrived = self->shared;
    atomic_fetch_add(arrived, 1);
    while (atomic_load(arrived) < count) clock_sleep(NS_PER_MS);
}

#endif
