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

struct door;

/* For a restarted rank. Once a survivor writes to it, `*invited` becomes GSYNC_ERR_ABORTED. */
gsync_status door_open_returning(const struct bootstrap_config *plan, _Atomic gsync_status *invited,
                                 struct door **door);

/* For a survivor. `homes` is by seat; both it and `plan` must outlive the door. */
gsync_status door_open_surviving(const struct bootstrap_config *plan, const struct address *homes,
                                 struct door **door);

void door_close(struct door *door);

/* A survivor says which seats it lacks. Those not found yet are cleared. Returns whether any remain. */
bool door_find(struct door *door, uint8_t *launch_size);

/* The connection to `seat`, or for a restarted rank the one that was written to; -1 if there is none. */
int door_take(struct door *door, int launch_rank);

/* The same for a survivor, but the door keeps it open until the next door_find. With no secret, the other
 * rank asks the kernel whose it is, and a closed one is nobody's. */
int door_lend(struct door *door, int launch_rank);

#endif
