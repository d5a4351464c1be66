/* How the ranks of a group reach each other through MPI. */
#ifndef TRANSPORT_MPI_ROUTE_H
#define TRANSPORT_MPI_ROUTE_H

#include "membership/health.h"
#include "transport/link.h"

struct mpi_route;

/* Collective. Starts MPI if the program has not. */
gsync_status mpi_route_create(struct health *health, struct mpi_route **route);
void mpi_route_destroy(struct mpi_route *route);

/* A link to `peer` in both directions. A group opens one at most for each peer and `lane`. */
gsync_status mpi_route_link(const struct mpi_route *route, int peer, uint32_t lane, struct link **link);

#endif
