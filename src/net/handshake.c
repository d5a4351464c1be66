#include "net/handshake.h"

#include <errno.h>
#include <sodium.h>
#include <string.h>

#include "net/socket.h"
#include "net/stream.h"

static const uint8_t MAGIC[MAGIC_BYTES] = {'g', 'r', 'a', 'd', 's', 'y', 'n', 'c'};

/* The role is part of what is signed, so that neither side's proof can be played back as the other's. */
enum role { ROLE_DIALLER = 'D', ROLE_ACCEPTOR = 'A' };

static void prove(const struct handshake *handshake, uint8_t role, uint8_t proof[KEY_BYTES]) {
    crypto_generichash_state state;
    crypto_generichash_init(&state, handshake->pass.key, KEY_BYTES, KEY_BYTES);
    crypto_generichash_update(&state, &role, 1);
    crypto_generichash_update(&state, (const uint8_t *)&handshake->challenge, sizeof handshake->challenge);
    crypto_generichash_update(&state, (const uint8_t *)&handshake->hello, offsetof(struct hello, proof));
    crypto_generichash_final(&state, proof, KEY_BYTES);
}

static bool is_proof(const struct handshake *handshake, uint8_t role, const uint8_t shown[KEY_BYTES]) {
    uint8_t expected[KEY_BYTES];
    prove(handshake, role, expected);
    return crypto_verify_32(expected, shown) == 0;
}

static void set_broken(struct handshake *handshake, int cause) {
    handshake->outcome = OUTCOME_BROKEN;
    handshake->cause = cause;
}

/* A fresh socket always has room for these few bytes. */
static void say(struct handshake *handshake, const void *message, size_t bytes) {
    if (stream_send(handshake->fd, message, bytes) != (ssize_t)bytes) set_broken(handshake, errno);
}

/* Whether all of `message` is there. */
static bool hear(struct handshake *handshake, void *message, size_t bytes, bool has_magic) {
    ssize_t got = stream_receive(handshake->fd, (char *)message + handshake->got, bytes - handshake->got);
    if (got == 0 || (got < 0 && !stream_would_block())) set_broken(handshake, got ? errno : 0);
    if (got <= 0) return false;
    handshake->got += (size_t)got;
    if (has_magic &&
        memcmp(message, MAGIC, handshake->got < MAGIC_BYTES ? handshake->got : MAGIC_BYTES) != 0) {
        handshake->outcome = OUTCOME_FOREIGN;
        return false;
    }
    if (handshake->got < bytes) return false;
    handshake->got = 0;
    return true;
}

void handshake_dial(struct handshake *handshake, int fd, const struct job_key *pass,
                    struct connect_request intent) {
    *handshake = (struct handshake){.fd = fd, .dialled = true, .pass = *pass};
    if (fd < 0) set_broken(handshake, errno);
    handshake->hello = (struct hello){.tag = pass->tag, .intent = intent};
    memcpy(handshake->hello.magic, MAGIC, MAGIC_BYTES);
    secret_random(handshake->hello.nonce, NONCE_BYTES);
}

void handshake_accept(struct handshake *handshake, int fd, const struct job_key *pass) {
    *handshake = (struct handshake){.fd = fd, .pass = *pass};
    memcpy(handshake->challenge.magic, MAGIC, MAGIC_BYTES);
    secret_random(handshake->challenge.nonce, NONCE_BYTES);
    say(handshake, &handshake->challenge, sizeof handshake->challenge);
}

static void step_dialler(struct handshake *handshake) {
    if (!handshake->challenged) {
        if (!hear(handshake, &handshake->challenge, sizeof handshake->challenge, true)) return;
        handshake->challenged = true;
        prove(handshake, ROLE_DIALLER, handshake->hello.proof);
        say(handshake, &handshake->hello, sizeof handshake->hello);
        return;
    }
    if (!hear(handshake, &handshake->answer, sizeof handshake->answer, false)) return;
    enum outcome outcome = handshake->answer.outcome;
    if (outcome < OUTCOME_ADMITTED || outcome > OUTCOME_DECLINED) outcome = OUTCOME_FOREIGN;
    if (outcome == OUTCOME_ADMITTED && !is_proof(handshake, ROLE_ACCEPTOR, handshake->answer.proof))
        outcome = OUTCOME_WRONG_SECRET;
    handshake->outcome = outcome;
}

static enum outcome weigh_hello(const struct handshake *handshake, handshake_judge *judge, void *context) {
    if (handshake->hello.tag != handshake->pass.tag) return OUTCOME_OTHER_JOB;
    if (!is_proof(handshake, ROLE_DIALLER, handshake->hello.proof)) return OUTCOME_WRONG_SECRET;
    return judge(context, &handshake->hello.intent) ? OUTCOME_ADMITTED : OUTCOME_DECLINED;
}

static void step_acceptor(struct handshake *handshake, handshake_judge *judge, void *context) {
    if (!hear(handshake, &handshake->hello, sizeof handshake->hello, true)) return;
    handshake->outcome = weigh_hello(handshake, judge, context);
    handshake->answer.outcome = (uint8_t)handshake->outcome;
    if (handshake->outcome == OUTCOME_ADMITTED) prove(handshake, ROLE_ACCEPTOR, handshake->answer.proof);
    say(handshake, &handshake->answer, sizeof handshake->answer);
}

enum outcome handshake_step(struct handshake *handshake, handshake_judge *judge, void *context) {
    if (handshake->outcome != OUTCOME_PENDING) return handshake->outcome;
    if (handshake->dialled) step_dialler(handshake);
    else step_acceptor(handshake, judge, context);
    return handshake->outcome;
}

const char *handshake_explain(const struct handshake *handshake, char *text) {
    switch (handshake->outcome) {
    case OUTCOME_OTHER_JOB: return "another job listens there";
    case OUTCOME_WRONG_SECRET: return "the job's secret differs there";
    case OUTCOME_DECLINED: return "it does not expect this rank";
    case OUTCOME_FOREIGN: return "another program listens there";
    case OUTCOME_BROKEN: return socket_cause(handshake->cause, text);
    default: break;
    }
    bool connected = socket_peer(handshake->fd).family != FAMILY_NONE;
    return connected ? "what listens there does not answer" : "no answer";
}
