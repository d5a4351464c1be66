/* What members tell each other over control links: a fixed header, and perhaps the text of an error. */
#ifndef MEMBERSHIP_CONTROL_MESSAGE_H
#define MEMBERSHIP_CONTROL_MESSAGE_H

#include "base/call.h"
#include "base/error.h"

enum notice_kind {
    NOTICE_HEARTBEAT,
    NOTICE_FATE, /* member `subject` met the fate `value` */
    /* The twins `group` failed with status `value`, rank `subject` at fault, and the text. The origin had
     * finished `call.number` of the twin `call.digest`. */
    NOTICE_FAILED,
    NOTICE_LEFT,     /* the origin left `group` after collective `value` */
    NOTICE_STALLED,  /* the origin waits in `call` */
    NOTICE_WHERE,    /* the origin asks how far the ranks of `group` have come */
    NOTICE_HERE,     /* it has started `call.number` and finished `value` */
    NOTICE_VOTE,     /* it would go on from `group` as the group `value` */
    NOTICE_DECISION, /* it does */
    NOTICE_KINDS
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

enum { NOTICE_BYTES_MAX = sizeof(struct control_message) + ERROR_TEXT_MAX };

#endif
