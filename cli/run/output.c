#include "run/output.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "failure.h"

/* A longer line is passed on in pieces. One pump reads at most a full pipe, so no rank starves another. */
enum { READ_BYTES = 1 << 16, LINE_BYTES_MAX = 16 << 20, READS_A_PUMP = 16 };

/* Whose line is unfinished on the file behind `fd`. Standard output and error often share a file. */
static const struct relay **unfinished_on(int fd) {
    static const struct relay *writers[2];
    struct stat out, err;
    bool shared = fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
                  out.st_dev == err.st_dev && out.st_ino == err.st_ino;
    return &writers[!shared && fd == STDERR_FILENO];
}

static bool write_all(int fd, const char *text, size_t length) {
    while (length > 0) {
        ssize_t written = write(fd, text, length);
        if (written >= 0) text += written, length -= written;
        else if (errno == EAGAIN) poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (errno != EINTR) return false;
    }
    return true;
}

void relay_make_room(void) {
    const struct relay **writer = unfinished_on(STDERR_FILENO);
    if (*writer) write_all(STDERR_FILENO, "\n", 1);
    *writer = NULL;
}

static bool ends_by_erasing_its_line(const char *text, size_t length) {
    static const char ERASE[] = "\r\033[K";
    size_t erase = sizeof ERASE - 1;
    return length >= erase && memcmp(text + length - erase, ERASE, erase) == 0;
}

static bool pass_on(struct relay *relay, size_t length) {
    if (length == 0) return true;
    const struct relay **writer = unfinished_on(relay->to);
    if (*writer && *writer != relay) write_all(relay->to, "\n", 1);
    bool finished = relay->held[length - 1] == '\n' || ends_by_erasing_its_line(relay->held, length);
    *writer = finished ? NULL : relay;
    bool written = write_all(relay->to, relay->held, length);
    if (!written && errno != EPIPE) complain("cannot pass on the output of a rank: %s", strerror(errno));
    relay->length -= length;
    memmove(relay->held, relay->held + length, relay->length);
    return written;
}

/* How much can go out, now that `fresh` bytes have joined what was held. A carriage return inside the last
 * line means a progress bar, which would be useless if it waited for its newline. */
static size_t ready_bytes(const struct relay *relay, size_t fresh) {
    const char *end = relay->held + relay->length, *start = end - fresh;
    const char *newline = memrchr(start, '\n', fresh), *rest = newline ? newline + 1 : start;
    bool redrawn = end - rest > 1 && memchr(rest, '\r', end - rest - 1);
    if (redrawn || relay->length >= LINE_BYTES_MAX) return relay->length;
    return newline ? (size_t)(rest - relay->held) : 0;
}

static bool open_terminal_like(int model, int ends[2]) {
    struct termios modes;
    struct winsize window = {0};
    if (tcgetattr(model, &modes) != 0) return false;
    ioctl(model, TIOCGWINSZ, &window);
    modes.c_oflag &= ~OPOST;
    if (openpty(&ends[0], &ends[1], NULL, &modes, &window) != 0) return false;
    for (int i = 0; i < 2; i++) fcntl(ends[i], F_SETFD, FD_CLOEXEC);
    return true;
}

int relay_open(int to, struct relay *relay) {
    int ends[2];
    if (!open_terminal_like(to, ends) && pipe2(ends, O_CLOEXEC) != 0) return -1;
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    *relay = (struct relay){.from = ends[0], .to = to};
    return ends[1];
}

static void make_space(struct relay *relay) {
    if (relay->capacity - relay->length >= READ_BYTES) return;
    relay->capacity = 2 * relay->length + READ_BYTES;
    relay->held = realloc(relay->held, relay->capacity);
    if (!relay->held) die("out of memory for the output of a rank");
}

void relay_pump(struct relay *relay) {
    if (relay->from < 0) return;
    for (int i = 0; i < READS_A_PUMP; i++) {
        make_space(relay);
        ssize_t fresh = read(relay->from, relay->held + relay->length, READ_BYTES);
        if (fresh < 0 && errno == EAGAIN) return;
        if (fresh > 0) relay->length += fresh;
        /* If our own reader has gone, closing gives the rank the SIGPIPE that it would get alone. */
        if (fresh > 0 && pass_on(relay, ready_bytes(relay, fresh))) continue;
        relay_close(relay);
        return;
    }
}

void relay_close(struct relay *relay) {
    if (relay->from < 0) return;
    pass_on(relay, relay->length);
    close(relay->from);
    free(relay->held);
    *relay = (struct relay){.from = -1};
}
