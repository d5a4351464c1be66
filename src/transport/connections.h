/* A rank's links for one purpose, each opened when first needed, and how it sleeps on them. */
#ifndef TRANSPORT_CONNECTIONS_H
#define TRANSPORT_CONNECTIONS_H

#include <poll.h>

#include "transport/frame.h"

struct connection_table {
    const struct transport_context *context;
    enum transport_channel channel;
    struct link *(*links)[2]; /* two entries a rank, the second for bulk frames; then by direction */
    struct event_count *event_count, own_event_count;
    int wakeup; /* an eventfd that ends a poll, or -1 */

    /* The present wait. */
    struct backoff backoff;
    bool armed, needs_event_count, needs_retry;
    uint32_t ticket;
    struct pollfd *polled;
    size_t polled_count;
};

/* On failure the mesh must still be destroyed. */
gsync_status connections_create(const struct transport_context *context, enum transport_channel channel,
                                struct connection_table *connections);
void connections_destroy(struct connection_table *connections);

/* Prepares a transfer with `peer` of `count` parts; see frame_begin. */
void connections_begin(const struct connection_table *connections, int peer, enum direction direction,
                       const struct call_signature *call, struct iovec *parts, int count,
                       struct frame_transfer *transfer);

/* Moves what it can without waiting, opening the link if need be. Sets *state to FRAME_WAITING,
 * FRAME_MOVING or FRAME_DONE; anything else fails the group. */
gsync_status connections_advance(struct connection_table *connections, int peer,
                                 struct frame_transfer *transfer, enum frame_state *state);

/* A caller passes over its transfers again and again. After a pass that moved something it calls
 * connections_progressed, as it does before it stops. After one that did not it calls connections_idle, and
 * if that returns true, connections_watch for each transfer (once a peer and direction) and then
 * connections_sleep. */
void connections_progressed(struct connection_table *connections);
bool connections_idle(struct connection_table *connections);
void connections_watch(struct connection_table *connections, const struct frame_transfer *transfer);
void connections_sleep(struct connection_table *connections);

/* Ends connections_sleep, from another thread. Only a mesh for messages can be kicked. */
void connections_wake(struct connection_table *connections);

#endif
