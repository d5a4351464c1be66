#include "os/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool *tracked; /* indexed by descriptor */
static size_t capacity;
static _Atomic uint64_t token;

/* Attachments are indexed by descriptor too, but in pages that never move, so that a lookup needs no lock. */
enum { PAGE_SLOTS = 4096, PAGES = 1024 };
typedef struct fd_attachment *_Atomic attachment_slot;
static attachment_slot *_Atomic pages[PAGES];

static attachment_slot *find_slot(int fd) {
    attachment_slot *page = fd >= 0 && fd < PAGES * PAGE_SLOTS ? atomic_load(&pages[fd / PAGE_SLOTS]) : NULL;
    return page ? &page[fd % PAGE_SLOTS] : NULL;
}

static struct fd_attachment *detach(int fd) {
    attachment_slot *slot = find_slot(fd);
    return slot ? atomic_exchange(slot, NULL) : NULL;
}

static void draw_token(void) {
    uint64_t drawn = 0;
    if (getrandom(&drawn, sizeof drawn, GRND_NONBLOCK) != sizeof drawn)
        drawn = (uint64_t)clock_ns() << 22 ^ (uint64_t)getpid();
    atomic_store_explicit(&token, drawn | 1, memory_order_relaxed);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }

static void after_fork_in_parent(void) { pthread_mutex_unlock(&lock); }

/* Attachments are not released here, because another thread may have been using one at the fork. */
static void after_fork_in_child(void) {
    for (size_t fd = 0; fd < capacity; fd++) {
        if (tracked[fd]) close((int)fd), detach((int)fd);
        tracked[fd] = false;
    }
    draw_token();
    pthread_mutex_unlock(&lock);
}

static void register_fork_handlers(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    draw_token();
}

static bool make_room(size_t fd) {
    size_t before = capacity;
    if (!ARRAY_RESERVE(tracked, capacity, fd + 1)) return false;
    memset(tracked + before, 0, (capacity - before) * sizeof *tracked);
    return true;
}

void fd_hold_forks(void) {
    pthread_once(&once, register_fork_handlers);
    pthread_mutex_lock(&lock);
}

/* In a program that has closed its standard streams, anything that it printed would land in ours. */
static int move_past_standard_streams(int fd) {
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), cause = errno;
    close(fd);
    errno = cause;
    return moved;
}

int fd_track_and_allow_forks(int fd) {
    if (fd >= 0 && fd <= STDERR_FILENO) fd = move_past_standard_streams(fd);
    int cause = errno;
    if (fd >= 0 && make_room((size_t)fd)) {
        tracked[fd] = true;
    } else if (fd >= 0) {
        close(fd);
        fd = -1;
        cause = ENOMEM;
    }
    pthread_mutex_unlock(&lock);
    errno = cause;
    return fd;
}

void fd_close(int *fd) {
    if (*fd < 0) return;
    int cause = errno;
    struct fd_attachment *attachment = detach(*fd);
    if (attachment) attachment->release(attachment);
    pthread_mutex_lock(&lock);
    if ((size_t)*fd < capacity) tracked[*fd] = false;
    close(*fd);
    pthread_mutex_unlock(&lock);
    *fd = -1;
    errno = cause;
}

bool fd_has_room(int count) {
    long limit = sysconf(_SC_OPEN_MAX);
    if (limit < count) return false;
    for (long fd = limit - count; fd < limit; fd++)
        if (fcntl((int)fd, F_GETFD) >= 0) return false;
    return true;
}

bool fd_attach(int fd, struct fd_attachment *attachment) {
    pthread_mutex_lock(&lock);
    if (!find_slot(fd) && fd / PAGE_SLOTS < PAGES)
        atomic_store(&pages[fd / PAGE_SLOTS], calloc(PAGE_SLOTS, sizeof(attachment_slot)));
    pthread_mutex_unlock(&lock);
    attachment_slot *slot = find_slot(fd);
    if (slot) atomic_store(slot, attachment);
    return slot != NULL;
}

struct fd_attachment *fd_attached(int fd) {
    attachment_slot *slot = find_slot(fd);
    return slot ? atomic_load(slot) : NULL;
}

uint64_t process_token(void) {
    if (!atomic_load_explicit(&token, memory_order_relaxed)) pthread_once(&once, register_fork_handlers);
    return atomic_load_explicit(&token, memory_order_relaxed);
}
