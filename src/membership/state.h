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
enum fate {
    FATE_ALIVE,
    FATE_LEFT,        /* in good order, or it was found gone with nobody there to see how */
    FATE_DEAD,        /* its kernel closed a control link */
    FATE_SILENT,      /* for the silence limit; it may still run */
    FATE_UNREACHABLE, /* its port refuses, which a firewall can do too */
    FATES
};

static inline bool fate_is_proven(enum fate fate) { return fate == FATE_LEFT || fate == FATE_DEAD; }

struct contact {
    enum fate fate;
    int links;
    bool sought;           /* a link to it is wanted, and there is none yet */
    int64_t heard;         /* on the job's clock: its last sign of life, or when the search began */
    int64_t refused;       /* since when its listener refuses; 0 if it does not */
    bool quiet;            /* for half the silence limit */
    int64_t heard_at;      /* the same on the real clock */
    uint64_t newest, seen; /* of its flooded notices: the last number, and a bit for each before it */
};

struct control_connection {
    int fd, member;
    bool confirmed; /* something came over it, so the other side knows of it too */
    bool ended;     /* closed, or its member has said farewell on it */
    size_t got, queued, capacity;
    char *queue;
    char input[NOTICE_BYTES_MAX];
};

struct parked {
    struct parked *next;
    struct connect_request intent;
    int fd;
};

/* A notice about a group that is not watched here, and may be yet. */
struct early {
    uint64_t group, value;
    int32_t origin;
    uint16_t kind;
};

struct early_failure {
    uint64_t family, group;
    uint64_t finished; /* the origin's last collective of `group` */
    int origin;
    struct saved_error error;
};

enum { EARLY_MAX = 2048, EARLY_FAILURES_MAX = 16 };

struct job {
    atomic_int references;
    struct bootstrap_config plan;
    struct peer_info *peers;
    struct job_key pass;
    int64_t heartbeat_ns;

    /* These belong to the thread that calls gsync_group_admit. */
    struct training_state progress;
    struct address *homes; /* by seat: where it was last */
    struct door *door;
    struct venue venue;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    bool running, leaving;
    int wake;
    struct lobby lobby; /* the job thread's alone */

    int64_t clock;       /* stands still while this process does */
    int64_t real_clock;  /* does not */
    int64_t doubt_until; /* after a long stop, a closed connection proves nothing */
    int64_t mend_at;     /* when to look for missing links; 0 if none can be missing */
    struct contact *contacts;
    struct control_connection **links;
    int link_count;
    size_t link_capacity;
    uint64_t floods;
    int starved;   /* the errno for which a link could not be opened, or 0 */
    bool expelled; /* the others have given this member up */

    struct health *healths;
    struct parked *parked;
    size_t early_count, early_failure_count; /* ever; the arrays are rings */
    struct early early[EARLY_MAX];
    struct early_failure early_failures[EARLY_FAILURES_MAX];
};

/* What a watch has heard from one of its ranks. */
struct standing {
    bool left, answered;
    uint64_t started, finished;
    uint64_t vote, decision; /* of a shrink; 0 if none */
};

#define GRACE_FOR_ALL UINT64_MAX /* messages too */

struct health_state {
    struct health *next;
    uint64_t family;       /* the id of the first of its twins */
    bool whole;            /* it holds every member that was not lost */
    bool withdrawn;        /* the others have been told that this rank left */
    atomic_bool succeeded; /* by another group, or an attempt at one */
    int *ranks;            /* by member; NO_RANK for those outside */
    struct standing *standings;
    atomic_int parked;
    atomic_bool awaits_connection; /* job_take has found none since a waiter last looked */
    struct call_signature stalled; /* the last collective that waited long */
    uint64_t graced;               /* collectives up to this number outlast the failure a little */
    struct saved_error error;
};

static inline enum fate fate_of(const struct health *health, int rank) {
    return health->job->contacts[health->members[rank]].fate;
}

static inline bool is_absent(const struct health *health, int rank) {
    return health->state->standings[rank].left || fate_of(health, rank) != FATE_ALIVE;
}

static inline bool is_proven_gone(const struct health *health, int rank) {
    return health->state->standings[rank].left || fate_is_proven(fate_of(health, rank));
}

/* forming.c. No lock is held. The chair may bring a venue that is open already; either way it is closed. */
gsync_status job_form(const struct bootstrap_config *plan, struct venue *venue,
                      const _Atomic gsync_status *cancel, struct job **job);

/* job.c */
gsync_status job_allocate(const struct bootstrap_config *plan, struct job **job);
const struct address *job_address(const struct job *job, int member, enum route route);
const struct address *job_control_address(const struct job *job, int member);
void job_wake(struct job *job);

/* sentry.c: the job thread. No lock is held. */
gsync_status sentry_start(struct job *job);
gsync_status sentry_await_links(struct job *job, struct deadline *deadline, bool *linked); /* for a moment */
void sentry_stop(struct job *job);

/* link.c */
void link_add(struct job *job, int member, int *fd);
void link_queue(struct control_connection *link, const struct control_message *notice,
                const char *text); /* on the job thread */
void link_send(struct control_connection *link, const struct control_message *notice, const char *text);
void link_flush(struct control_connection *link);
void link_read(struct job *job, struct control_connection *link);
void link_free(struct control_connection *link);

/* gossip.c */
void gossip_flood(struct job *job, struct control_message notice, const char *text);
void gossip_send(struct job *job, int member, struct control_message notice);
void gossip_receive(struct job *job, struct control_connection *link, const struct control_message *notice,
                    const char *text);
void gossip_greet(struct job *job, struct control_connection *link);
void gossip_declare(struct job *job, int member, enum fate fate);

/* connection.c */
bool connection_is_expected(const struct job *job, const struct connect_request *intent);
void connection_park(struct job *job, const struct connect_request *intent, int *fd);
int connection_count_parked(const struct job *job, uint64_t group);
void connection_close_parked(struct job *job, const uint64_t *group); /* NULL: of every group */

/* watch.c */
struct health *health_find(const struct job *job, uint64_t id);
void health_hear(struct job *job, const struct control_message *notice, const char *text);
void health_hear_fate(struct job *job, int member);
bool health_was_left(const struct job *job, uint64_t group);
void health_withdraw(struct health *health);
gsync_status health_fail_locked(struct health *health, gsync_status status);

/* stall.c */
void watchdog_hear(struct health *health, int rank, const struct control_message *notice);

/* As watchdog_check, for a wait that does not know its call. No lock is held. */
gsync_status watchdog_check_failure(struct health *health, struct watchdog *watchdog);

#endif
