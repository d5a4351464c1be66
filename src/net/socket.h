/* Opens and inspects non-blocking stream sockets. All come from FD_OPEN, so close them with fd_close. A
 * function that returns a descriptor returns -1 on failure, with errno set. */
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

/* A Unix connection from another user is refused, with EACCES. */
int socket_accept(int listener);

/* This only starts connecting. A later failure shows when the socket is read. */
int socket_connect(const struct address *address);

/* Finds out whether a process of this user listens on the Unix socket `address`. */
gsync_status socket_probe(const struct address *address, bool *reached);

/* Turns on TCP keepalive, so that an idle connection ends about `silence_ns` after the other host is gone. */
void socket_keep_alive(int fd, int64_t silence_ns);

/* Whether the other end of an IPv4 connection lies on this host, and belongs to this user. */
bool socket_peer_is_own(int fd);

struct address socket_local(int fd);
struct address socket_peer(int fd);

/* Whether the errno `cause` says that this process has run out of descriptors or memory. */
bool socket_is_shortage(int cause);

/* Whether the errno `cause` of a send or receive is due to the other side or the network. The end of the
 * stream, 0, is too. */
bool socket_blames_peer(int cause);

enum { CAUSE_TEXT_MAX = 96 };

/* Describes the errno `cause`, where 0 stands for the end of the stream. */
const char *socket_cause(int cause, char text[CAUSE_TEXT_MAX]);

#endif
