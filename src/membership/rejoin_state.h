/* What a job keeps for admitting ranks. It belongs to the thread that calls gsync_group_admit. */
#ifndef MEMBERSHIP_REJOIN_STATE_H
#define MEMBERSHIP_REJOIN_STATE_H

#include "bootstrap/rendezvous.h"
#include "membership/recovery.h"

struct rejoin_state {
    struct training_state progress;
    struct address *addresses; /* by launch rank: the last known address */
    struct rejoin_listener *listener;
    struct rendezvous_endpoint endpoint;
};

/* job_allocate calls the first on a zeroed job->rejoin, once job->config is set. job_release calls the second
 * before it stops the job thread, even if the first failed. */
gsync_status rejoin_state_init(struct job *job);
void rejoin_state_free(struct job *job);

#endif
