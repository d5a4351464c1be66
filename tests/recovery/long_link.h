/* A link with a long delay between hosts 0 and 1. Many kernels lack netem, so a process forwards the packets
 * between a TUN device on each host. */
#ifndef RECOVERY_LONG_LINK_H
#define RECOVERY_LONG_LINK_H

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "support/hosts.h"

#define LONG_LINK_HOST_0 "10.78.0.1"

static inline int open_tun(const struct hosts *hosts, int host) {
    struct ifreq request = {.ifr_name = "long", .ifr_flags = IFF_TUN | IFF_NO_PI};
    hosts_enter(hosts, host);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    CHECK(fd >= 0 && ioctl(fd, TUNSETIFF, &request) == 0);
    hosts_shell(hosts, host, "ip address add 10.78.0.%d/24 dev long; ip link set long up", host + 1);
    return fd;
}

static inline _Noreturn void delay_packets(struct pollfd ends[2], int64_t one_way_ns) {
    enum { QUEUED_MAX = 4096 };
    static struct {
        int64_t due;
        int to;
        ssize_t bytes;
        char data[1500];
    } queue[QUEUED_MAX];
    for (size_t first = 0, last = 0;; poll(ends, 2, 2)) {
        for (int end = 0; end < 2; end++)
            while (last - first < QUEUED_MAX) {
                __auto_type packet = &queue[last % QUEUED_MAX];
                if ((packet->bytes = read(ends[end].fd, packet->data, sizeof packet->data)) <= 0) break;
                packet->due = clock_ns() + one_way_ns;
                packet->to = ends[!end].fd;
                last++;
            }
        for (; first < last && queue[first % QUEUED_MAX].due <= clock_ns(); first++) {
            __auto_type packet = &queue[first % QUEUED_MAX];
            CHECK(write(packet->to, packet->data, (size_t)packet->bytes) == packet->bytes);
        }
    }
}

/* Returns the process that forwards, for the caller to kill. */
static inline pid_t long_link_start(const struct hosts *hosts, int64_t round_trip_ns) {
    int ready[2];
    CHECK(pipe(ready) == 0);
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        struct pollfd ends[] = {{open_tun(hosts, 0), POLLIN, 0}, {open_tun(hosts, 1), POLLIN, 0}};
        CHECK(write(ready[1], "", 1) == 1);
        delay_packets(ends, round_trip_ns / 2);
    }
    close(ready[1]);
    CHECK(read(ready[0], &(char){0}, 1) == 1);
    close(ready[0]);
    return pid;
}

#endif
