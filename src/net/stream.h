/* Every byte that the library sends to or receives from a socket passes through this file: the handshake, the
 * rendezvous, control messages and data. A test checks that. A record layer such as TLS therefore belongs
 * here, with its state found by descriptor. */
#ifndef NET_STREAM_H
#define NET_STREAM_H

#include <sys/uio.h>

#include "base/deadline.h"

/* These never block, and never raise SIGPIPE. Like send and recv, they return the bytes moved, or -1 with
 * errno set. A receive returns 0 at the end of the stream. */
ssize_t stream_send(int fd, const void *data, size_t bytes);
ssize_t stream_receive(int fd, void *data, size_t bytes);
ssize_t stream_peek(int fd, void *data, size_t bytes);
ssize_t stream_send_parts(int fd, const struct iovec *parts, int count);
ssize_t stream_receive_parts(int fd, const struct iovec *parts, int count);

/* Whether errno only says to try again. */
bool stream_would_block(void);

/* These move all the bytes, and wait as long as `deadline` allows. A stream that ends is GSYNC_ERR_PEER. */
gsync_status stream_write(int fd, const void *data, size_t bytes, struct deadline *deadline);
gsync_status stream_read(int fd, void *data, size_t bytes, struct deadline *deadline);

/* These pass a descriptor over a Unix socket, without blocking. A failure sets errno, to 0 at the end of the
 * stream. The receiver gets -1 then, and must wrap the call in FD_OPEN. */
bool stream_send_descriptor(int fd, int descriptor);
int stream_receive_descriptor(int fd);

#endif
