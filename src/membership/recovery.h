/* What shrinking and rejoining need from a job. A job's members never change. After a loss, the survivors
 * stay in their job as a smaller group, and they take restarted ranks back by forming a new job with them. A
 * process's launch rank, the one that its launcher gave it, stays the same through all such jobs. */
#ifndef MEMBERSHIP_RECOVERY_H
#define MEMBERSHIP_RECOVERY_H

#include "bootstrap/unique_id.h"
#include "membership/health.h"

/* What this process holds of the trainer's state: what it had at the launch; nothing, because it has rejoined
 * and not caught up yet; or the job's current state. */
enum replica_state { REPLICA_INITIAL, REPLICA_MISSING, REPLICA_CURRENT };

/* How far this process has come in the training. A new job inherits it. */
struct training_state {
    atomic_int replica;
    _Atomic uint64_t reached; /* one more than the last step that it was at; 0 if none */
    _Atomic uint64_t skipped; /* no admission is held for steps below this */
};

struct training_state *job_training_state(struct job *job);
int job_launch_size(const struct job *job);
int health_launch_rank(const struct health *health, int rank);

/* Whether the group holds every member of its job, apart from those that were lost. */
bool health_is_whole(const struct health *health);

/* Agrees with the other ranks of the failed group on who goes on. `*survivors` has the id and members to pass
 * to group_open; if that fails, it is the group to shrink next. `*survivors` is NULL if the others have moved
 * to a new job instead. */
gsync_status consensus_shrink(struct health *failed, struct health **survivors);

/* Announces that this rank moves to a new job, which all ranks of the group are known to have formed. Ranks
 * that are in consensus_shrink on this group then follow it. */
void consensus_announce_move(struct health *health);

/* This is job_create, unless a running job invites this rank first. In that case its replica is
 * REPLICA_MISSING. */
gsync_status job_join(const gsync_group_config *config, struct job **job);

/* Rank 0 of a whole group calls this. It starts probing for the launch ranks that the group lacks, until
 * job_stop_finding, and sets `waiting[launch_rank]` for those that have been found so far. */
gsync_status job_find_restarted(struct health *health, uint8_t *waiting, bool *any);

/* With job_invite, rank 0 opens the rendezvous of a new job and invites the `waiting` ranks. The caller sends
 * `waiting` and `unique_id` to the other ranks of the group, and then all form that job with job_grow. */
gsync_status job_invite(struct health *health, const uint8_t *waiting, struct unique_id *unique_id);
gsync_status job_grow(struct health *health, const uint8_t *waiting, const struct unique_id *unique_id,
                      struct job **job);

/* Stops probing, and closes the endpoint of a rendezvous that has not taken place. */
void job_stop_finding(struct job *job);

#endif
