/* What the files of this layer share about a running job. One lock guards all of it. Functions declared
 * here are called with that lock held, unless they say otherwise. */
#ifndef MEMBERSHIP_STATE_H
#define MEMBERSHIP_STATE_H

#include <pthread.h>

#include "bootstrap/rendezvous.h"
#include "membership/overlay.h"
#include "membership/recovery.h"
#include "net/acceptor.h"

struct peer_liveness {
    enum peer_state state;
    int controls;
    bool wanted;           /* a link to it is wanted, and there is none yet */
    int64_t heard;         /* on the job's clock: its last sign of life, or when the search began */
    int64_t refused;       /* since when its listener refuses; 0 if it does not */
    bool suspect;          /* for half the silence limit */
    int64_t heard_real;    /* the same on the real clock */
    uint64_t newest, seen; /* of its flooded notices: the last number, and a bit for each before it */
};

/* A notice about a group that is not watched here, and may be yet. */
struct group_event {
    uint64_t group, value;
    int32_t origin;
    uint16_t kind;
};

struct group_failure {
    uint64_t domain, group;
    uint64_t finished; /* the origin's last collective of `group` */
    int origin;
    struct saved_error error;
};

enum { EVENTS_MAX = 2048, FAILURES_MAX = 16 };

struct job {
    atomic_int references;
    struct bootstrap_config config;
    struct peer_info *peers;
    struct job_key key;
    int64_t heartbeat_ns;

    /* These belong to the thread that calls gsync_group_admit. */
    struct training_state progress;
    struct address *addresses; /* by seat: where it was last */
    struct rejoin_listener *rejoin;
    struct rendezvous_endpoint endpoint;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    bool running, leaving;
    int wake;
    struct acceptor acceptor; /* only the job thread drives it */
    struct pollfd *poll_fds;  /* the job thread's too */

    int64_t clock;          /* stands still while this process does */
    int64_t real_clock;     /* does not */
    int64_t distrust_until; /* after a long stop, a closed connection proves nothing */
    int64_t repair_at;      /* when to look for missing links; 0 if none can be missing */
    struct peer_liveness *liveness;
    struct control_connection **controls;
    int control_count;
    size_t control_capacity;
    uint64_t floods;
    int shortage;  /* the errno for which a link could not be opened, or 0 */
    bool expelled; /* the others have given this member up */

    struct health *healths;
    struct accepted_connection *accepted;
    size_t events_total, failures_total; /* ever; the arrays are rings */
    struct group_event events[EVENTS_MAX];
    struct group_failure failures[FAILURES_MAX];
};

/* Runs the rendezvous and starts the job thread (job_init.c). The root may pass an endpoint that is already
 * open; this closes it either way. `endpoint` and `cancel` may be NULL. No lock is held. */
gsync_status job_form(const struct bootstrap_config *config, struct rendezvous_endpoint *endpoint,
                      const _Atomic gsync_status *cancel, struct job **job);

/* job.c */
gsync_status job_allocate(const struct bootstrap_config *config, struct job **job);
const struct address *job_address(const struct job *job, int member, enum route route);
const struct address *job_control_address(const struct job *job, int member);
void job_wake(struct job *job);

/* These start and stop the job thread (failure_detector.c). No lock is held. detector_await_overlay waits for
 * at most CHECK_INTERVAL_NS, so the caller repeats it until `*connected` is true. */
gsync_status detector_start(struct job *job);
gsync_status detector_await_overlay(struct job *job, struct deadline *deadline, bool *connected);
void detector_stop(struct job *job);

/* connection.c */
void accept_queue_add(struct job *job, const struct connect_request *request, int *fd);
int accept_queue_count(const struct job *job, uint64_t group);
void accept_queue_close(struct job *job, const uint64_t *group); /* NULL: of every group */

/* These are in health.c. The overlay passes on each message about a group, and each change of a peer's state.
 */
void health_receive(struct job *job, const struct control_message *message, const char *text);
void health_peer_changed(struct job *job, int member);

/* Whether this rank has destroyed the group with this id. Only recent groups are remembered. */
bool health_was_left(const struct job *job, uint64_t group);

#endif
