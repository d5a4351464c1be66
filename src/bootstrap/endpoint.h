/* The rendezvous endpoint: the socket on which the root listens, and the store in which it publishes the
 * address. */
#ifndef BOOTSTRAP_ENDPOINT_H
#define BOOTSTRAP_ENDPOINT_H

#include "bootstrap/store/store.h"
#include "net/handshake.h"

struct rendezvous_endpoint {
    int listener;
    bool taken;      /* opening failed because the port is in use */
    bool incomplete; /* the root ended the rendezvous in order to start without some ranks */
    struct job_key key;
    struct store store;
    /* This may be NULL, and is freed with the endpoint. By rank, it has the connection on which a peer was
     * invited, or -1. The peer keeps that open during the rendezvous, so its end shows that the peer will not
     * come. */
    int *invited;
};

/* Listens, and publishes the unique id if the method uses a store. Close the endpoint even if this fails. */
gsync_status endpoint_open(const struct bootstrap_config *config, struct deadline *deadline,
                           struct rendezvous_endpoint *endpoint);
void endpoint_close(struct rendezvous_endpoint *endpoint);

/* Listens on a free port, and fills in a unique id with a new token and one address, which has that port. */
gsync_status endpoint_open_with_id(const struct bootstrap_config *config,
                                   struct rendezvous_endpoint *endpoint, struct unique_id *unique_id);

/* A peer dials with this until the root admits it (rendezvous_client.c). The caller closes `admitted->fd`. */
gsync_status endpoint_connect(const struct bootstrap_config *config, struct deadline *deadline,
                              struct handshake *admitted);

#endif
