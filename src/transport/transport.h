/* A link is an ordered stream of bytes in each direction between two ranks. No call on it blocks. */
#ifndef TRANSPORT_LINK_H
#define TRANSPORT_LINK_H

#include <stdbool.h>
#include <sys/types.h>
#include <sys/uio.h>

enum direction { OUTGOING, INCOMING };

/* In place of an errno: this thread's last error says what went wrong. */
enum { LINK_EXPLAINED = 1 << 16 };

struct link;

struct link_ops {
    /* Moves some of `parts`, none of them empty. Returns the bytes moved, 0 if it would have to wait, or
     * -errno; the end of the stream is -ENODATA. After 0 or a short count, the rest is offered again. */
    ssize_t (*move)(struct link *link, enum direction direction, const struct iovec *parts, int count);

    /* What to poll before `move` can go on; NULL if there is no such thing. */
    int (*descriptor)(const struct link *link, enum direction direction);

    void (*close)(struct link *link);

    bool notifies_event_count; /* the peer rings this rank's bell whenever `move` can go on */
};

struct link {
    const struct link_ops *ops;
};

#endif
