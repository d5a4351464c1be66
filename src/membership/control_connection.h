/* The socket behind one connection of the control overlay. Every function here needs the job's lock held. */
#ifndef MEMBERSHIP_CONTROL_CONNECTION_H
#define MEMBERSHIP_CONTROL_CONNECTION_H

#include "membership/machine/machine.h"

struct job;

enum { CONTROL_BYTES_MAX = sizeof(struct control_message) + ERROR_TEXT_MAX };

struct control_connection {
    struct machine_connection base;
    int fd;
    bool blocked; /* the socket did not take all that is queued, so the job thread polls it for room */
    size_t got, queued, capacity;
    char *queue;
    char input[CONTROL_BYTES_MAX];
};

/* Makes `*fd`, whose handshake is complete, a control connection to `member`, and sets it to -1. If memory is
 * short, it sets job->shortage instead. */
void control_add(struct job *job, int member, uint32_t serial, int *fd);
void control_remove(struct job *job, struct control_connection *control);

/* control_queue only buffers a message. control_flush_all writes what the sockets take now, and any thread
 * may call it. Neither blocks. */
void control_queue(struct control_connection *to, const struct control_message *message, const char *text);
void control_flush_all(struct job *job);

/* The job thread calls these when the socket is writable or readable. */
void control_flush(struct control_connection *control);
void control_read(struct job *job, struct control_connection *control);

#endif
