/* How the chair of a meeting makes itself found, and how a guest finds it. */
#ifndef BOOTSTRAP_ENDPOINT_H
#define BOOTSTRAP_ENDPOINT_H

#include "bootstrap/store/store.h"

struct rendezvous_endpoint {
    int listener;
    bool taken; /* it failed to open because somebody listens there already */
    struct job_key key;
    struct store store;
};

/* Close the venue whether or not it opened. */
gsync_status endpoint_open(const struct bootstrap_config *config, struct deadline *deadline,
                           struct rendezvous_endpoint *endpoint);
void endpoint_close(struct rendezvous_endpoint *endpoint);

/* Listens on a port that a sign will name. Sets the sign's token, and the port of its one address. */
gsync_status endpoint_open_with_id(const struct bootstrap_config *config,
                                   struct rendezvous_endpoint *endpoint, struct unique_id *unique_id);

/* Dials until the chair admits this rank. */
gsync_status endpoint_connect(const struct bootstrap_config *config, struct deadline *deadline, int *fd,
                              struct job_key *key);

#endif
