/* How every connection begins. Each side proves the key over both sides' random numbers:
 *
 *     acceptor: challenge          dialler: hello, with its proof          acceptor: answer, with its proof
 *
 * The acceptor speaks first, so a dialler never sends anything to another program's port; and proves
 * last, so a stranger gets nothing to guess the secret against. The three have fixed sizes, and a layout
 * that all versions keep, so that versions which differ can still say so. Integers are little-endian. */
#ifndef NET_HANDSHAKE_H
#define NET_HANDSHAKE_H

#include "net/secret.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs travel as they lie in memory");

enum { MAGIC_BYTES = 8, NONCE_BYTES = 16 };

enum connect_purpose {
    PURPOSE_MEET,    /* a rank comes to the meeting */
    PURPOSE_CONTROL, /* a control link */
    PURPOSE_DATA,    /* a connection for job_take */
    PURPOSE_KNOCK,   /* a survivor looks for a restarted rank */
    PURPOSE_RETURN   /* a restarted rank looks for a survivor */
};

struct connect_request {
    uint32_t purpose;
    int32_t from, to; /* members */
    uint32_t lane;
    uint64_t group;
};

struct challenge {
    uint8_t magic[MAGIC_BYTES], nonce[NONCE_BYTES];
};

struct hello {
    uint8_t magic[MAGIC_BYTES], nonce[NONCE_BYTES];
    uint64_t tag;
    struct connect_request intent;
    uint8_t proof[KEY_BYTES];
};

struct answer {
    uint8_t outcome, proof[KEY_BYTES];
};

enum outcome {
    OUTCOME_PENDING,
    OUTCOME_ADMITTED,
    OUTCOME_OTHER_JOB,
    OUTCOME_WRONG_SECRET,
    OUTCOME_DECLINED, /* the right job, but not what this listener is for */
    OUTCOME_FOREIGN,  /* the other side is not gradsync */
    OUTCOME_BROKEN
};

struct handshake {
    int fd;
    bool dialled, challenged;
    enum outcome outcome;
    int cause;  /* if broken: an errno, or 0 for end of file */
    size_t got; /* of the message that is due */
    struct job_key pass;
    struct challenge challenge;
    struct hello hello;
    struct answer answer;
};

/* Whether to admit a dialler that has proved the key. */
typedef bool handshake_judge(void *context, const struct connect_request *intent);

/* Both take over `fd`. If it is -1, the handshake is broken with errno. */
void handshake_dial(struct handshake *handshake, int fd, const struct job_key *pass,
                    struct connect_request intent);
void handshake_accept(struct handshake *handshake, int fd, const struct job_key *pass);

/* Goes on with what has arrived, and never blocks nor reads past the handshake. A dialler needs no judge. */
enum outcome handshake_step(struct handshake *handshake, handshake_judge *judge, void *context);

/* Why a dial has not succeeded. */
const char *handshake_explain(const struct handshake *handshake, char *text);

#endif
