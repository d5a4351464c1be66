/* What the files of this layer share about a running job. One lock guards all of it. Functions declared
 * here are called with that lock held, unless they say otherwise. */
#ifndef MEMBERSHIP_STATE_H
#define MEMBERSHIP_STATE_H

#include <pthread.h>

#include "bootstrap/rendezvous.h"
#include "membership/control_message.h"
#include "membership/recovery.h"
#include "net/acceptor.h"

/* A member's first fate is its last. */
enum peer_state {
    PEER_ALIVE,
    PEER_LEFT,        /* in good order, or it was found gone with nobody there to see how */
    PEER_DEAD,        /* its kernel closed a control link */
    PEER_SILENT,      /* for the silence limit; it may still run */
    PEER_UNREACHABLE, /* its port refuses, which a firewall can do too */
    PEER_STATES
};

static inline bool is_proven(enum peer_state state) { return state == PEER_LEFT || state == PEER_DEAD; }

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

struct control_connection {
    int fd, member;
    bool confirmed; /* something came over it, so the other side knows of it too */
    bool ended;     /* closed, or its member has said farewell on it */
    size_t got, queued, capacity;
    char *queue;
    char input[CONTROL_BYTES_MAX];
};

struct accepted_connection {
    struct accepted_connection *next;
    struct connect_request request;
    int fd;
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
    struct pollfd
        *poll_fds; /* the job thread's; allocated before it starts, so that starting cannot fail later */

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

/* What a watch has heard from one of its ranks. */
struct rank_record {
    bool left, answered;
    uint64_t started, finished;
    uint64_t vote, decision; /* of a shrink; 0 if none */
};

#define GRACE_FOR_ALL UINT64_MAX /* messages too */

struct health_state {
    struct health *next;
    uint64_t domain;      /* the id of the first of its twins */
    bool whole;           /* it holds every member that was not lost */
    bool withdrawn;       /* the others have been told that this rank left */
    atomic_bool replaced; /* by another group, or an attempt at one */
    int *ranks;           /* by member; NO_RANK for those outside */
    struct rank_record *records;
    atomic_int accepted;
    atomic_bool awaits_connection; /* job_take has found none since a waiter last looked */
    struct call_signature stalled; /* the last collective that waited long */
    uint64_t grace_until;          /* collectives up to this number outlast the failure a little */
    struct saved_error error;
};

static inline enum peer_state peer_state_of(const struct health *health, int rank) {
    return health->job->liveness[health->members[rank]].state;
}

static inline bool is_absent(const struct health *health, int rank) {
    return health->state->records[rank].left || peer_state_of(health, rank) != PEER_ALIVE;
}

static inline bool is_proven_gone(const struct health *health, int rank) {
    return health->state->records[rank].left || is_proven(peer_state_of(health, rank));
}

/* forming.c. No lock is held. The chair may bring a venue that is open already; either way it is closed. */
gsync_status job_form(const struct bootstrap_config *config, struct rendezvous_endpoint *endpoint,
                      const _Atomic gsync_status *cancel, struct job **job);

/* job.c */
gsync_status job_allocate(const struct bootstrap_config *config, struct job **job);
const struct address *job_address(const struct job *job, int member, enum route route);
const struct address *job_control_address(const struct job *job, int member);
void job_wake(struct job *job);

/* sentry.c: the job thread. No lock is held. */
gsync_status detector_start(struct job *job);
gsync_status detector_await_overlay(struct job *job, struct deadline *deadline,
                                    bool *connected); /* for a moment */
void detector_stop(struct job *job);

/* link.c */
void control_add(struct job *job, int member, int *fd);
void control_queue(struct control_connection *control, const struct control_message *message,
                   const char *text); /* on the job thread */
void control_send(struct control_connection *control, const struct control_message *message,
                  const char *text);
void control_flush(struct control_connection *control);
void control_read(struct job *job, struct control_connection *control);
void control_free(struct control_connection *control);

/* gossip.c */
void overlay_flood(struct job *job, struct control_message message, const char *text);
void overlay_send(struct job *job, int member, struct control_message message);
void overlay_receive(struct job *job, struct control_connection *control,
                     const struct control_message *message, const char *text);
void overlay_send_states(struct job *job, struct control_connection *control);
void overlay_declare(struct job *job, int member, enum peer_state state);

/* connection.c */
bool accept_queue_wants(const struct job *job, const struct connect_request *request);
void accept_queue_add(struct job *job, const struct connect_request *request, int *fd);
int accept_queue_count(const struct job *job, uint64_t group);
void accept_queue_close(struct job *job, const uint64_t *group); /* NULL: of every group */

/* watch.c */
struct health *health_find(const struct job *job, uint64_t id);
void health_receive(struct job *job, const struct control_message *message, const char *text);
void health_peer_changed(struct job *job, int member);
bool health_was_left(const struct job *job, uint64_t group);
void health_withdraw(struct health *health);
gsync_status health_fail_locked(struct health *health, gsync_status status);

/* stall.c */
void watchdog_receive(struct health *health, int rank, const struct control_message *message);

/* As watchdog_check, for a wait that does not know its call. No lock is held. */
gsync_status watchdog_check_failure(struct health *health, struct watchdog *watchdog);

#endif
