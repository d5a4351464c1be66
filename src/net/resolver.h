/* Finds the addresses of a host. getaddrinfo has no deadline and cannot be interrupted, so a name is asked
 * for on a thread that is left behind if nobody waits for it any more. */
#ifndef NET_RESOLVER_H
#define NET_RESOLVER_H

#include "net/address.h"

struct resolver_query;

/* Start from zeroes, and use it for one host. */
struct resolver {
    struct resolver_query *query; /* NULL unless an answer is due */
    int failure;                  /* of the last query that was answered */
};

/* Asks, unless an answer is due already, and waits for it at most half of CHECK_INTERVAL_NS.
 * GSYNC_ERR_PEER means that there is no address yet, and that the caller should try again. */
gsync_status resolver_try(struct resolver *resolver, const char *host, int port, struct address_list *found);

void resolver_close(struct resolver *resolver);

#endif
