#include "net/acceptor.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "os/fd.h"

enum { ACCEPTS_AT_ONCE = 16 };
static const int64_t INBOUND_LIMIT_NS = 10 * NS_PER_S, SHORTAGE_PAUSE_NS = 50 * NS_PER_MS;

gsync_status acceptor_open(struct acceptor *acceptor, const struct job_key *key, handshake_filter *admit,
                           void (*finish)(void *context, struct pending_connection *pending), void *context) {
    *acceptor = (struct acceptor){{-1, -1}, *key, admit, finish, context, .pending = NULL};
    acceptor->pending = malloc((ACCEPTOR_INBOUND_MAX + ACCEPTOR_DIALS_MAX) * sizeof *acceptor->pending);
    return acceptor->pending ? GSYNC_OK : FAIL_MEMORY("handshakes");
}

static void drop(struct acceptor *acceptor, int index) {
    struct pending_connection *pending = &acceptor->pending[index];
    fd_close(&pending->handshake.fd);
    acceptor->dials -= pending->handshake.dialled;
    memmove(pending, pending + 1, (size_t)(--acceptor->count - index) * sizeof *pending);
}

void acceptor_close(struct acceptor *acceptor) {
    for (int i = 0; i < ACCEPTOR_LISTENERS; i++) fd_close(&acceptor->listeners[i]);
    while (acceptor->count) drop(acceptor, acceptor->count - 1);
    free(acceptor->pending);
    acceptor->pending = NULL;
}

void acceptor_dial(struct acceptor *acceptor, const struct address *address, struct connect_request request) {
    if (acceptor->dials == ACCEPTOR_DIALS_MAX) return;
    for (int i = 0; i < acceptor->count; i++) {
        const struct pending_connection *other = &acceptor->pending[i];
        if (other->handshake.dialled && memcmp(&other->address, address, sizeof *address) == 0 &&
            memcmp(&other->handshake.hello.request, &request, sizeof request) == 0)
            return;
    }
    struct pending_connection pending = {.address = *address, .since = clock_ns()};
    handshake_dial(&pending.handshake, socket_connect(address), &acceptor->key, request);
    if (pending.handshake.result != HANDSHAKE_PENDING) {
        acceptor->finish(acceptor->context, &pending);
        return;
    }
    acceptor->pending[acceptor->count++] = pending;
    acceptor->dials++;
}

static bool is_connected(const struct pending_connection *pending) {
    return socket_peer(pending->handshake.fd).family != FAMILY_NONE;
}

static void cancel_dials(struct acceptor *acceptor, int64_t connecting_ns, int64_t total_ns) {
    int64_t now = clock_ns();
    for (int i = acceptor->count - 1; i >= 0; i--) {
        struct pending_connection *pending = &acceptor->pending[i];
        int64_t age_ns = now - pending->since;
        if (!pending->handshake.dialled || age_ns < connecting_ns) continue;
        if (age_ns < total_ns && is_connected(pending)) continue;
        acceptor->finish(acceptor->context, pending);
        drop(acceptor, i);
    }
}

void acceptor_cancel_dials(struct acceptor *acceptor, int64_t age_ns) {
    cancel_dials(acceptor, age_ns, age_ns);
}

void acceptor_expire_dials(struct acceptor *acceptor, int64_t round_trip_ns) {
    cancel_dials(acceptor, round_trip_ns, (HANDSHAKE_ROUND_TRIPS + 1) * round_trip_ns);
}

size_t acceptor_poll_fds(const struct acceptor *acceptor, struct pollfd *fds) {
    bool paused = acceptor->shortage && clock_ns() < acceptor->resume_at;
    for (int i = 0; i < ACCEPTOR_LISTENERS; i++)
        fds[i] = (struct pollfd){paused ? -1 : acceptor->listeners[i], POLLIN, 0};
    for (int i = 0; i < acceptor->count; i++)
        fds[ACCEPTOR_LISTENERS + i] = (struct pollfd){acceptor->pending[i].handshake.fd, POLLIN, 0};
    return (size_t)ACCEPTOR_LISTENERS + (size_t)acceptor->count;
}

static bool drop_oldest_inbound(struct acceptor *acceptor) {
    for (int i = 0; i < acceptor->count; i++) {
        if (acceptor->pending[i].handshake.dialled) continue;
        drop(acceptor, i);
        return true;
    }
    return false;
}

/* When the process is out of descriptors, the listener stays readable, and polling it would make the thread
 * spin. So we free a descriptor if we can, and otherwise record the shortage and pause the listeners. */
static void accept_inbound(struct acceptor *acceptor, int listener) {
    for (int i = 0; i < ACCEPTS_AT_ONCE; i++) {
        int fd = socket_accept(listener);
        if (fd < 0 && socket_is_shortage(errno)) {
            int cause = errno;
            if (i == 0 && !drop_oldest_inbound(acceptor)) acceptor->shortage = cause;
            acceptor->resume_at = clock_ns() + SHORTAGE_PAUSE_NS;
        }
        if (fd < 0) return;
        acceptor->shortage = 0;
        if (acceptor->count - acceptor->dials == ACCEPTOR_INBOUND_MAX) drop_oldest_inbound(acceptor);
        struct pending_connection *pending = &acceptor->pending[acceptor->count++];
        *pending = (struct pending_connection){.address = socket_peer(fd), .since = clock_ns()};
        handshake_accept(&pending->handshake, fd, &acceptor->key);
    }
}

void acceptor_serve(struct acceptor *acceptor, const struct pollfd *fds) {
    int64_t now = clock_ns();
    for (int i = acceptor->count - 1; i >= 0; i--) {
        struct pending_connection *pending = &acceptor->pending[i];
        if (fds[ACCEPTOR_LISTENERS + i].revents)
            handshake_step(&pending->handshake, acceptor->admit, acceptor->context);
        bool ended = pending->handshake.result != HANDSHAKE_PENDING;
        if (ended) acceptor->finish(acceptor->context, pending);
        if (ended || (!pending->handshake.dialled && now - pending->since > INBOUND_LIMIT_NS))
            drop(acceptor, i);
    }
    for (int i = 0; i < ACCEPTOR_LISTENERS; i++)
        if (fds[i].revents) accept_inbound(acceptor, acceptor->listeners[i]);
}

gsync_status acceptor_wait(struct acceptor *acceptor, struct deadline *deadline, int64_t ns) {
    struct pollfd fds[ACCEPTOR_POLLS_MAX];
    TRY(deadline_poll(deadline, fds, acceptor_poll_fds(acceptor, fds), ns));
    acceptor_serve(acceptor, fds);
    return GSYNC_OK;
}
