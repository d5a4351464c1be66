/* A descriptor that one thread polls and another signals, to end the first one's poll early. */
#ifndef OS_WAKEUP_H
#define OS_WAKEUP_H

#include <sys/eventfd.h>

#include "os/fd.h"

/* Gives -1, with errno set, on failure. Close the result with fd_close. */
static inline int wakeup_open(void) { return FD_OPEN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)); }

static inline void wakeup_signal(int fd) { eventfd_write(fd, 1); }

static inline void wakeup_clear(int fd) { eventfd_read(fd, &(eventfd_t){0}); }

#endif
