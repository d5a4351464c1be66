/* A link over one or more TCP connections. */
#ifndef TRANSPORT_TCP_LINK_H
#define TRANSPORT_TCP_LINK_H

#include <gradsync/core.h>

#include "transport/link.h"

enum { TCP_CONNECTIONS_MAX = 8 };

/* Takes over the non-blocking sockets, even on failure. Both ends list them in the same order. */
gsync_status tcp_link_create(int *sockets, int count, struct link **link);

#endif
