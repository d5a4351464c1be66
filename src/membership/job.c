#include <stdlib.h>

#include "membership/state.h"
#include "os/fd.h"
#include "os/wakeup.h"

gsync_status job_allocate(const struct bootstrap_config *config, struct job **job) {
    struct job *made = calloc(1, sizeof *made);
    if (!made) return FAIL_MEMORY("the job");
    atomic_init(&made->references, 1);
    made->config = *config;
    made->wake = -1;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->changed, NULL);
    made->peers = calloc((size_t)config->size, sizeof *made->peers);
    bool has_machine =
        machine_init(&made->machine, config->rank, config->size, config->silence_ns, &JOB_OUTPUTS, made);
    gsync_status status = acceptor_open(&made->acceptor, &config->key, NULL, NULL, made);
    gsync_status rejoin = rejoin_state_init(made);
    if (rejoin != GSYNC_OK) status = rejoin;
    if (!made->peers || !has_machine) status = FAIL_MEMORY("the job");
    if (status == GSYNC_OK) *job = made;
    else job_release(made);
    return status;
}

gsync_status job_create(const gsync_group_config *config, struct job **job) {
    struct bootstrap_config bootstrap;
    TRY(bootstrap_read(config, &bootstrap));
    return job_form(&bootstrap, NULL, NULL, job);
}

void job_retain(struct job *job) { atomic_fetch_add(&job->references, 1); }

void job_release(struct job *job) {
    if (!job || atomic_fetch_sub(&job->references, 1) > 1) return;
    rejoin_state_free(job);
    detector_stop(job);
    acceptor_close(&job->acceptor);
    accept_queue_close(job, NULL);
    spares_close(job);
    while (job->control_count) control_remove(job, job->controls[0]);
    fd_close(&job->wake);
    pthread_cond_destroy(&job->changed);
    pthread_mutex_destroy(&job->lock);
    free(job->poll_fds);
    free(job->controls);
    machine_free(&job->machine);
    free(job->peers);
    free(job);
}

uint64_t job_nonce(const struct job *job) { return job->key.tag; }

bool job_is_encrypted(const struct job *job) { return job->config.key.encrypt; }

int64_t job_network_round_trip_ns(const struct job *job) { return job->network_round_trip_ns; }

int job_size(const struct job *job) { return job->config.size; }

int job_self(const struct job *job) { return job->config.rank; }

const struct job_member *job_member(const struct job *job, int member) { return &job->peers[member].member; }

const struct address *job_address(const struct job *job, int member, enum route route) {
    return route == ROUTE_UNIX ? &job->peers[member].local : &job->peers[member].network;
}

const struct address *job_control_address(const struct job *job, int member) {
    bool local = job_member(job, member)->host == job_member(job, job->config.rank)->host;
    return job_address(job, member, local ? ROUTE_UNIX : ROUTE_TCP);
}

struct host_contact job_contact(const struct job *job, int member) {
    return (struct host_contact){job->peers[member].network, job->peers[member].ports};
}

void job_wake(struct job *job) { wakeup_signal(job->wake); }
