/* Collectives, and messages between two ranks.
 *
 * All ranks make the same collectives in the same order, one thread of a rank at a time. No rank
 * succeeds before it knows that all made the same call. After a failure, what a call was to write
 * is undefined.
 *
 * Counts are in elements. Buffers are aligned to their element, and may be NULL where they hold none
 * or are read only at the root. The parts of a buffer that holds something of every rank lie back to
 * back in rank order. `send == recv` means in place; any overlap not described below is refused. */
#ifndef GRADSYNC_COLLECTIVES_H
#define GRADSYNC_COLLECTIVES_H

#include "group.h"

GSYNC_API gsync_status gsync_barrier(gsync_group *group);

GSYNC_API gsync_status gsync_broadcast(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype,
                                       int root);

GSYNC_API gsync_status gsync_allreduce(gsync_group *group, const void *send, void *recv, size_t count,
                                       gsync_dtype dtype, gsync_op op);

/* `recv` is used only at the root. The other ranks' buffers are left as they were. */
GSYNC_API gsync_status gsync_reduce(gsync_group *group, const void *send, void *recv, size_t count,
                                    gsync_dtype dtype, gsync_op op, int root);

/* Gathering. In place, this rank's part is already where it belongs in `recv`, and `send` is either
 * `recv` or that part. A plain gather uses `recv` only at the root.
 * In the uneven forms, every rank passes the same `counts`, one for each rank. */
GSYNC_API gsync_status gsync_allgather(gsync_group *group, const void *send, void *recv,
                                       size_t count_per_rank, gsync_dtype dtype);
GSYNC_API gsync_status gsync_allgatherv(gsync_group *group, const void *send, void *recv,
                                        const size_t *counts, gsync_dtype dtype);
GSYNC_API gsync_status gsync_gather(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                                    gsync_dtype dtype, int root);
GSYNC_API gsync_status gsync_gatherv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                                     gsync_dtype dtype, int root);

/* Scattering. `recv` receives this rank's part. In place, it is either that part of `send` or `send`
 * itself, whose start is then overwritten. A plain scatter uses `send` only at the root.
 * In the uneven forms, every rank passes the same `counts`, one for each rank. */
GSYNC_API gsync_status gsync_reduce_scatter(gsync_group *group, const void *send, void *recv,
                                            size_t count_per_rank, gsync_dtype dtype, gsync_op op);
GSYNC_API gsync_status gsync_reduce_scatterv(gsync_group *group, const void *send, void *recv,
                                             const size_t *counts, gsync_dtype dtype, gsync_op op);
GSYNC_API gsync_status gsync_scatter(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                                     gsync_dtype dtype, int root);
GSYNC_API gsync_status gsync_scatterv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                                      gsync_dtype dtype, int root);

/* Part r of `send` goes to rank r; part r of `recv` comes from it. In the uneven form, send_counts[r]
 * here must equal recv_counts[this rank] on rank r; in place, the two arrays must be equal. */
GSYNC_API gsync_status gsync_alltoall(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                                      gsync_dtype dtype);
GSYNC_API gsync_status gsync_alltoallv(gsync_group *group, const void *send, const size_t *send_counts,
                                       void *recv, const size_t *recv_counts, gsync_dtype dtype);

/* Messages. A receive takes the oldest message from `source` with its `tag`, which must have the same
 * count and type. A send finishes only once it has been received. Messages are ordered apart from
 * collectives, and any thread may pass them. `sender`, which may be NULL, is set to the sending rank.
 * The timeout runs only while a thread waits for the message, or a connection is being opened for it, so one
 * may be started long ahead. It fails the group if the rank that it names leaves: a receive that may never be
 * matched should take GSYNC_ANY_SOURCE. */
#define GSYNC_ANY_SOURCE (-1)
GSYNC_API gsync_status gsync_send(gsync_group *group, const void *buffer, size_t count, gsync_dtype dtype,
                                  int destination, int tag);
GSYNC_API gsync_status gsync_recv(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype,
                                  int source, int tag, int *sender);

/* Non-blocking forms. Each returns at once and proceeds on a thread of the group's, in the order of the
 * calls, blocking ones included. Buffers (and `sender`) belong to the library until the request is done;
 * arrays of counts are copied. Give every request to gsync_request_wait, once. */
typedef struct gsync_request gsync_request;

/* Whether gsync_request_wait would return at once. A message that is only tested never times out. */
GSYNC_API bool gsync_request_test(const gsync_request *request);

/* Waits for the request, frees it and returns its outcome. Any thread may call it. */
GSYNC_API gsync_status gsync_request_wait(gsync_request *request);

GSYNC_API gsync_status gsync_ibarrier(gsync_group *group, gsync_request **request);
GSYNC_API gsync_status gsync_ibroadcast(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype,
                                        int root, gsync_request **request);
GSYNC_API gsync_status gsync_iallreduce(gsync_group *group, const void *send, void *recv, size_t count,
                                        gsync_dtype dtype, gsync_op op, gsync_request **request);
GSYNC_API gsync_status gsync_ireduce(gsync_group *group, const void *send, void *recv, size_t count,
                                     gsync_dtype dtype, gsync_op op, int root, gsync_request **request);
GSYNC_API gsync_status gsync_iallgather(gsync_group *group, const void *send, void *recv,
                                        size_t count_per_rank, gsync_dtype dtype, gsync_request **request);
GSYNC_API gsync_status gsync_iallgatherv(gsync_group *group, const void *send, void *recv,
                                         const size_t *counts, gsync_dtype dtype, gsync_request **request);
GSYNC_API gsync_status gsync_igather(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                                     gsync_dtype dtype, int root, gsync_request **request);
GSYNC_API gsync_status gsync_igatherv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                                      gsync_dtype dtype, int root, gsync_request **request);
GSYNC_API gsync_status gsync_ireduce_scatter(gsync_group *group, const void *send, void *recv,
                                             size_t count_per_rank, gsync_dtype dtype, gsync_op op,
                                             gsync_request **request);
GSYNC_API gsync_status gsync_ireduce_scatterv(gsync_group *group, const void *send, void *recv,
                                              const size_t *counts, gsync_dtype dtype, gsync_op op,
                                              gsync_request **request);
GSYNC_API gsync_status gsync_iscatter(gsync_group *group, const void *send, void *recv, size_t count_per_rank,
                                      gsync_dtype dtype, int root, gsync_request **request);
GSYNC_API gsync_status gsync_iscatterv(gsync_group *group, const void *send, void *recv, const size_t *counts,
                                       gsync_dtype dtype, int root, gsync_request **request);
GSYNC_API gsync_status gsync_ialltoall(gsync_group *group, const void *send, void *recv,
                                       size_t count_per_rank, gsync_dtype dtype, gsync_request **request);
GSYNC_API gsync_status gsync_ialltoallv(gsync_group *group, const void *send, const size_t *send_counts,
                                        void *recv, const size_t *recv_counts, gsync_dtype dtype,
                                        gsync_request **request);
GSYNC_API gsync_status gsync_isend(gsync_group *group, const void *buffer, size_t count, gsync_dtype dtype,
                                   int destination, int tag, gsync_request **request);
GSYNC_API gsync_status gsync_irecv(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype,
                                   int source, int tag, int *sender, gsync_request **request);

/* As gsync_irecv, but like MPI_Irecv it also takes a message of fewer than `capacity` elements. That fills
 * the start of the buffer and leaves the rest as it was. `count`, which may be NULL, is set to the message's
 * count, and belongs to the library as `sender` does. A longer message, or one of another type, still fails
 * the group with GSYNC_ERR_MISMATCH. */
GSYNC_API gsync_status gsync_irecv_up_to(gsync_group *group, void *buffer, size_t capacity, gsync_dtype dtype,
                                         int source, int tag, int *sender, size_t *count,
                                         gsync_request **request);

#endif
