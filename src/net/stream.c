#include "net/stream.h"

#include <errno.h>
#include <limits.h>
#include <stdalign.h>
#include <string.h>

#include "base/types.h"
#include "net/socket.h"

/* MSG_DONTWAIT is for a launcher's socket, which we share with the program and so must leave blocking. */
ssize_t stream_send(int fd, const void *data, size_t bytes) {
    return send(fd, data, bytes, MSG_NOSIGNAL | MSG_DONTWAIT);
}

ssize_t stream_receive(int fd, void *data, size_t bytes) { return recv(fd, data, bytes, MSG_DONTWAIT); }

ssize_t stream_peek(int fd, void *data, size_t bytes) {
    return recv(fd, data, bytes, MSG_PEEK | MSG_DONTWAIT);
}

static struct msghdr message_of(const struct iovec *parts, int count) {
    return (struct msghdr){.msg_iov = (struct iovec *)parts, .msg_iovlen = min_size(count, IOV_MAX)};
}

ssize_t stream_send_parts(int fd, const struct iovec *parts, int count) {
    struct msghdr message = message_of(parts, count);
    return sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

ssize_t stream_receive_parts(int fd, const struct iovec *parts, int count) {
    struct msghdr message = message_of(parts, count);
    return recvmsg(fd, &message, MSG_DONTWAIT);
}

bool stream_would_block(void) { return errno == EAGAIN || errno == EINTR; }

static gsync_status transfer(int fd, char *data, size_t bytes, short direction, struct deadline *deadline) {
    while (bytes > 0) {
        ssize_t moved = direction == POLLOUT ? stream_send(fd, data, bytes) : stream_receive(fd, data, bytes);
        char text[CAUSE_TEXT_MAX];
        if (moved > 0) data += moved, bytes -= (size_t)moved;
        else if (moved == 0 || !stream_would_block())
            return FAIL(GSYNC_ERR_PEER, "%s", socket_cause(moved ? errno : 0, text));
        else TRY(deadline_poll(deadline, &(struct pollfd){fd, direction, 0}, 1, NS_PER_S));
    }
    return GSYNC_OK;
}

gsync_status stream_write(int fd, const void *data, size_t bytes, struct deadline *deadline) {
    return transfer(fd, (char *)data, bytes, POLLOUT, deadline);
}

gsync_status stream_read(int fd, void *data, size_t bytes, struct deadline *deadline) {
    return transfer(fd, data, bytes, POLLIN, deadline);
}

/* An SCM_RIGHTS message: one byte of data, which carries one descriptor. */
struct descriptor_message {
    char byte;
    struct iovec part;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message;
};

static struct msghdr *descriptor_message_init(struct descriptor_message *carrier) {
    *carrier = (struct descriptor_message){.part = {&carrier->byte, 1}};
    carrier->message = (struct msghdr){.msg_iov = &carrier->part,
                                       .msg_iovlen = 1,
                                       .msg_control = carrier->control,
                                       .msg_controllen = sizeof carrier->control};
    return &carrier->message;
}

int stream_receive_descriptor(int fd) {
    struct descriptor_message carrier;
    ssize_t got = recvmsg(fd, descriptor_message_init(&carrier), MSG_CMSG_CLOEXEC);
    if (got < 0) return -1;
    const struct cmsghdr *header = got > 0 ? CMSG_FIRSTHDR(&carrier.message) : NULL;
    int descriptor = -1;
    if (header && header->cmsg_type == SCM_RIGHTS) memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    else errno = got == 0 ? 0 : EMFILE; /* the kernel drops a descriptor that there is no room for */
    return descriptor;
}

bool stream_send_descriptor(int fd, int descriptor) {
    struct descriptor_message carrier;
    struct cmsghdr *header = CMSG_FIRSTHDR(descriptor_message_init(&carrier));
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof descriptor), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
    return sendmsg(fd, &carrier.message, MSG_NOSIGNAL) == 1;
}
