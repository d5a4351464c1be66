/* Listeners, and the handshakes under way in either direction. Nothing here blocks, so a stranger who
 * connects and says little or nothing delays nobody. One thread drives a lobby. */
#ifndef NET_ACCEPTOR_H
#define NET_ACCEPTOR_H

#include "net/handshake.h"
#include "net/socket.h"

enum {
    ACCEPTOR_LISTENERS = 2,
    ACCEPTOR_INBOUND_MAX = 128, /* one more pushes out the oldest, who dials again if it is a rank */
    ACCEPTOR_DIALS_MAX = 256,
    ACCEPTOR_POLLS_MAX = ACCEPTOR_LISTENERS + ACCEPTOR_INBOUND_MAX + ACCEPTOR_DIALS_MAX
};

struct pending_connection {
    struct handshake handshake;
    struct address address; /* of the other side */
    int64_t since;
};

struct acceptor {
    int listeners[ACCEPTOR_LISTENERS]; /* -1 if unused; the lobby closes them */
    struct job_key key;
    handshake_filter *admit;
    /* Hears how each handshake ended. It keeps the connection by setting the handshake's fd to -1. */
    void (*finish)(void *context, struct pending_connection *pending);
    void *context;

    int shortage; /* the errno for which the last connection could not be accepted, or 0 */
    int64_t resume_at;
    int count, dials;
    struct pending_connection *pending; /* oldest first */
};

/* The caller then sets any listeners. A lobby that failed to open can still be closed. */
gsync_status acceptor_open(struct acceptor *acceptor, const struct job_key *key, handshake_filter *admit,
                           void (*finish)(void *context, struct pending_connection *pending), void *context);
void acceptor_close(struct acceptor *acceptor);

/* Starts a dial, unless one to `address` is under way or too many are. It has no time limit of its own. */
void acceptor_dial(struct acceptor *acceptor, const struct address *address, struct connect_request request);

/* Gives up the dials to `address`, if it is not NULL, and those older than `age_ns`. `finish` hears of the
 * latter, with the outcome still pending. */
void acceptor_cancel_dials(struct acceptor *acceptor, const struct address *address, int64_t age_ns);

/* Says what to poll, and then acts on the result. No other call on the lobby may come between the two. */
size_t acceptor_poll_fds(const struct acceptor *acceptor, struct pollfd *fds);
void acceptor_serve(struct acceptor *acceptor, const struct pollfd *fds);

/* Both of those around deadline_poll, for a thread that has nothing else to wait for. */
gsync_status acceptor_wait(struct acceptor *acceptor, struct deadline *deadline, int64_t ns);

#endif
