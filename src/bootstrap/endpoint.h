/* How the chair of a meeting makes itself found, and how a guest finds it. */
#ifndef BOOTSTRAP_ENDPOINT_H
#define BOOTSTRAP_ENDPOINT_H

#include "bootstrap/store/store.h"

struct venue {
    int listener;
    bool taken; /* it failed to open because somebody listens there already */
    struct job_key pass;
    struct store store;
};

/* Close the venue whether or not it opened. */
gsync_status venue_open(const struct bootstrap_config *plan, struct deadline *deadline, struct venue *venue);
void venue_close(struct venue *venue);

/* Listens on a port that a sign will name. Sets the sign's token, and the port of its one address. */
gsync_status venue_open_signed(const struct bootstrap_config *plan, struct venue *venue,
                               struct unique_id *sign);

/* Dials until the chair admits this rank. */
gsync_status venue_reach(const struct bootstrap_config *plan, struct deadline *deadline, int *fd,
                         struct job_key *pass);

#endif
