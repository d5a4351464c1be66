/* A port is our private duplicate of an MPI communicator, so that the program's messages never match ours. It
 * has nothing to do with MPI_Open_port. Duplicating is collective, which a group that has lost a rank can no
 * longer be. So a port lasts as long as the process, and serves every group of its processes.
 *
 * Each stream has an MPI tag of its own. The sender takes a tag that it has never used, and tells the
 * receiver in a setup message. */
#ifndef TRANSPORT_MPI_PORT_H
#define TRANSPORT_MPI_PORT_H

#include "transport/mpi/library.h"

struct mpi_port;

/* All ranks of `comm` call this. It makes a port, unless an existing one reaches all their processes. */
gsync_status mpi_port_open(mpi_handle comm, struct mpi_wait *wait);

/* Returns the port that reaches all `processes`, which are process tokens, and sets their ranks in it.
 * Returns NULL if there is none. All of those processes find the same port. */
struct mpi_port *mpi_port_find(const uint64_t *processes, int count, int *ranks);

/* The caller of the functions below holds the MPI lock. */

mpi_handle mpi_port_comm(const struct mpi_port *port);

struct mpi_stream_tag {
    uint64_t stream;
    int64_t tag;
};

/* Chooses the tag of `setup`, and starts sending it. It must stay in place until `request` completes. */
gsync_status mpi_port_send_tag(struct mpi_port *port, int peer, struct mpi_stream_tag *setup,
                               mpi_handle *request);

/* Sets the tag of `setup`, if `peer` has sent one for that stream. */
gsync_status mpi_port_receive_tag(struct mpi_port *port, int peer, struct mpi_stream_tag *setup);

#endif
