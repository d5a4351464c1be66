/* Descriptors that a forked child must not keep. A worker that held a copy of a rank's socket would
 * hide that rank's death from its peers, and close-on-exec does not help a child that never execs. */
#ifndef OS_FD_H
#define OS_FD_H

#include <stdbool.h>
#include <stdint.h>

/* Opens a descriptor while no thread can fork, and makes every later child close it:
 *     int fd = FD_OPEN(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
 * The call must not block. On failure the result is -1, with errno set. */
#define FD_OPEN(call) (fd_hold_forks(), fd_track_and_allow_forks(call))

void fd_hold_forks(void);
int fd_track_and_allow_forks(int fd);

/* Closes a descriptor from FD_OPEN, if it is not -1, and sets it to -1. It leaves errno as it was. */
void fd_close(int *fd);

/* Whether the `count` highest descriptors that the limit allows are unused, so that this many can be opened.
 */
bool fd_has_room(int count);

/* State that lives as long as a descriptor, such as a TLS session. Its owner's struct starts with this. */
struct fd_attachment {
    void (*release)(struct fd_attachment *attachment); /* fd_close calls it */
};

/* A descriptor from FD_OPEN can have one attachment. fd_attach returns false if memory is short. fd_attached
 * takes no lock, and returns NULL if there is none. */
bool fd_attach(int fd, struct fd_attachment *attachment);
struct fd_attachment *fd_attached(int fd);

/* Returns a random number that all threads of a process share, and that a forked child does not inherit.
 * Unlike a pid, it tells processes apart across containers. Only the first call makes a system call. */
uint64_t process_token(void);

#endif
