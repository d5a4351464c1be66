/* The private side of struct health, which health.c, the watchdog and the shrink consensus share. The job's
 * lock guards all that is not atomic, and the functions here need it held unless they say otherwise. */
#ifndef MEMBERSHIP_HEALTH_STATE_H
#define MEMBERSHIP_HEALTH_STATE_H

#include "membership/state.h"

/* A rank's reply to the watchdog's query. */
struct rank_progress {
    bool answered;
    struct progress_report report;
};

#define GRACE_FOR_ALL UINT64_MAX /* for sends and receives too */

struct health_state {
    struct health *next;
    uint64_t domain;      /* the failure domain: the id of its first group */
    bool whole;           /* it holds every member that was not lost */
    bool withdrawn;       /* the others have been told that this rank left */
    atomic_bool replaced; /* by a shrink or a new job, or an attempt at one */
    struct machine_group group;
    struct rank_progress *progress;                         /* by rank */
    _Atomic int64_t collective_moved_at, transfer_moved_at; /* by clock_ns; 0 if never */
    atomic_int accepted;
    atomic_bool awaits_connection; /* job_take has found none since the watchdog last looked */
    struct call_signature stalled; /* the last collective whose signature the watchdog sent */
    uint64_t grace_until;          /* collectives up to this number get a grace period after the failure */
    struct saved_error error;
};

static inline enum peer_state peer_state_of(const struct health *health, int rank) {
    return health->job->machine.peers[health->members[rank]].state;
}

/* Whether `rank` has left the group or has been declared gone, with or without proof. */
static inline bool is_absent(const struct health *health, int rank) {
    return machine_is_absent(&health->job->machine, &health->state->group, rank);
}

static inline bool is_proven_gone(const struct health *health, int rank) {
    return health->state->group.records[rank].left || is_proven(peer_state_of(health, rank));
}

/* Returns NULL if this rank has no group with this id. */
struct health *health_find(const struct job *job, uint64_t id);

/* Tells the other ranks, once, that this rank has left the group. */
void health_withdraw(struct health *health);

gsync_status health_fail_locked(struct health *health, gsync_status status);

/* Handles a watchdog's message from `rank`, on the job thread. */
void watchdog_receive(struct health *health, int rank, const struct control_message *message);

/* This is the part of watchdog_check that looks for the group's failure, for a wait that does not know its
 * call. No lock is held. */
gsync_status watchdog_check_failure(struct health *health, struct watchdog *watchdog);

#endif
