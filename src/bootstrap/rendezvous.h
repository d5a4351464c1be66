/* The meeting at which a job forms: every guest holds a connection to the chair, through which the ranks
 * exchange what they must know of each other. An error on any rank reaches all. */
#ifndef BOOTSTRAP_RENDEZVOUS_H
#define BOOTSTRAP_RENDEZVOUS_H

#include "bootstrap/endpoint.h"
#include "bootstrap/member.h"
#include "os/cpu.h"

/* The rendezvous gives every member this about every other. */
struct peer_info {
    struct job_member member;
    struct address local;   /* its Unix listener */
    struct address network; /* its TCP listener */
    int32_t launch_rank;
};

/* What a rank brings to the meeting. */
struct join_request {
    uint32_t version; /* first in every version */
    int32_t rank, size;
    uint32_t on_root_host; /* it is on the chair's host, as far as addresses go */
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
    int *fds;                      /* by rank; a guest has only the chair's */
    struct join_request *requests; /* by rank, at the chair */
    bool root_reported;            /* the error came from the chair, or has gone out from it */
    bool root_lost;                /* the chair went away with no error */
};

/* Close the meeting whether or not it opened. */
gsync_status rendezvous_open(const struct bootstrap_config *config, const _Atomic gsync_status *cancel,
                             struct rendezvous *rdzv);

/* If `status` is a failure, first tells the others, and returns the failure that they will all report. */
gsync_status rendezvous_close(struct rendezvous *rdzv, gsync_status status);

/* The chair's part: returns once every rank has come, with a claim that agrees with `own`.
 * It closes the venue. */
gsync_status rendezvous_serve(struct rendezvous *rdzv, struct rendezvous_endpoint *endpoint,
                              const struct join_request *own);

/* A guest's part. It sets `near` in the claim. */
gsync_status rendezvous_join(struct rendezvous *rdzv, struct join_request *own);

/* Every rank passes `bytes` to the chair, which gets them by rank in `all`. */
gsync_status rendezvous_gather(struct rendezvous *rdzv, const void *own, size_t bytes, void *all);

/* For a rank that is waiting for something else: fails if another has sent an error. */
gsync_status rendezvous_check(struct rendezvous *rdzv);

/* The chair passes `bytes` to every rank. */
gsync_status rendezvous_broadcast(struct rendezvous *rdzv, void *data, size_t bytes);

/* The messages of a meeting. One that is not GSYNC_OK holds the text of an error. */
struct rendezvous_header {
    int32_t status, rank;
    uint64_t bytes;
};

gsync_status rendezvous_send(int fd, const void *data, size_t bytes, struct deadline *deadline);
void rendezvous_send_error(int fd, const struct saved_error *error);

/* Reads a letter of at most `capacity` bytes. If it holds an error, that becomes this thread's last, and
 * the call succeeds. */
gsync_status rendezvous_read(int fd, struct rendezvous_header *header, void *data, size_t capacity,
                             struct deadline *deadline);

#endif
