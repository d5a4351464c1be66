#include "net/handshake.h"

#include <errno.h>
#include <sodium.h>
#include <string.h>

#include "net/socket.h"
#include "net/stream.h"

static const uint8_t MAGIC[MAGIC_BYTES] = {'g', 'r', 'a', 'd', 's', 'y', 'n', 'c'};

/* The MAC covers the sender's role, which prevents a reflection attack: neither side's MAC can be replayed as
 * the other's. */
enum handshake_role { ROLE_DIALLER = 'D', ROLE_ACCEPTOR = 'A' };

static void compute_mac(const struct handshake *handshake, uint8_t role, uint8_t mac[KEY_BYTES]) {
    crypto_generichash_state state;
    crypto_generichash_init(&state, handshake->key.bytes, KEY_BYTES, KEY_BYTES);
    crypto_generichash_update(&state, &role, 1);
    crypto_generichash_update(&state, (const uint8_t *)&handshake->challenge, sizeof handshake->challenge);
    crypto_generichash_update(&state, (const uint8_t *)&handshake->hello,
                              offsetof(struct handshake_hello, mac));
    crypto_generichash_final(&state, mac, KEY_BYTES);
}

static bool verify_mac(const struct handshake *handshake, uint8_t role, const uint8_t received[KEY_BYTES]) {
    uint8_t expected[KEY_BYTES];
    compute_mac(handshake, role, expected);
    return crypto_verify_32(expected, received) == 0;
}

static void set_broken(struct handshake *handshake, int cause) {
    handshake->result = HANDSHAKE_BROKEN;
    handshake->cause = cause;
}

/* A new socket always has room for these few bytes, so a short write is a failure. */
static void send_message(struct handshake *handshake, const void *message, size_t bytes) {
    handshake->sent_at = clock_ns();
    if (stream_send(handshake->fd, message, bytes) != (ssize_t)bytes) set_broken(handshake, errno);
}

/* Reads what has arrived of `message`, and returns whether it is complete. */
static bool receive_message(struct handshake *handshake, void *message, size_t bytes, bool has_magic) {
    ssize_t got = stream_receive(handshake->fd, (char *)message + handshake->got, bytes - handshake->got);
    if (got == 0 || (got < 0 && !stream_would_block())) set_broken(handshake, got ? errno : 0);
    if (got <= 0) return false;
    handshake->got += (size_t)got;
    if (has_magic &&
        memcmp(message, MAGIC, handshake->got < MAGIC_BYTES ? handshake->got : MAGIC_BYTES) != 0) {
        handshake->result = HANDSHAKE_FOREIGN;
        return false;
    }
    if (handshake->got < bytes) return false;
    handshake->got = 0;
    if (handshake->sent_at) handshake->round_trip_ns = clock_ns() - handshake->sent_at;
    return true;
}

void handshake_dial(struct handshake *handshake, int fd, const struct job_key *key,
                    struct connect_request request) {
    *handshake = (struct handshake){.fd = fd, .dialled = true, .key = *key};
    if (fd < 0) set_broken(handshake, errno);
    handshake->hello = (struct handshake_hello){.tag = key->tag, .request = request};
    memcpy(handshake->hello.magic, MAGIC, MAGIC_BYTES);
    secret_random(handshake->hello.nonce, NONCE_BYTES);
}

void handshake_accept(struct handshake *handshake, int fd, const struct job_key *key) {
    *handshake = (struct handshake){.fd = fd, .key = *key};
    memcpy(handshake->challenge.magic, MAGIC, MAGIC_BYTES);
    secret_random(handshake->challenge.nonce, NONCE_BYTES);
    send_message(handshake, &handshake->challenge, sizeof handshake->challenge);
}

static void step_dialler(struct handshake *handshake) {
    if (!handshake->challenged) {
        if (!receive_message(handshake, &handshake->challenge, sizeof handshake->challenge, true)) return;
        handshake->challenged = true;
        compute_mac(handshake, ROLE_DIALLER, handshake->hello.mac);
        send_message(handshake, &handshake->hello, sizeof handshake->hello);
        return;
    }
    if (!receive_message(handshake, &handshake->reply, sizeof handshake->reply, false)) return;
    enum handshake_result result = handshake->reply.result;
    if (result < HANDSHAKE_ADMITTED || result > HANDSHAKE_DECLINED) result = HANDSHAKE_FOREIGN;
    if (result == HANDSHAKE_ADMITTED && !verify_mac(handshake, ROLE_ACCEPTOR, handshake->reply.mac))
        result = HANDSHAKE_WRONG_SECRET;
    handshake->result = result;
}

static void step_acceptor(struct handshake *handshake, handshake_filter *admit, void *context) {
    if (!receive_message(handshake, &handshake->hello, sizeof handshake->hello, true)) return;
    const struct handshake_hello *hello = &handshake->hello;
    if (hello->tag != handshake->key.tag) handshake->result = HANDSHAKE_OTHER_JOB;
    else if (!verify_mac(handshake, ROLE_DIALLER, hello->mac)) handshake->result = HANDSHAKE_WRONG_SECRET;
    else handshake->result = admit(context, &hello->request) ? HANDSHAKE_ADMITTED : HANDSHAKE_DECLINED;
    handshake->reply.result = (uint8_t)handshake->result;
    if (handshake->result == HANDSHAKE_ADMITTED) compute_mac(handshake, ROLE_ACCEPTOR, handshake->reply.mac);
    send_message(handshake, &handshake->reply, sizeof handshake->reply);
}

enum handshake_result handshake_step(struct handshake *handshake, handshake_filter *admit, void *context) {
    if (handshake->result != HANDSHAKE_PENDING) return handshake->result;
    if (handshake->dialled) step_dialler(handshake);
    else step_acceptor(handshake, admit, context);
    return handshake->result;
}

const char *handshake_explain(const struct handshake *handshake, char *text) {
    switch (handshake->result) {
    case HANDSHAKE_OTHER_JOB: return "another job listens there";
    case HANDSHAKE_WRONG_SECRET: return "the job's secret differs there";
    case HANDSHAKE_DECLINED: return "it does not expect this rank";
    case HANDSHAKE_FOREIGN: return "another program listens there";
    case HANDSHAKE_BROKEN: return socket_cause(handshake->cause, text);
    default: break;
    }
    bool connected = socket_peer(handshake->fd).family != FAMILY_NONE;
    return connected ? "what listens there does not answer" : "no answer";
}
