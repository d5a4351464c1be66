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

/* A longer line is forwarded in pieces. One call reads at most a full pipe, so no rank starves another. */
enum { READ_BYTES = 1 << 16, LINE_BYTES_MAX = 16 << 20, READS_AT_ONCE = 16 };

/* Returns the slot that says whose line is unfinished on the file behind `fd`. Standard output and error
 * often share a file. */
static const struct rank_output **unfinished_on(int fd) {
    static const struct rank_output *writers[2];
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

void output_end_line(void) {
    const struct rank_output **writer = unfinished_on(STDERR_FILENO);
    if (*writer) write_all(STDERR_FILENO, "\n", 1);
    *writer = NULL;
}

static bool ends_by_erasing_its_line(const char *text, size_t length) {
    static const char ERASE[] = "\r\033[K";
    size_t erase = sizeof ERASE - 1;
    return length >= erase && memcmp(text + length - erase, ERASE, erase) == 0;
}

static bool write_held(struct rank_output *output, size_t length) {
    if (length == 0) return true;
    const struct rank_output **writer = unfinished_on(output->to);
    if (*writer && *writer != output) write_all(output->to, "\n", 1);
    bool finished = output->held[length - 1] == '\n' || ends_by_erasing_its_line(output->held, length);
    *writer = finished ? NULL : output;
    bool written = write_all(output->to, output->held, length);
    if (!written && errno != EPIPE) complain("cannot pass on the output of a rank: %s", strerror(errno));
    output->length -= length;
    memmove(output->held, output->held + length, output->length);
    return written;
}

/* Returns how much can go out, now that `fresh` bytes have joined what was held. A carriage return inside the
 * last line means a progress bar, which would be useless if it waited for its newline. */
static size_t ready_bytes(const struct rank_output *output, size_t fresh) {
    const char *end = output->held + output->length, *start = end - fresh;
    const char *newline = memrchr(start, '\n', fresh), *rest = newline ? newline + 1 : start;
    bool redrawn = end - rest > 1 && memchr(rest, '\r', end - rest - 1);
    if (redrawn || output->length >= LINE_BYTES_MAX) return output->length;
    return newline ? (size_t)(rest - output->held) : 0;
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

int output_open(int to, struct rank_output *output) {
    int ends[2];
    if (!open_terminal_like(to, ends) && pipe2(ends, O_CLOEXEC) != 0) return -1;
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    *output = (struct rank_output){.from = ends[0], .to = to};
    return ends[1];
}

static void make_space(struct rank_output *output) {
    if (output->capacity - output->length >= READ_BYTES) return;
    output->capacity = 2 * output->length + READ_BYTES;
    output->held = realloc(output->held, output->capacity);
    if (!output->held) die("out of memory for the output of a rank");
}

void output_forward(struct rank_output *output) {
    if (output->from < 0) return;
    for (int i = 0; i < READS_AT_ONCE; i++) {
        make_space(output);
        ssize_t fresh = read(output->from, output->held + output->length, READ_BYTES);
        if (fresh < 0 && errno == EAGAIN) return;
        if (fresh > 0) output->length += fresh;
        /* If our own reader has gone, closing gives the rank the SIGPIPE that it would get alone. */
        if (fresh > 0 && write_held(output, ready_bytes(output, fresh))) continue;
        output_close(output);
        return;
    }
}

void output_close(struct rank_output *output) {
    if (output->from < 0) return;
    write_held(output, output->length);
    close(output->from);
    free(output->held);
    *output = (struct rank_output){.from = -1};
}
