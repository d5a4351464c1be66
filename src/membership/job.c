#include <stdlib.h>

#include "membership/state.h"
#include "os/fd.h"
#include "os/wakeup.h"

gsync_status job_allocate(const struct bootstrap_config *plan, struct job **job) {
    struct job *made = calloc(1, sizeof *made);
    if (!made) return FAIL_MEMORY("the job");
    atomic_init(&made->references, 1);
    made->plan = *plan;
    made->wake = made->venue.listener = -1;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->changed, NULL);
    made->peers = calloc((size_t)plan->size, sizeof *made->peers);
    made->contacts = calloc((size_t)plan->size, sizeof *made->contacts);
    made->homes = calloc((size_t)plan->launch_size, sizeof *made->homes);
    gsync_status status = lobby_open(&made->lobby, &plan->pass, NULL, NULL, made);
    if (!made->peers || !made->contacts || !made->homes) status = FAIL_MEMORY("the job");
    if (status == GSYNC_OK) *job = made;
    else job_release(made);
    return status;
}

gsync_status job_create(const gsync_group_config *config, struct job **job) {
    struct bootstrap_config plan;
    TRY(bootstrap_read(config, &plan));
    return job_form(&plan, NULL, NULL, job);
}

void job_retain(struct job *job) { atomic_fetch_add(&job->references, 1); }

void job_release(struct job *job) {
    if (!job || atomic_fetch_sub(&job->references, 1) > 1) return;
    job_stop_finding(job);
    sentry_stop(job);
    lobby_close(&job->lobby);
    connection_close_parked(job, NULL);
    for (int i = 0; i < job->link_count; i++) link_free(job->links[i]);
    fd_close(&job->wake);
    pthread_cond_destroy(&job->changed);
    pthread_mutex_destroy(&job->lock);
    free(job->links);
    free(job->contacts);
    free(job->homes);
    free(job->peers);
    free(job);
}

uint64_t job_nonce(const struct job *job) { return job->pass.tag; }

int job_size(const struct job *job) { return job->plan.size; }

int job_self(const struct job *job) { return job->plan.rank; }

const struct job_member *job_member(const struct job *job, int member) { return &job->peers[member].member; }

const struct address *job_address(const struct job *job, int member, enum route route) {
    return route == ROUTE_UNIX ? &job->peers[member].local : &job->peers[member].network;
}

const struct address *job_control_address(const struct job *job, int member) {
    bool local = job_member(job, member)->host == job_member(job, job->plan.rank)->host;
    return job_address(job, member, local ? ROUTE_UNIX : ROUTE_TCP);
}

void job_wake(struct job *job) { wakeup_signal(job->wake); }
