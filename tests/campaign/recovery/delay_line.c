#include "campaign/recovery/delay_line.h"

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

enum { FRAME_BYTES = 1536, FRAMES_MAX = 4096 };

/* The frames on their way in one direction. */
struct direction {
    int from, to;
    size_t first, end;
    struct delayed_frame {
        int64_t due;
        ssize_t bytes;
        char data[FRAME_BYTES];
    } frames[FRAMES_MAX];
};

static int open_tap(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (tap >= 0 && ioctl(tap, TUNSETIFF, &request) == 0) return tap;
    perror("skipped: cannot make a tap device");
    exit(EXIT_SKIPPED);
}

/* The host's addresses move from eth0 to the tap `near`, and a bridge joins eth0 to the tap `far`. */
static void rewire(const struct hosts *hosts, int count, int host) {
    hosts_shell(hosts, host,
                "mac=$(ip -brief link show eth0 | awk '{ print $3 }')\n"
                "{ echo address flush dev eth0; echo link set eth0 address 02:77:00:00:01:00\n"
                "  echo link add line up type bridge; echo link set eth0 master line\n"
                "  echo link set far master line up; echo link set near address $mac up\n"
                "  echo address add %s/24 dev near\n"
                "  for n in $(seq %d); do printf 'neighbour add 10.77.0.%%d lladdr 02:77:00:00:00:%%02d "
                "dev near\\n' $n $n; done\n"
                "} | ip -batch -",
                hosts_address(hosts, host), count);
}

/* Returns how long until the next frame is due, or `longest` if that is sooner. A frame that the receiving
 * tap refuses is lost, as on a real link. */
static int64_t pass_frames(struct direction *direction, int64_t delay_ns, int64_t longest) {
    while (direction->end - direction->first < FRAMES_MAX) {
        struct delayed_frame *frame = &direction->frames[direction->end % FRAMES_MAX];
        if ((frame->bytes = read(direction->from, frame->data, sizeof frame->data)) <= 0) break;
        frame->due = clock_ns() + delay_ns;
        direction->end++;
    }
    for (; direction->first < direction->end; direction->first++) {
        const struct delayed_frame *frame = &direction->frames[direction->first % FRAMES_MAX];
        int64_t wait = frame->due - clock_ns();
        if (wait > 0) return wait < longest ? wait : longest;
        if (write(direction->to, frame->data, (size_t)frame->bytes) < 0) continue;
    }
    return longest;
}

_Noreturn static void relay(int near, int far, const _Atomic int64_t *delay_ns) {
    static struct direction out, in;
    out.from = in.to = near;
    out.to = in.from = far;
    for (;;) {
        struct timespec wait =
            clock_timespec(pass_frames(&in, *delay_ns, pass_frames(&out, *delay_ns, NS_PER_S)));
        ppoll((struct pollfd[]){{near, POLLIN, 0}, {far, POLLIN, 0}}, 2, &wait, NULL);
    }
}

pid_t delay_line_start(const struct hosts *hosts, int count, int host, const _Atomic int64_t *delay_ns) {
    int ready[2], status = 0;
    CHECK(pipe(ready) == 0);
    fflush(NULL);
    pid_t line = fork();
    CHECK(line >= 0);
    if (line == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        hosts_enter(hosts, host);
        int near = open_tap("near"), far = open_tap("far");
        rewire(hosts, count, host);
        CHECK(write(ready[1], "", 1) == 1);
        relay(near, far, delay_ns);
    }
    close(ready[1]);
    if (read(ready[0], &(char){0}, 1) != 1) {
        waitpid(line, &status, 0);
        exit(WEXITSTATUS(status) == EXIT_SKIPPED ? EXIT_SKIPPED : 1);
    }
    close(ready[0]);
    return line;
}
