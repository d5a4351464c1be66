#include "transport/tcp/link.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/types.h"
#include "net/stream.h"
#include "os/fd.h"

/* With several connections, the stream is dealt out to them in stripes, so each has its own window and
 * may take its own path through the network. */
enum { STRIPE_BYTES = 64 << 10, STRIPE_PARTS = 32 };

enum { SMALL_BYTES = 4096 + 64 };

struct tcp_link {
    struct link link;
    int count;
    int sockets[TCP_CONNECTIONS_MAX];
    uint64_t moved[2]; /* by direction */
};

static int tcp_descriptor(const struct link *link, enum direction direction) {
    const struct tcp_link *tcp = (const struct tcp_link *)link;
    return tcp->sockets[tcp->count == 1 ? 0 : tcp->moved[direction] / STRIPE_BYTES % tcp->count];
}

static int clip(const struct iovec *parts, int count, size_t bytes, struct iovec clipped[STRIPE_PARTS]) {
    int kept = 0;
    for (; kept < count && kept < STRIPE_PARTS && bytes > 0; kept++) {
        clipped[kept] = (struct iovec){parts[kept].iov_base, min_size(parts[kept].iov_len, bytes)};
        bytes -= clipped[kept].iov_len;
    }
    return kept;
}

/* The kernel takes longer over a list of parts than it takes to copy a few small ones. */
static ssize_t move_small(int socket, enum direction direction, const struct iovec *parts, int count,
                          size_t bytes) {
    char joined[SMALL_BYTES];
    if (direction == OUTGOING) {
        for (size_t at = 0; at < bytes; at += parts++->iov_len)
            memcpy(joined + at, parts->iov_base, parts->iov_len);
        return stream_send(socket, joined, bytes);
    }
    ssize_t moved = stream_receive(socket, joined, bytes);
    for (ssize_t at = 0; at < moved && count-- > 0; at += (ssize_t)parts++->iov_len)
        memcpy(parts->iov_base, joined + at, min_size(parts->iov_len, moved - at));
    return moved;
}

static ssize_t move_parts(int socket, enum direction direction, const struct iovec *parts, int count) {
    size_t bytes = 0;
    for (int i = 0; i < count && bytes <= SMALL_BYTES; i++) bytes += parts[i].iov_len;
    if (bytes <= SMALL_BYTES) return move_small(socket, direction, parts, count, bytes);
    return direction == OUTGOING ? stream_send_parts(socket, parts, count)
                                 : stream_receive_parts(socket, parts, count);
}

static ssize_t tcp_move(struct link *link, enum direction direction, const struct iovec *parts, int count) {
    struct tcp_link *tcp = (struct tcp_link *)link;
    struct iovec stripe[STRIPE_PARTS];
    if (tcp->count > 1) {
        count = clip(parts, count, STRIPE_BYTES - tcp->moved[direction] % STRIPE_BYTES, stripe);
        parts = stripe;
    }
    ssize_t moved = move_parts(tcp_descriptor(link, direction), direction, parts, count);
    if (moved < 0) return errno == EAGAIN || errno == EINTR ? 0 : -errno;
    if (moved == 0) return -ENODATA;
    tcp->moved[direction] += moved;
    return moved;
}

static void tcp_close(struct link *link) {
    struct tcp_link *tcp = (struct tcp_link *)link;
    for (int i = 0; i < tcp->count; i++) fd_close(&tcp->sockets[i]);
    free(tcp);
}

static const struct link_ops TCP = {.move = tcp_move, .descriptor = tcp_descriptor, .close = tcp_close};

gsync_status tcp_link_create(int *sockets, int count, struct link **link) {
    struct tcp_link *tcp = calloc(1, sizeof *tcp);
    if (!tcp) {
        for (int i = 0; i < count; i++) fd_close(&sockets[i]);
        return FAIL_MEMORY("a connection");
    }
    tcp->link.ops = &TCP;
    tcp->count = count;
    for (int i = 0; i < count; i++) tcp->sockets[i] = sockets[i];
    *link = &tcp->link;
    return GSYNC_OK;
}
