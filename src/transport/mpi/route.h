/* A group's state in the MPI transport: which private communicator reaches its ranks, and as which MPI ranks.
 */
#ifndef TRANSPORT_MPI_ROUTE_H
#define TRANSPORT_MPI_ROUTE_H

#include "transport/mpi/port.h"
#include "transport/transport.h"

struct mpi_route {
    struct mpi_user user;
    struct mpi_port *port;
    int ranks[]; /* in the port, by the group's rank */
};

/* The MPI transport's setup and teardown. The setup starts MPI if the program has not. */
gsync_status mpi_route_create(struct transport_context *context);
void mpi_route_destroy(void *route);

#endif
