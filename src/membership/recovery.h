/* What shrinking and rejoining need of a job. A job's members never change: survivors stay in theirs as a
 * smaller group, and take restarted ranks back by forming a new job with them.
 *
 * A seat is a rank of the launch. It stays with the process through all such jobs. */
#ifndef MEMBERSHIP_RECOVERY_H
#define MEMBERSHIP_RECOVERY_H

#include "bootstrap/unique_id.h"
#include "membership/health.h"

enum replica_state { REPLICA_INITIAL, REPLICA_MISSING, REPLICA_CURRENT };

/* Where this process stands in the training. A new job inherits it. */
struct training_state {
    atomic_int replica;
    _Atomic uint64_t reached; /* one more than the last step that it was at; 0 if none */
    _Atomic uint64_t skipped; /* no admission is held for steps below this */
};

struct training_state *job_training_state(struct job *job);
int job_launch_size(const struct job *job);
int health_launch_rank(const struct health *health, int rank);

/* Whether the group holds every member of its job but those that were lost. */
bool health_is_whole(const struct health *health);

/* Agrees with the other ranks of the failed group on who goes on, and returns a watch of them for
 * group_open to take its id and members from. If that fails, it is the group to shrink next.
 * `*survivors` is NULL if they have gone on in a new job instead; see consensus_announce_move. */
gsync_status consensus_shrink(struct health *failed, struct health **survivors);

/* Says that this rank goes on in the new job that all ranks of `watch` are known to have formed. */
void consensus_announce_move(struct health *health);

/* job_create, unless a running job finds this rank first. Then its progress says REPLICA_MISSING. */
gsync_status job_join(const gsync_group_config *config, struct job **job);

/* On rank 0 of a whole group: looks for the seats that it lacks, from now until the job ends, and sets
 * `waiting[seat]` for those that have been found. */
gsync_status job_find_restarted(struct health *health, uint8_t *waiting, bool *any);

/* Rank 0 opens the meeting of a new job, and invites the `waiting` seats. The other ranks of the group
 * need the `sign`. Then all pass it to job_grow. */
gsync_status job_invite(struct health *health, const uint8_t *waiting, struct unique_id *unique_id);
gsync_status job_grow(struct health *health, const uint8_t *waiting, const struct unique_id *unique_id,
                      struct job **job);

/* Rank 0 stops looking, and calls off a meeting that has not been held. */
void job_stop_finding(struct job *job);

#endif
