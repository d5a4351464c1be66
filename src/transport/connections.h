/* A rank's links for one purpose, each opened when first needed, and how it sleeps on them. */
#ifndef TRANSPORT_CONNECTIONS_H
#define TRANSPORT_CONNECTIONS_H

#include <poll.h>

#include "collective/team.h"
#include "transport/frame.h"

struct mesh {
    struct team *team;
    enum purpose purpose;
    struct link *(*links)[2];      /* by rank and direction; both may be one link */
    struct link *(*bulk_links)[2]; /* the same, one way each, for long frames; NULL if there is no need */
    struct ring *to_self;
    struct event_count *event_count, own_event_count;
    int kick; /* an eventfd that ends a poll, or -1 */

    /* The present wait. */
    struct backoff backoff;
    bool armed, needs_event_count, needs_looking;
    uint32_t ticket;
    struct pollfd *polled;
    size_t polled_count;
};

/* On failure the mesh must still be destroyed. */
gsync_status mesh_create(struct team *team, enum purpose purpose, struct mesh *mesh);
void mesh_destroy(struct mesh *mesh);

/* Prepares a transfer with `peer` of `count` parts; see transfer_begin. */
void mesh_begin(const struct mesh *mesh, int peer, enum direction direction,
                const struct call_signature *call, struct iovec *parts, int count, struct transfer *transfer);

/* Moves what it can without waiting, opening the link if need be. Sets *state to TRANSFER_WAITING,
 * TRANSFER_MOVING or TRANSFER_DONE; anything else fails the group. */
gsync_status mesh_advance(struct mesh *mesh, int peer, struct transfer *transfer, enum transfer_state *state);

/* A caller passes over its transfers again and again. After a pass that moved something it calls
 * mesh_moved, as it does before it stops. After one that did not it calls mesh_idle, and if that returns
 * true, mesh_await for each transfer (once a peer and direction) and then mesh_sleep. */
void mesh_moved(struct mesh *mesh);
bool mesh_idle(struct mesh *mesh);
void mesh_await(struct mesh *mesh, const struct transfer *transfer);
void mesh_sleep(struct mesh *mesh);

/* Ends mesh_sleep, from another thread. Only a mesh for messages can be kicked. */
void mesh_kick(struct mesh *mesh);

#endif
