/* What the members of a job tell each other over the control overlay. */
#ifndef MEMBERSHIP_MACHINE_MESSAGE_H
#define MEMBERSHIP_MACHINE_MESSAGE_H

#include "base/call.h"
#include "base/error.h"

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

#endif
