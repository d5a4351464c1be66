/* An acceptor drives listening sockets and the handshakes that are under way, both inbound and dialled.
 * Nothing here blocks, so a client that connects and sends little or nothing delays nobody. One thread drives
 * each acceptor. */
#ifndef NET_ACCEPTOR_H
#define NET_ACCEPTOR_H

#include "net/handshake.h"
#include "net/socket.h"

enum {
    ACCEPTOR_LISTENERS = 2,
    ACCEPTOR_INBOUND_MAX = 128, /* one more evicts the oldest; a real rank then dials again */
    ACCEPTOR_DIALS_MAX = 256,
    ACCEPTOR_POLLS_MAX = ACCEPTOR_LISTENERS + ACCEPTOR_INBOUND_MAX + ACCEPTOR_DIALS_MAX
};

/* A connection whose handshake has not ended yet. */
struct pending_connection {
    struct handshake handshake;
    struct address address; /* of the other side */
    int64_t since;
};

struct acceptor {
    int listeners[ACCEPTOR_LISTENERS]; /* -1 if unused; the acceptor closes them */
    struct job_key key;
    handshake_filter *admit;
    /* This is called with the result of each handshake. To keep the connection, it takes the handshake's fd
     * and sets it to -1. */
    void (*finish)(void *context, struct pending_connection *pending);
    void *context;

    int shortage; /* the errno for which the last connection could not be accepted, or 0 */
    int64_t resume_at;
    int count, dials;
    struct pending_connection *pending; /* oldest first */
};

/* The caller sets the listeners, if any, afterwards. An acceptor that failed to open can still be closed. */
gsync_status acceptor_open(struct acceptor *acceptor, const struct job_key *key, handshake_filter *admit,
                           void (*finish)(void *context, struct pending_connection *pending), void *context);
void acceptor_close(struct acceptor *acceptor);

/* Starts a dial, unless one to `address` with the same request is under way, or too many are. A dial has no
 * time limit until the caller applies one with one of the next two functions. */
void acceptor_dial(struct acceptor *acceptor, const struct address *address, struct connect_request request);

/* Cancels the dials that are older than `age_ns`. `finish` gets them, with the result still pending. */
void acceptor_cancel_dials(struct acceptor *acceptor, int64_t age_ns);

/* Cancels the dials that would have ended by now if a round trip took at most `round_trip_ns`. One that has
 * not connected goes after a single round trip, so that the caller dials again before TCP backs off far. */
void acceptor_expire_dials(struct acceptor *acceptor, int64_t round_trip_ns);

/* acceptor_poll_fds fills in at most ACCEPTOR_POLLS_MAX entries and returns their count. The caller polls
 * them and passes them to acceptor_serve. No other call on the acceptor may come between the two. */
size_t acceptor_poll_fds(const struct acceptor *acceptor, struct pollfd *fds);
void acceptor_serve(struct acceptor *acceptor, const struct pollfd *fds);

/* Calls those two around deadline_poll, for a thread that has nothing else to wait for. */
gsync_status acceptor_wait(struct acceptor *acceptor, struct deadline *deadline, int64_t ns);

#endif
