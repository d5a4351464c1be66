/* A link over MPI's messages. */
#ifndef TRANSPORT_MPI_LINK_H
#define TRANSPORT_MPI_LINK_H

#include "transport/link.h"
#include "transport/mpi/port.h"

/* `peer` is a rank of the port. `streams`, by direction, are numbers that the peer gives the other way
 * round, and that no other link between the two has. */
gsync_status mpi_link_create(struct mpi_port *port, int peer, const uint64_t streams[2], struct link **link);

#endif
