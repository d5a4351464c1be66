/* What members tell each other over control links: a fixed header, and perhaps the text of an error. */
#ifndef MEMBERSHIP_CONTROL_MESSAGE_H
#define MEMBERSHIP_CONTROL_MESSAGE_H

#include "base/call.h"
#include "base/error.h"

enum control_kind {
    CONTROL_HEARTBEAT,
    CONTROL_PEER_STATE, /* member `subject` met the fate `value` */
    /* The twins `group` failed with status `value`, rank `subject` at fault, and the text. The origin had
     * finished `call.number` of the twin `call.digest`. */
    CONTROL_FAILED,
    CONTROL_LEFT,     /* the origin left `group` after collective `value` */
    CONTROL_STALLED,  /* the origin waits in `call` */
    CONTROL_QUERY,    /* the origin asks how far the ranks of `group` have come */
    CONTROL_PROGRESS, /* it has started `call.number` and finished `value` */
    CONTROL_VOTE,     /* it would go on from `group` as the group `value` */
    CONTROL_DECISION, /* it does */
    CONTROL_KINDS
};

enum { TO_ALL = -1 };

struct control_message {
    uint16_t kind, text_bytes;
    int32_t origin, to; /* members */
    int32_t subject;
    uint64_t number; /* counts the origin's floods; on a notice to one member, the hops so far */
    uint64_t group, value;
    struct call_signature call;
};

enum { CONTROL_BYTES_MAX = sizeof(struct control_message) + ERROR_TEXT_MAX };

#endif
