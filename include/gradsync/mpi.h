/* Groups from MPI communicators. Neither this header nor the library needs MPI to build or to link. */
#ifndef GRADSYNC_MPI_H
#define GRADSYNC_MPI_H

#include "group.h"

/* Collective over a communicator: makes a group of its ranks, in its order. `comm` is the communicator's
 * integer handle, which has one type in every MPI:
 *
 *     gsync_group_from_mpi(MPI_Comm_c2f(MPI_COMM_WORLD), NULL, &group);
 *
 * The ranks meet through MPI, which also hands out a secret, so they need no address. Their data moves as
 * `config` says, through MPI only with GSYNC_TRANSPORT_MPI. `config` may be NULL; its rank, world_size and
 * rendezvous are not read. The communicator stays the caller's, and may be freed at once.
 *
 * Fails with GSYNC_ERR_STATE unless MPI is running, and with GSYNC_ERR_ARGUMENT for MPI_COMM_NULL or an
 * intercommunicator. */
GSYNC_API gsync_status gsync_group_from_mpi(int comm, const gsync_group_config *config, gsync_group **group);

#endif
