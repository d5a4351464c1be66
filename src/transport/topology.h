/* Which ranks share a host, and so the group's sum tree: pairwise within each host, then over the hosts.
 * A rank's place is its position when ranks are listed host by host, hosts by their lowest rank. */
#ifndef TRANSPORT_TOPOLOGY_H
#define TRANSPORT_TOPOLOGY_H

#include <gradsync/core.h>

struct topology {
    int size, hosts;
    int max_local_size; /* ranks on the fullest host */
    int *order;         /* rank, by place */
    int *position;      /* by rank */
    int *host;          /* by rank */
    int *starts;        /* first place, by host; then `size` */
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

/* The rank `distance` places after `rank`, around the ring; before it if negative. */
static inline int topology_neighbour(const struct topology *topology, int rank, int distance) {
    int position = (topology->position[rank] + distance) % topology->size;
    return topology->order[position < 0 ? position + topology->size : position];
}

/* What the slowest links join: the hosts, or with only one of them, its ranks. */
static inline int topology_endpoints(const struct topology *topology) {
    return topology->hosts > 1 ? topology->hosts : topology->size;
}

#endif
