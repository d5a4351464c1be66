/* Non-blocking stream sockets from FD_OPEN. Calls that return a descriptor give -1, with errno set. */
#ifndef NET_SOCKET_H
#define NET_SOCKET_H

#include "base/deadline.h"
#include "net/address.h"

struct port_range {
    int first, last; /* zeroes: any port that the kernel picks */
};

int socket_listen(const struct address *address);

/* Listens on a free port of `range`, and sets it in `address`. */
gsync_status socket_listen_in(struct port_range range, struct address *address, int *listener);

/* Refuses a Unix connection from another user, with EACCES. */
int socket_accept(int listener);

/* Only starts connecting. A failure on the way shows when the socket is read. */
int socket_connect(const struct address *address);

/* Whether a process of this user listens on the Unix socket `address`. */
gsync_status socket_probe(const struct address *address, bool *reached);

/* Has the kernel end an idle TCP connection whose other host is gone for about `silence_ns`. */
void socket_keep_alive(int fd, int64_t silence_ns);

/* Whether the other end of an IPv4 connection lies on this host, and belongs to this user. */
bool socket_peer_is_own(int fd);

struct address socket_local(int fd);
struct address socket_peer(int fd);

/* Whether the errno `cause` says that this process has run out of descriptors or memory. */
bool socket_is_shortage(int cause);

enum { CAUSE_TEXT_MAX = 96 };

/* The text of the errno `cause`, where 0 is the end of a connection. */
const char *socket_cause(int cause, char text[CAUSE_TEXT_MAX]);

#endif
