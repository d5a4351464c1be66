#include "net/acceptor.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "os/fd.h"

enum { ACCEPTS_AT_ONCE = 16 };
static const int64_t CALLER_LIMIT_NS = 10 * NS_PER_S, STARVED_PAUSE_NS = 50 * NS_PER_MS;

gsync_status lobby_open(struct lobby *lobby, const struct job_key *pass, handshake_judge *judge,
                        void (*finish)(void *context, struct visit *visit), void *context) {
    *lobby = (struct lobby){{-1, -1}, *pass, judge, finish, context, .visits = NULL};
    lobby->visits = malloc((LOBBY_CALLERS_MAX + LOBBY_DIALS_MAX) * sizeof *lobby->visits);
    return lobby->visits ? GSYNC_OK : FAIL_MEMORY("handshakes");
}

static void drop(struct lobby *lobby, int index) {
    struct visit *visit = &lobby->visits[index];
    fd_close(&visit->handshake.fd);
    lobby->dials -= visit->handshake.dialled;
    memmove(visit, visit + 1, (size_t)(--lobby->count - index) * sizeof *visit);
}

void lobby_close(struct lobby *lobby) {
    for (int i = 0; i < LOBBY_LISTENERS; i++) fd_close(&lobby->listeners[i]);
    while (lobby->count) drop(lobby, lobby->count - 1);
    free(lobby->visits);
    lobby->visits = NULL;
}

static bool is_dial_to(const struct visit *visit, const struct address *address) {
    return visit->handshake.dialled && memcmp(&visit->address, address, sizeof *address) == 0;
}

void lobby_dial(struct lobby *lobby, const struct address *address, struct connect_request intent) {
    if (lobby->dials == LOBBY_DIALS_MAX) return;
    for (int i = 0; i < lobby->count; i++)
        if (is_dial_to(&lobby->visits[i], address)) return;
    struct visit visit = {.address = *address, .since = clock_ns()};
    handshake_dial(&visit.handshake, socket_connect(address), &lobby->pass, intent);
    if (visit.handshake.outcome != OUTCOME_PENDING) {
        lobby->finish(lobby->context, &visit);
        return;
    }
    lobby->visits[lobby->count++] = visit;
    lobby->dials++;
}

void lobby_hang_up(struct lobby *lobby, const struct address *address, int64_t age_ns) {
    int64_t now = clock_ns();
    for (int i = lobby->count - 1; i >= 0; i--) {
        struct visit *visit = &lobby->visits[i];
        bool old = visit->handshake.dialled && now - visit->since >= age_ns;
        if (old) lobby->finish(lobby->context, visit);
        if (old || (address && is_dial_to(visit, address))) drop(lobby, i);
    }
}

size_t lobby_list(const struct lobby *lobby, struct pollfd *fds) {
    bool resting = lobby->starved && clock_ns() < lobby->resume;
    for (int i = 0; i < LOBBY_LISTENERS; i++)
        fds[i] = (struct pollfd){resting ? -1 : lobby->listeners[i], POLLIN, 0};
    for (int i = 0; i < lobby->count; i++)
        fds[LOBBY_LISTENERS + i] = (struct pollfd){lobby->visits[i].handshake.fd, POLLIN, 0};
    return (size_t)LOBBY_LISTENERS + (size_t)lobby->count;
}

static bool drop_oldest_caller(struct lobby *lobby) {
    for (int i = 0; i < lobby->count; i++) {
        if (lobby->visits[i].handshake.dialled) continue;
        drop(lobby, i);
        return true;
    }
    return false;
}

/* Out of descriptors, the listener stays readable, and would keep the thread spinning if it were polled. */
static void accept_callers(struct lobby *lobby, int listener) {
    for (int i = 0; i < ACCEPTS_AT_ONCE; i++) {
        int fd = socket_accept(listener);
        if (fd < 0 && socket_is_shortage(errno)) {
            int cause = errno;
            if (i == 0 && !drop_oldest_caller(lobby)) lobby->starved = cause;
            lobby->resume = clock_ns() + STARVED_PAUSE_NS;
        }
        if (fd < 0) return;
        lobby->starved = 0;
        if (lobby->count - lobby->dials == LOBBY_CALLERS_MAX) drop_oldest_caller(lobby);
        struct visit *visit = &lobby->visits[lobby->count++];
        *visit = (struct visit){.address = socket_peer(fd), .since = clock_ns()};
        handshake_accept(&visit->handshake, fd, &lobby->pass);
    }
}

void lobby_serve(struct lobby *lobby, const struct pollfd *fds) {
    int64_t now = clock_ns();
    for (int i = lobby->count - 1; i >= 0; i--) {
        struct visit *visit = &lobby->visits[i];
        if (fds[LOBBY_LISTENERS + i].revents) handshake_step(&visit->handshake, lobby->judge, lobby->context);
        bool ended = visit->handshake.outcome != OUTCOME_PENDING;
        if (ended) lobby->finish(lobby->context, visit);
        if (ended || (!visit->handshake.dialled && now - visit->since > CALLER_LIMIT_NS)) drop(lobby, i);
    }
    for (int i = 0; i < LOBBY_LISTENERS; i++)
        if (fds[i].revents) accept_callers(lobby, lobby->listeners[i]);
}

gsync_status lobby_wait(struct lobby *lobby, struct deadline *deadline, int64_t ns) {
    struct pollfd fds[LOBBY_POLLS_MAX];
    TRY(deadline_poll(deadline, fds, lobby_list(lobby, fds), ns));
    lobby_serve(lobby, fds);
    return GSYNC_OK;
}
