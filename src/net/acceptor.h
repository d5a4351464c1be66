/* Listeners, and the handshakes under way in either direction. Nothing here blocks, so a stranger who
 * connects and says little or nothing delays nobody. One thread drives a lobby. */
#ifndef NET_ACCEPTOR_H
#define NET_ACCEPTOR_H

#include "net/handshake.h"
#include "net/socket.h"

enum {
    LOBBY_LISTENERS = 2,
    LOBBY_CALLERS_MAX = 128, /* one more pushes out the oldest, who dials again if it is a rank */
    LOBBY_DIALS_MAX = 256,
    LOBBY_POLLS_MAX = LOBBY_LISTENERS + LOBBY_CALLERS_MAX + LOBBY_DIALS_MAX
};

struct visit {
    struct handshake handshake;
    struct address address; /* of the other side */
    int64_t since;
};

struct lobby {
    int listeners[LOBBY_LISTENERS]; /* -1 if unused; the lobby closes them */
    struct job_key pass;
    handshake_judge *judge;
    /* Hears how each handshake ended. It keeps the connection by setting the handshake's fd to -1. */
    void (*finish)(void *context, struct visit *visit);
    void *context;

    int starved; /* the errno for which the last connection could not be accepted, or 0 */
    int64_t resume;
    int count, dials;
    struct visit *visits; /* oldest first */
};

/* The caller then sets any listeners. A lobby that failed to open can still be closed. */
gsync_status lobby_open(struct lobby *lobby, const struct job_key *pass, handshake_judge *judge,
                        void (*finish)(void *context, struct visit *visit), void *context);
void lobby_close(struct lobby *lobby);

/* Starts a dial, unless one to `address` is under way or too many are. It has no time limit of its own. */
void lobby_dial(struct lobby *lobby, const struct address *address, struct connect_request intent);

/* Gives up the dials to `address`, if it is not NULL, and those older than `age_ns`. `finish` hears of the
 * latter, with the outcome still pending. */
void lobby_hang_up(struct lobby *lobby, const struct address *address, int64_t age_ns);

/* Says what to poll, and then acts on the result. No other call on the lobby may come between the two. */
size_t lobby_list(const struct lobby *lobby, struct pollfd *fds);
void lobby_serve(struct lobby *lobby, const struct pollfd *fds);

/* Both of those around deadline_poll, for a thread that has nothing else to wait for. */
gsync_status lobby_wait(struct lobby *lobby, struct deadline *deadline, int64_t ns);

#endif
