/* The state of a running job, which the files of this layer share. job->lock guards all of it that changes
 * after the job has formed. The functions here need that lock held, unless they say otherwise. */
#ifndef MEMBERSHIP_STATE_H
#define MEMBERSHIP_STATE_H

#include <pthread.h>

#include "bootstrap/rendezvous.h"
#include "membership/control_connection.h"
#include "membership/rejoin_state.h"
#include "membership/spare_connections.h"
#include "net/acceptor.h"

/* The job keeps recent failures of groups that this rank has not created yet, and applies them when it does.
 */
struct group_failure {
    uint64_t domain, group;
    uint64_t finished; /* the origin's last collective of `group` */
    int origin;
    struct saved_error error;
};

enum { FAILURES_MAX = 16 };

struct job {
    atomic_int references;
    struct bootstrap_config config;
    struct peer_info *peers;
    struct job_key key;
    int64_t heartbeat_ns, network_round_trip_ns;

    struct rejoin_state rejoin;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    bool running, leaving;
    int wake;
    struct acceptor acceptor; /* only the job thread drives it */
    struct pollfd *poll_fds;  /* the job thread's too */
    int poll_capacity;        /* how many control connections fit in it */

    struct machine machine;
    struct control_connection **controls;
    int control_count;
    size_t control_capacity;
    int shortage; /* the errno for which a control connection could not be opened, or 0 */

    struct health *healths;
    struct accepted_connection *accepted;
    struct spare_connections spares;
    size_t failures_total; /* counts all that were added; the array is a ring */
    struct group_failure failures[FAILURES_MAX];
};

/* Runs the rendezvous and starts the job thread (job_init.c). The root may pass an endpoint that is already
 * open, which this closes. `endpoint` and `cancel` may be NULL. No lock is held. */
gsync_status job_form(const struct bootstrap_config *config, struct rendezvous_endpoint *endpoint,
                      const _Atomic gsync_status *cancel, struct job **job);

/* These are in job.c, and need no lock. The control address is the Unix socket for a member of this host, and
 * otherwise the TCP one. job_wake interrupts the job thread's poll. */
gsync_status job_allocate(const struct bootstrap_config *config, struct job **job);
const struct address *job_address(const struct job *job, int member, enum route route);
const struct address *job_control_address(const struct job *job, int member);
struct host_contact job_contact(const struct job *job, int member);
void job_wake(struct job *job);

/* These start and stop the job thread (job_thread.c). No lock is held. detector_await_overlay waits for
 * at most CHECK_INTERVAL_NS, so the caller repeats it until `*connected` is true. */
gsync_status detector_start(struct job *job);
gsync_status detector_await_overlay(struct job *job, struct deadline *deadline, bool *connected);
void detector_stop(struct job *job);

/* The job's side of its state machine (job_thread.c). job_advance tells the machine the time. A thread that
 * makes the machine send calls control_flush_all before it unlocks. */
extern const struct machine_outputs JOB_OUTPUTS;
void job_advance(struct job *job);

/* The accept queue holds data connections until job_take takes them (data_connection.c). accept_queue_add
 * takes over `*fd`. accept_queue_close closes those of one group, or of all if `group` is NULL. */
bool accept_queue_wants(const struct job *job, const struct connect_request *request);
void accept_queue_add(struct job *job, const struct connect_request *request, int *fd);
int accept_queue_count(const struct job *job, uint64_t group);
void accept_queue_close(struct job *job, const uint64_t *group);

/* Sets the options with which a data connection to `member` outlasts outages and idleness. No lock is needed.
 */
void data_connection_prepare(const struct job *job, int member, int fd);

/* With these, the machine hands health.c each message about a group, and each change of a peer's state. */
void health_receive(struct job *job, const struct control_message *message, const char *text);
void health_peer_changed(struct job *job, int member);

/* Whether this rank has destroyed the group with this id. Only recent groups are remembered. */
bool health_was_left(const struct job *job, uint64_t group);

#endif
