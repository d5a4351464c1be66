/* The TCP connections that carry one link. */
#ifndef TRANSPORT_TCP_SOCKET_SET_H
#define TRANSPORT_TCP_SOCKET_SET_H

#include "transport/transport.h"

enum { TCP_CONNECTIONS_MAX = 8 };

/* The sockets are non-blocking, and both ends list them in the same order. Unused entries are -1. */
struct socket_set {
    uint8_t count;
    int sockets[TCP_CONNECTIONS_MAX];
};

/* Dials the peer, or else accepts what it has dialled. Leaves the count 0 if the peer has not begun to dial.
 * The set must be closed even if this fails. */
gsync_status socket_set_open(const struct transport_context *context, const struct link_request *request,
                             bool dials, struct socket_set *set);
void socket_set_close(struct socket_set *set);

#endif
