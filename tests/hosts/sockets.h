/* What the kernel says of this process's TCP connections. */
#ifndef HOSTS_SOCKETS_H
#define HOSTS_SOCKETS_H

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <sys/socket.h>

/* Connections that have received at least `bytes`; a listener has received none. */
static inline int connections_that_received(size_t bytes) {
    enum { DESCRIPTORS_SEARCHED = 1024 };
    int count = 0;
    for (int fd = 0; fd < DESCRIPTORS_SEARCHED; fd++) {
        struct tcp_info info;
        count += getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
                 info.tcpi_bytes_received >= bytes;
    }
    return count;
}

#endif
