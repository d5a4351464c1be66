/* A port is a private copy of a communicator, so that the program's messages and ours never meet. Making
 * one is collective, which a group that has lost a rank cannot be, so it lasts as long as the process and
 * serves every group of its processes. Streams are told apart by tag: a sender takes a tag that it has
 * never used, and names it in a greeting. */
#ifndef TRANSPORT_MPI_PORT_H
#define TRANSPORT_MPI_PORT_H

#include "transport/mpi/library.h"

struct mpi_port;

/* Collective over `comm`. Makes a port, unless there is one that reaches all its processes. */
gsync_status mpi_port_open(mpi_handle comm, struct mpi_wait *wait);

/* The port that reaches all `processes`, given by their tokens, and their ranks in it; or NULL. All of them
 * find the same one. */
struct mpi_port *mpi_port_find(const uint64_t *processes, int count, int *ranks);

/* The rest need the lock. */

mpi_handle mpi_port_comm(const struct mpi_port *port);

struct mpi_stream_tag {
    uint64_t stream;
    int64_t tag;
};

/* Sets the tag of `greeting` and starts sending it. It must stay in place until `request` completes. */
gsync_status mpi_port_send_tag(struct mpi_port *port, int peer, struct mpi_stream_tag *setup,
                               mpi_handle *request);

/* Sets the tag of `greeting`, if `peer` has greeted its stream. */
gsync_status mpi_port_receive_tag(struct mpi_port *port, int peer, struct mpi_stream_tag *setup);

#endif
