/* The rendezvous, at which the ranks of a job first find each other. It is a star, in which every peer holds
 * one TCP connection to the root (rank 0, except when ranks rejoin).
 *
 *   1. The root listens at MASTER_ADDR and MASTER_PORT, or on any port, which it publishes in a store as a
 *      unique id (endpoint.c).
 *   2. Each peer dials until the root admits it in the handshake (rendezvous_client.c), and sends a join
 *      request.
 *   3. The root checks each request's version, size, rank and shared settings against its own, and stops
 *      listening once all ranks have joined (rendezvous_server.c).
 *   4. The caller uses the star for gathers and broadcasts (see membership/job_init.c), and closes it.
 *
 * For n ranks, the root holds n - 1 connections, and a gather or broadcast is n - 1 messages. A peer sends
 * any error to the root, which passes it on, so that all ranks report the same cause. */
#ifndef BOOTSTRAP_RENDEZVOUS_H
#define BOOTSTRAP_RENDEZVOUS_H

#include "bootstrap/endpoint.h"
#include "bootstrap/member.h"
#include "os/cpu.h"

/* The rendezvous gives every member this about every other. */
struct peer_info {
    struct job_member member;
    struct address local;   /* its Unix listener */
    struct address network; /* its TCP listener, as this rank dials it */
    struct address outside; /* its host's address beyond a NAT; FAMILY_NONE if the rendezvous saw none */
    struct port_range ports;
    int32_t launch_rank;
    uint16_t advertises, affords_spares; /* see membership/spare_connections.h for the second */
};

/* A peer's first message to the root. */
struct join_request {
    uint32_t version; /* first in every version */
    int32_t rank, size;
    uint32_t on_root_host;   /* judging by the addresses of its connection */
    struct address from, to; /* those addresses, as the peer sees them */
    int64_t settings[SHARED_SETTINGS];
    int64_t silence_ns;
    double quota;
    struct cpu_mask cpus;
    struct peer_info info;
};

struct rendezvous {
    const struct bootstrap_config *config;
    struct deadline deadline;
    struct job_key key;
    int *fds;                      /* by rank; a peer has only the root's */
    struct join_request *requests; /* by rank; only the root has them */
    int64_t round_trip_ns;         /* the longest that this rank's handshakes measured */
    bool root_reported;            /* the error came from the root, so it need not be told */
    bool root_lost;                /* the root's connection ended without an error message */
};

/* `cancel` may be NULL. Close the rendezvous even if this fails. */
gsync_status rendezvous_open(const struct bootstrap_config *config, const _Atomic gsync_status *cancel,
                             struct rendezvous *rdzv);

/* If `status` is a failure, this first tells the other ranks, and returns the failure that all will
 * report. */
gsync_status rendezvous_close(struct rendezvous *rdzv, gsync_status status);

/* The root calls this. It returns once every rank has sent a request that agrees with `own`, and it closes
 * the endpoint. If the job may start with fewer ranks, and enough have come but no more do, it fails with
 * endpoint->incomplete set, and the peers see only that their connections close. */
gsync_status rendezvous_serve(struct rendezvous *rdzv, struct rendezvous_endpoint *endpoint,
                              const struct join_request *own);

/* A peer calls this to connect and send its request, in which it sets `on_root_host`, `from` and `to`. */
gsync_status rendezvous_join(struct rendezvous *rdzv, struct join_request *own);

/* Every rank sends `bytes` to the root, which receives them in `all` in rank order. */
gsync_status rendezvous_gather(struct rendezvous *rdzv, const void *own, size_t bytes, void *all);

/* Fails if another rank has sent an error. A rank calls it while it waits for something else. */
gsync_status rendezvous_check(struct rendezvous *rdzv);

/* The root sends `bytes` of `data` to every peer. */
gsync_status rendezvous_broadcast(struct rendezvous *rdzv, void *data, size_t bytes);

/* Every message of the rendezvous starts with this header. If the status is not GSYNC_OK, the body is the
 * text of an error, and `rank` is the rank at fault or NO_RANK. */
struct rendezvous_header {
    int32_t status, rank;
    uint64_t bytes;
};

gsync_status rendezvous_send(int fd, const void *data, size_t bytes, struct deadline *deadline);
void rendezvous_send_error(int fd, const struct saved_error *error);

/* Reads a message whose body has at most `capacity` bytes. If the message is an error, the call succeeds, and
 * that error becomes this thread's last. */
gsync_status rendezvous_read(int fd, struct rendezvous_header *header, void *data, size_t capacity,
                             struct deadline *deadline);

#endif
