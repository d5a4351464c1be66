/* A connection table holds a rank's links on one channel. It connects each on first use, and it lets the rank
 * sleep until one of them can move data. */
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

    /* This is the state of the current wait. */
    struct backoff backoff;
    bool armed, needs_event_count, needs_retry;
    uint32_t ticket;
    struct pollfd *polled;
    size_t polled_count;
};

/* The table must be destroyed even if this fails. */
gsync_status connections_create(const struct transport_context *context, enum transport_channel channel,
                                struct connection_table *connections);
void connections_destroy(struct connection_table *connections);

/* Prepares a frame of `count` parts to or from `peer`; see frame_begin. */
void connections_begin(const struct connection_table *connections, int peer, enum direction direction,
                       const struct call_signature *call, struct iovec *parts, int count,
                       struct frame_transfer *transfer);

/* Moves what it can without waiting, and connects first if need be. Sets *state to FRAME_WAITING,
 * FRAME_MOVING or FRAME_DONE. Any other outcome fails the group. */
gsync_status connections_advance(struct connection_table *connections, int peer,
                                 struct frame_transfer *transfer, enum frame_state *state);

/* The caller advances its transfers in a loop. After a pass that moved something, and before it stops, it
 * calls connections_progressed. After any other pass it calls connections_idle, which spins at first. Once
 * that returns true, the caller passes each transfer to connections_watch, at most one for each peer and
 * direction, and then calls connections_sleep. */
void connections_progressed(struct connection_table *connections);
bool connections_idle(struct connection_table *connections);
void connections_watch(struct connection_table *connections, const struct frame_transfer *transfer);
void connections_sleep(struct connection_table *connections);

/* Ends connections_sleep from another thread. This works only on CHANNEL_MESSAGES. */
void connections_wake(struct connection_table *connections);

#endif
