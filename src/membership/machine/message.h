/* The control overlay: the connections and messages by which the members of a job tell each other of
 * failures. It is separate from the data connections. overlay.c describes the protocol. Every function here
 * needs the job's lock held. */
#ifndef MEMBERSHIP_OVERLAY_H
#define MEMBERSHIP_OVERLAY_H

#include "base/call.h"
#include "base/error.h"

struct job;

/* A member leaves PEER_ALIVE at most once, and its state never changes again. LEFT and DEAD count as proof
 * that the process no longer takes part. SILENT and UNREACHABLE are only suspicions. */
enum peer_state {
    PEER_ALIVE,
    PEER_LEFT,        /* it said so, or its Unix socket is gone and nobody saw how it ended */
    PEER_DEAD,        /* its kernel closed a control connection */
    PEER_SILENT,      /* nothing came for the silence limit; it may still run */
    PEER_UNREACHABLE, /* its TCP port refuses, which a firewall can cause too, or it sent garbage */
    PEER_STATES
};

static inline bool is_proven(enum peer_state state) { return state == PEER_LEFT || state == PEER_DEAD; }

enum control_kind {
    CONTROL_HEARTBEAT,
    CONTROL_PEER_STATE, /* member `subject` is now in the state `value` */
    /* The failure domain `group` failed with the status `value` and the text, and rank `subject` is at fault.
     * The origin had finished collective `call.number` of the group whose id is `call.digest`. */
    CONTROL_FAILED,
    CONTROL_LEFT,     /* the origin left `group` after collective `value` */
    CONTROL_STALLED,  /* the origin waits in `call` */
    CONTROL_QUERY,    /* the origin asks how far the ranks of `group` have come */
    CONTROL_PROGRESS, /* the reply: it has started `call.number` and finished `value` */
    CONTROL_VOTE,     /* the origin votes to shrink `group` to the view `value` */
    CONTROL_DECISION, /* the origin has decided on `value` */
    CONTROL_KINDS
};

enum { TO_ALL = -1 };

/* On the wire, `text_bytes` of an error's text follow this header. */
struct control_message {
    uint16_t kind, text_bytes;
    int32_t origin, to; /* members */
    int32_t subject;
    uint64_t number; /* a flood's sequence number at its origin; otherwise the hops so far */
    uint64_t group, value;
    struct call_signature call;
};

static const struct control_message HEARTBEAT = {CONTROL_HEARTBEAT, .to = TO_ALL};

enum { CONTROL_BYTES_MAX = sizeof(struct control_message) + ERROR_TEXT_MAX };

struct control_connection {
    int fd, member;
    bool confirmed; /* a message has arrived, so the other side holds this connection too */
    bool ended;     /* it was closed, or its member has announced on it that it is leaving */
    size_t got, queued, capacity;
    char *queue;
    char input[CONTROL_BYTES_MAX];
};

/* Makes `*fd`, whose handshake is complete, a control connection to `member`, and sets it to -1. If memory is
 * short, it sets job->shortage instead. */
void control_add(struct job *job, int member, int *fd);
void control_free(struct control_connection *control);

/* control_queue only buffers a message, which goes out when the job thread next polls. control_send also
 * writes what the socket takes now, and any thread may call it. Neither blocks. */
void control_queue(struct control_connection *to, const struct control_message *message, const char *text);
void control_send(struct job *job, struct control_connection *to, const struct control_message *message,
                  const char *text);

/* The job thread calls these when the socket is writable or readable. */
void control_flush(struct control_connection *control);
void control_read(struct job *job, struct control_connection *control);

/* These send a message to all members, or to one, and fill in its origin. `text` may be NULL. */
void overlay_flood(struct job *job, struct control_message message, const char *text);
void overlay_send(struct job *job, int member, struct control_message message);

/* Forwards a message that has arrived, or acts on it, or both. */
void overlay_receive(struct job *job, struct control_connection *from, const struct control_message *message,
                     const char *text);

/* Tells a new neighbour of every member that is no longer alive. */
void overlay_send_states(struct job *job, struct control_connection *control);

/* Declares `member` gone, unless it is already. This is the only place where a peer's state changes. It tells
 * the neighbours, and then fails the groups that the change affects. */
void overlay_declare(struct job *job, int member, enum peer_state state);

#endif
