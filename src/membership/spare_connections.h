/* Spare connections: data connections that are dialled before any group needs them.
 *
 * A handshake takes up to four round trips, and every new group needs connections of its own. Over a long
 * link that would be most of the time of a shrink or an admission. So the job thread keeps a few admitted
 * connections to each member on another host. To claim one, the dialler sends the connect request of a data
 * connection on it, and may send data straight after. The other end then puts it in its accept queue.
 *
 * The job's lock guards all of this, and the functions need it held. */
#ifndef MEMBERSHIP_SPARE_CONNECTIONS_H
#define MEMBERSHIP_SPARE_CONNECTIONS_H

#include <poll.h>

#include "net/handshake.h"

/* A new group and a reducer's duplicate of it come within one handshake's time, and may send a message too. A
 * larger job keeps none, since its groups use only some pairs of ranks, and descriptors are limited. */
enum { SPARES_PER_MEMBER = 3, SPARE_JOB_SIZE_MAX = 16 };

/* A spare that was claimed may still be here when the one that replaces it comes. */
enum { ACCEPTED_SPARES_MAX = 2 * SPARES_PER_MEMBER * SPARE_JOB_SIZE_MAX };

struct dialled_spare {
    enum { SPARE_MISSING, SPARE_DIALLING, SPARE_READY } state;
    int fd;
    int64_t retry_at; /* on the machine's clock */
};

struct accepted_spare {
    int fd, from;
    size_t got; /* the bytes of `claim` that have come */
    struct connect_request claim;
};

/* All zeros is the state without any. */
struct spare_connections {
    struct dialled_spare dialled[SPARE_JOB_SIZE_MAX][SPARES_PER_MEMBER];
    struct accepted_spare accepted[ACCEPTED_SPARES_MAX];
    int accepted_count;
};

struct job;

/* Whether this process has descriptors to spare. Each member tells the others at the rendezvous, and no spare
 * is kept from or to one that has not. This needs no lock. */
bool spares_are_affordable(void);

/* These are for the job thread. spares_replenish dials the spares that are missing, and closes those to
 * members that are gone. spares_finish_handshake takes over the handshake's descriptor if it was admitted. */
void spares_replenish(struct job *job);
bool spares_have_room(const struct job *job);
void spares_finish_handshake(struct job *job, struct handshake *handshake);

/* The job thread polls the entries that the first fills in, at most ACCEPTED_SPARES_MAX, and passes them to
 * the second before it accepts another spare. */
size_t spares_poll_fds(const struct job *job, struct pollfd *fds);
void spares_read_claims(struct job *job, const struct pollfd *fds);

/* Returns a connection on which `request` has been sent, or -1 if no spare to that member is ready. */
int spares_claim(struct job *job, const struct connect_request *request);

/* Closes the spares that this member has dialled, so that they are dialled again. */
void spares_renew(struct job *job);

/* Closes all of them, once the job thread has ended. */
void spares_close(struct job *job);

#endif
