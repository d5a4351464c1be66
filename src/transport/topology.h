/* The topology says which ranks share a host. That fixes the group's sum tree, which makes reductions
 * deterministic: ranks are summed pairwise within each host, and then the hosts are summed pairwise. A rank's
 * position is its index when the ranks are listed host by host, with the hosts ordered by their lowest
 * rank. */
#ifndef TRANSPORT_TOPOLOGY_H
#define TRANSPORT_TOPOLOGY_H

#include <gradsync/core.h>

struct topology {
    int size, hosts;
    int max_local_size; /* ranks on the fullest host */
    int *order;         /* rank, by position */
    int *position;      /* by rank */
    int *host;          /* by rank */
    int *starts;        /* first position, by host; then `size` */
};

/* Ranks with equal labels share a host. If `local_size` is not 0, each run of that many ranks of a host
 * counts as a host. */
gsync_status topology_create(const int *labels, int size, int local_size, struct topology *topology);
void topology_destroy(struct topology *topology);

static inline int topology_host_size(const struct topology *topology, int host) {
    return topology->starts[host + 1] - topology->starts[host];
}

static inline int topology_local_rank(const struct topology *topology, int rank) {
    return topology->position[rank] - topology->starts[topology->host[rank]];
}

/* Returns the rank `distance` positions after `rank` around the ring, or before it if that is negative. */
static inline int topology_neighbour(const struct topology *topology, int rank, int distance) {
    int position = (topology->position[rank] + distance) % topology->size;
    return topology->order[position < 0 ? position + topology->size : position];
}

/* Returns how many endpoints the slowest links join. They are the hosts, or the ranks if there is one
 * host. */
static inline int topology_endpoints(const struct topology *topology) {
    return topology->hosts > 1 ? topology->hosts : topology->size;
}

#endif
