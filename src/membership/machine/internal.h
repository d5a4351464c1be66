/* What the parts of the state machine ask of each other. */
#ifndef MEMBERSHIP_MACHINE_INTERNAL_H
#define MEMBERSHIP_MACHINE_INTERNAL_H

#include "membership/machine/machine.h"

static inline bool is_alive(const struct machine *machine, int member) {
    return machine->peers[member].state == PEER_ALIVE;
}

static inline void send_on(struct machine *machine, struct machine_connection *to,
                           const struct control_message *message, const char *text) {
    if (!to->ended) machine->outputs->send(machine->driver, to, message, text);
}

/* Tells a new neighbour what it may have missed. */
void overlay_synchronize(struct machine *machine, struct machine_connection *to);

/* neighbours_tick returns when it is next due. */
void neighbours_start(struct machine *machine);
int64_t neighbours_tick(struct machine *machine);

/* consensus_record applies a flood to the records of `group`, if it is about that group. */
void consensus_record(struct machine_group *group, const struct control_message *message);
void consensus_step(struct machine *machine, struct machine_group *group);

#endif
