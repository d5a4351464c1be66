/* What the machine allows two ranks, with no library in the way; see timing.h. gradsync only starts the
 * ranks and lines them up.
 *
 *   hand-off   one cache line passes from one core to the other
 *   pass       each rank reads and writes its own buffer once
 *   socket     each rank sends its buffer over loopback TCP while it receives the other's */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "library.h"
#include "timing.h"

enum { HAND_OFFS = 200, SOCKET_CHUNK = 1 << 20, LONG_BYTES = 64 << 10, LINE_BYTES = 64 };

static int from_rank_zero(const struct trial *trial, int number) {
    if (trial->world != 2) errx(2, "the limits are measured between two ranks");
    return (int)library_largest(trial->rank == 0 ? number : 0);
}

static atomic_uint *map_shared_line(const struct trial *trial) {
    int fd = trial->rank == 0 ? memfd_create("line", 0) : -1;
    char path[64];
    int pid = from_rank_zero(trial, getpid());
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, from_rank_zero(trial, fd));
    fd = open(path, O_RDWR);
    if (fd < 0 || ftruncate(fd, sizeof(atomic_uint)) != 0) err(1, "%s", path);
    atomic_uint *line = mmap(NULL, sizeof *line, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (line == MAP_FAILED) err(1, "mmap");
    return line;
}

static void hand_off(const struct trial *trial) {
    static atomic_uint *line;
    static unsigned turn;
    if (!line) line = map_shared_line(trial);
    for (int i = 0; i < HAND_OFFS; i++, turn++) {
        if (turn % 2 == (unsigned)trial->rank) atomic_store_explicit(line, turn + 1, memory_order_relaxed);
        else
            while (atomic_load_explicit(line, memory_order_relaxed) <= turn) continue;
    }
}

static void pass(const struct trial *trial) {
    for (size_t i = 0; i < trial->count; i++) trial->values[i] += 1;
}

static int connect_ranks(const struct trial *trial) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *generic = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (trial->rank == 0 && (bind(fd, generic, length) || listen(fd, 1) || getsockname(fd, generic, &length)))
        err(1, "listen");
    address.sin_port = (in_port_t)from_rank_zero(trial, address.sin_port);
    if (trial->rank == 0) fd = accept(fd, NULL, NULL);
    else if (connect(fd, generic, length) != 0) err(1, "connect");
    if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0) err(1, "setsockopt");
    return fd;
}

static size_t moved(ssize_t result) {
    if (result == 0 || (result < 0 && errno != EAGAIN)) errx(1, "the other rank has gone");
    return result < 0 ? 0 : (size_t)result;
}

static size_t next_chunk(size_t left) { return left < SOCKET_CHUNK ? left : SOCKET_CHUNK; }

/* What arrives replaces what has just been sent, which is still in the cache. This is the fastest way found:
 * a long buffer starts at a cache line and has a connection for each direction. */
static void exchange(const struct trial *trial) {
    static int fds[2] = {-1};
    if (fds[0] < 0) fds[0] = connect_ranks(trial), fds[1] = connect_ranks(trial);
    size_t bytes = trial->count ? trial->count * sizeof(float) : 1;
    bool is_long = bytes >= LONG_BYTES;
    size_t skipped = is_long ? -(uintptr_t)trial->values % LINE_BYTES : 0;
    char *buffer = (char *)trial->values;
    int out = fds[is_long && trial->rank], in = fds[is_long && !trial->rank];
    for (size_t sent = skipped, received = skipped; received < bytes;) {
        if (sent < bytes && sent - received < SOCKET_CHUNK)
            sent += moved(send(out, buffer + sent, next_chunk(bytes - sent), MSG_DONTWAIT));
        if (received < sent) received += moved(recv(in, buffer + received, sent - received, MSG_DONTWAIT));
    }
}

int main(int argc, char **argv) {
    static const struct work WORKS[] = {
        {"hand-off", hand_off, .repeats = HAND_OFFS},
        {"pass", pass, .repeats = 1},
        {"socket", exchange, .repeats = 1},
        {0},
    };
    return time_works(WORKS, argc, argv);
}
