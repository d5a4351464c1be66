/* A watch is a group as its job sees it: who is in it, how far this rank has come, and whether it has
 * failed. The first failure sticks, and reaches every rank of the group. All calls are thread-safe. */
#ifndef MEMBERSHIP_HEALTH_H
#define MEMBERSHIP_HEALTH_H

#include <stdatomic.h>

#include "base/call.h"
#include "base/deadline.h"
#include "membership/job.h"

struct health_state;

struct health {
    _Atomic gsync_status status; /* not GSYNC_OK: no new call may start; ask health_error */

    /* This rank's last collectives. The group stores their numbers, relaxed; the job thread reports them. */
    _Atomic uint64_t started, finished;

    struct job *job;
    uint64_t id; /* the same on all ranks; unique in the job */
    int rank, size;
    const int *members; /* by rank */
    _Atomic int64_t timeout_ns;
    struct health_state *state;
};

/* Starts watching the group of `members`, which is copied and includes this one. Retains the job.
 * If `twin` is not NULL, a failure of the new watch, of the twin or of any twin of theirs fails all.
 * If this call fails, the group fails on the other ranks. */
gsync_status health_create(struct job *job, uint64_t id, const int *members, int size, int64_t timeout_ms,
                           struct health *sibling, struct health **health);

/* Tells the other ranks that this one left after `finished`, and closes connections never taken.
 * Leaving fails only those who wait for something that this rank did not do. */
void health_destroy(struct health *health);

/* Fails the group with `status` and this thread's last error, unless it has failed already, and tells the
 * other ranks. Returns health_error. */
gsync_status health_fail(struct health *health, gsync_status status);

/* The group's first failure, made this thread's last error; or GSYNC_OK. */
gsync_status health_error(struct health *health);

/* These fail the group as health_fail does, with a message that starts with the call: "allreduce #412: ".
 * Mismatch: `rank` made the call `theirs` instead. Broken: a connection to `rank` ended with `cause` (an
 * errno, or 0 for end of file); it first waits briefly for the job thread to hear the real reason, since
 * that rank may only have given up because of another. */
gsync_status health_mismatch(struct health *health, const struct call_signature *call, int rank,
                             const struct call_signature *theirs);
gsync_status health_broken(struct health *health, const struct call_signature *call, int rank, int cause);

/* A wait that has stopped spinning. Zero it whenever the call makes progress. */
struct watchdog {
    struct deadline waited; /* has no limit, because the group's timeout may change during the wait */
    int64_t step;           /* what the last check added to the three grace timers */
    int64_t since_failure, since_absence, since_shortage;
    int64_t next_compare; /* when to send the call's signature to the next rank again */
    int64_t uncounted;    /* the part of the wait that does not count towards the timeout */
    bool unhurried;       /* the waiter sets it while the program is not yet blocked on this operation */
    bool answered; /* the waiter sets it once the peer has matched the message, so data may be in flight */
};

/* Called before each sleep, so at least every CHECK_INTERVAL_NS, by a thread that waits in `call` for
 * `rank` (NO_RANK: for anybody). GSYNC_OK means go on waiting; anything else is the group's failure.
 *   - Failures end the wait at once, but the death of a rank only after a short grace: a rank may exit
 *     straight after its last call, while what it sent is still on its way. A collective that the failing
 *     rank had finished gets the same grace, as does forming the group.
 *   - A rank that left before making this collective, or that this message is for, is a failure.
 *   - After a while it compares notes with the next rank, to catch collectives that never meet.
 *   - At the timeout it asks all ranks where they are, and names those that have not arrived.
 *   - It runs the thread's interrupt check. */
gsync_status watchdog_check(struct health *health, const struct call_signature *call, int rank,
                            struct watchdog *watchdog);

/* Whether `rank` is proven to run no longer, or to have left. */
bool health_is_gone(struct health *health, int rank);

/* "rank 2 (node7, pid 3811)". Returns `text`. */
const char *health_describe(const struct health *health, int rank, char text[RANK_TEXT_MAX]);

#endif
