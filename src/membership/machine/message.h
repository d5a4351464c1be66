/* What the members of a job tell each other over the control overlay. */
#ifndef MEMBERSHIP_MACHINE_MESSAGE_H
#define MEMBERSHIP_MACHINE_MESSAGE_H

#include "base/call.h"
#include "base/error.h"

/* A member leaves PEER_ALIVE at most once, and its state never changes again. The first three states after it
 * count as proof that the process takes part in no group any more. In the others, it may go on elsewhere. */
enum peer_state {
    PEER_ALIVE,
    PEER_LEFT,        /* it said so, or its Unix socket is gone and nobody saw how it ended */
    PEER_DEAD,        /* its kernel closed a control connection */
    PEER_RESIGNED,    /* it gave up, because its link to another member stayed down */
    PEER_SILENT,      /* it did not answer a round of the detector */
    PEER_UNREACHABLE, /* its TCP port refuses, which a firewall can cause too, or it sent garbage */
    PEER_STAYED,      /* it left this job to go on in the one that it came from */
    PEER_STATES
};

static inline bool is_proven(enum peer_state state) { return state >= PEER_LEFT && state <= PEER_RESIGNED; }

enum { BLOCK_MEMBERS = 64 };

enum control_kind {
    /* These concern one connection. */
    CONTROL_HEARTBEAT, /* `value` says whether the sender wants the connection */
    CONTROL_RETIRE,    /* the sender asks the receiver to close it */

    /* These are facts about members, which each member passes on if they are new to it. */
    CONTROL_PEER_STATE, /* member `subject` is now in the state `value` */
    CONTROL_MINORITY,   /* member `subject` has lost touch with a quorum */
    CONTROL_ANSWERED, /* the members of block `subject` in the bitmap `value` have answered round `number` */
    CONTROL_EXPIRED,  /* that round has expired at those members */

    /* The rest are flooded or routed. */
    CONTROL_LINK_DOWN, /* the origin's link to `subject` is down, and it has `value` such links */
    /* The failure domain `group` failed with the status `value` and the text, and rank `subject` is at fault.
     * The origin had finished collective `call.number` of the group whose id is `call.digest`. */
    CONTROL_FAILED,
    CONTROL_LEFT,     /* the origin left `group` after collective `value`, with the decision `call.digest` */
    CONTROL_STALLED,  /* the origin waits in `call` */
    CONTROL_QUERY,    /* the origin asks how far the ranks of `group` have come */
    CONTROL_PROGRESS, /* the reply, in `progress` */
    CONTROL_VOTE,     /* the origin votes to shrink `group` to the view `value` */
    CONTROL_DECISION, /* the origin has decided on `value` */
    CONTROL_KINDS
};

enum { TO_ALL = -1 };

/* Times are on the real clock of the sender, except for `echo`. */
struct heartbeat {
    int64_t sent;
    int64_t echo; /* the last `sent` that the sender got, plus the time for which it has held that; or 0 */
    int64_t lease_ns, round_trip_ns;
};

/* How far a rank has come in a group, and how long ago it last moved data there. */
struct progress_report {
    uint64_t started, finished;
    int64_t collective_idle_ns, transfer_idle_ns;
};

/* On the wire, `text_bytes` of an error's text follow this header. */
struct control_message {
    uint16_t kind, text_bytes;
    int32_t origin, to; /* members */
    int32_t subject;
    uint64_t number; /* a flood's sequence number at its origin; otherwise the hops so far */
    uint64_t group, value;
    union {
        struct call_signature call;
        struct heartbeat heartbeat;
        struct progress_report progress;
    };
};

#endif
