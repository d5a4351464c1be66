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
    CONNECT_RENDEZVOUS,    /* a rank comes to the meeting */
    CONNECT_CONTROL,       /* a control link */
    CONNECT_DATA,          /* a connection for job_take */
    CONNECT_FROM_SURVIVOR, /* a survivor looks for a restarted rank */
    CONNECT_FROM_RESTARTED /* a restarted rank looks for a survivor */
};

struct connect_request {
    uint32_t purpose;
    int32_t from, to; /* members */
    uint32_t channel;
    uint64_t group;
};

struct handshake_challenge {
    uint8_t magic[MAGIC_BYTES], nonce[NONCE_BYTES];
};

struct handshake_hello {
    uint8_t magic[MAGIC_BYTES], nonce[NONCE_BYTES];
    uint64_t tag;
    struct connect_request request;
    uint8_t mac[KEY_BYTES];
};

struct handshake_reply {
    uint8_t result, mac[KEY_BYTES];
};

enum handshake_result {
    HANDSHAKE_PENDING,
    HANDSHAKE_ADMITTED,
    HANDSHAKE_OTHER_JOB,
    HANDSHAKE_WRONG_SECRET,
    HANDSHAKE_DECLINED, /* the right job, but not what this listener is for */
    HANDSHAKE_FOREIGN,  /* the other side is not gradsync */
    HANDSHAKE_BROKEN
};

struct handshake {
    int fd;
    bool dialled, challenged;
    enum handshake_result result;
    int cause;  /* if broken: an errno, or 0 for end of file */
    size_t got; /* of the message that is due */
    struct job_key key;
    struct handshake_challenge challenge;
    struct handshake_hello hello;
    struct handshake_reply reply;
};

/* Whether to admit a dialler that has proved the key. */
typedef bool handshake_filter(void *context, const struct connect_request *request);

/* Both take over `fd`. If it is -1, the handshake is broken with errno. */
void handshake_dial(struct handshake *handshake, int fd, const struct job_key *key,
                    struct connect_request request);
void handshake_accept(struct handshake *handshake, int fd, const struct job_key *key);

/* Goes on with what has arrived, and never blocks nor reads past the handshake. A dialler needs no judge. */
enum handshake_result handshake_step(struct handshake *handshake, handshake_filter *admit, void *context);

/* Why a dial has not succeeded. */
const char *handshake_explain(const struct handshake *handshake, char *text);

#endif
