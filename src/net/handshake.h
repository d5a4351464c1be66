/* The handshake that opens every connection: mutual challenge-response authentication with a shared key.
 *
 *   1. The accepting side sends a challenge, which holds a random nonce.
 *   2. The dialler sends a hello: its own nonce, the job's public tag, its connect request, and a MAC (keyed
 *      BLAKE2b) over all of that and the challenge.
 *   3. The accepting side checks the tag, the MAC and the request, and replies with the result. If it admits
 *      the dialler, the reply holds its own MAC over the same bytes.
 *
 * It costs three small messages, so a dialler is admitted three round trips after it calls connect. Unless
 * the key says to encrypt, the bytes that follow are neither signed nor encrypted. If it does, then on TCP
 * the reply only accepts the key, and as with STARTTLS two more steps follow, in one more round trip:
 *
 *   4. Both run a TLS handshake, whose pre-shared key is a third MAC over the same bytes. That binds the
 *      session to this request. The accepting side is the TLS client, because it is its turn to speak.
 *   5. The accepting side checks the request, and sends the reply again, inside TLS.
 *
 * The MACs also cover whether their sender encrypts, so that nobody can talk either side out of it.
 *
 * The accepting side speaks first, so a dialler never sends anything to another program's port. It shows its
 * MAC last, so an outsider that connects gets nothing against which to guess the secret. The messages have
 * fixed sizes and a layout that all versions keep, so that ranks of different versions get far enough to
 * report that. Integers are little-endian. */
#ifndef NET_HANDSHAKE_H
#define NET_HANDSHAKE_H

#include "net/secret.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs travel as they lie in memory");

enum { MAGIC_BYTES = 8, NONCE_BYTES = 16, HANDSHAKE_ROUND_TRIPS = 4 /* at most */ };

enum connect_purpose {
    CONNECT_RENDEZVOUS,     /* a peer joins the rendezvous */
    CONNECT_CONTROL,        /* a connection of the control overlay */
    CONNECT_DATA,           /* a data connection, for job_take */
    CONNECT_FROM_SURVIVOR,  /* a survivor probes for a restarted rank */
    CONNECT_FROM_RESTARTED, /* a restarted rank probes for a survivor */
    CONNECT_FROM_NEWCOMER,  /* a newcomer asks a running job to admit it */
    CONNECT_TO_NEWCOMER,    /* a running job shows a newcomer where it is */
    CONNECT_SPARE           /* a data connection that no group has claimed yet */
};

/* What the dialler wants the connection for. */
struct connect_request {
    uint32_t purpose;
    int32_t from, to; /* ranks of the job; launch ranks in a probe */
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
    HANDSHAKE_DECLINED,           /* the key is right, but the listener does not want this request */
    HANDSHAKE_ENCRYPTION_DIFFERS, /* the key is right and the request is wanted, but only one side encrypts */
    HANDSHAKE_FOREIGN,            /* the other side is not gradsync */
    HANDSHAKE_BROKEN
};

enum handshake_stage { STAGE_CHALLENGE, STAGE_PROOF, STAGE_TLS, STAGE_ENCRYPTED_REPLY };

struct handshake {
    int fd;
    bool dialled;
    enum handshake_stage stage;
    enum handshake_result result;
    int cause;  /* if broken: an errno, or 0 for end of file */
    size_t got; /* the bytes received of the next message */
    /* When this side last sent a message, and how long the last answer took to come. */
    int64_t sent_at, round_trip_ns;
    struct job_key key;
    struct handshake_challenge challenge;
    struct handshake_hello hello;
    struct handshake_reply reply;
};

/* Decides whether to admit a dialler that has proved the key. */
typedef bool handshake_filter(void *context, const struct connect_request *request);

/* These start a handshake on `fd`. If a dialler's `fd` is -1, the handshake is broken, with errno as its
 * cause. */
void handshake_dial(struct handshake *handshake, int fd, const struct job_key *key,
                    struct connect_request request);
void handshake_accept(struct handshake *handshake, int fd, const struct job_key *key);

/* Advances the handshake with what has arrived. It never blocks, and never reads past the handshake's last
 * byte. A dialler may pass NULL for `admit`. */
enum handshake_result handshake_step(struct handshake *handshake, handshake_filter *admit, void *context);

/* Says why a dial has not succeeded. `text` is scratch space of CAUSE_TEXT_MAX bytes. */
const char *handshake_explain(const struct handshake *handshake, char *text);

#endif
