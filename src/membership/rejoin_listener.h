/* How a restarted rank and a running job find each other. The rank knows only its command line, and the
 * host that this names may be the one that died. So each seat has a door, a port derived from the job's
 * settings: the restarted rank listens at its own, and the first survivor knocks there, at the seat's last
 * address. For a rank whose address has changed it works the other way too: seat 0, if it survived, listens
 * at its door, and the rank knocks there, at MASTER_ADDR.
 *
 * A door runs on a thread of its own. Whoever dialled, the survivor then writes and the rank reads. */
#ifndef MEMBERSHIP_REJOIN_LISTENER_H
#define MEMBERSHIP_REJOIN_LISTENER_H

#include "bootstrap/config.h"

struct rejoin_listener;

/* A survivor passes `addresses`, the last known address of each launch rank. A restarted rank passes
 * `invited` instead, which becomes GSYNC_ERR_ABORTED when an invitation arrives, and so can cancel a
 * rendezvous. The other of the two is NULL. All the arguments must outlive the listener. */
gsync_status rejoin_listener_open(const struct bootstrap_config *config, const struct address *addresses,
                                  _Atomic gsync_status *invited, struct rejoin_listener **listener);
void rejoin_listener_close(struct rejoin_listener *listener);

/* A survivor says which seats it lacks. Those not found yet are cleared. Returns whether any remain. */
bool rejoin_listener_find(struct rejoin_listener *listener, uint8_t *launch_ranks);

/* The connection to `seat`, or for a restarted rank the one that was written to; -1 if there is none. */
int rejoin_listener_take(struct rejoin_listener *listener, int launch_rank);

/* The same for a survivor, but the door keeps it open until the next rejoin_listener_find. With no secret,
 * the other rank asks the kernel whose it is, and a closed one is nobody's. */
int rejoin_listener_lend(struct rejoin_listener *listener, int launch_rank);

#endif
