/* Resolves host names without blocking. getaddrinfo has no time limit and cannot be interrupted, so each
 * query runs on a thread of its own, which is detached if the caller stops waiting. */
#ifndef NET_RESOLVER_H
#define NET_RESOLVER_H

#include "net/address.h"

struct resolver_query;

/* A resolver starts zeroed, and serves one host name. */
struct resolver {
    struct resolver_query *query; /* NULL unless a query is under way */
    int failure;                  /* getaddrinfo's code from the last query that ended */
};

/* Starts a query unless one is under way, and waits for it for at most half of CHECK_INTERVAL_NS.
 * GSYNC_ERR_PEER means that there is no address yet, and that the caller should try again. */
gsync_status resolver_try(struct resolver *resolver, const char *host, int port, struct address_list *found);

void resolver_close(struct resolver *resolver);

#endif
