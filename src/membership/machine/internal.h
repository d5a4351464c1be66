/* What the parts of the state machine ask of each other. Each function that ends in _tick returns the time at
 * which it is next due. */
#ifndef MEMBERSHIP_MACHINE_INTERNAL_H
#define MEMBERSHIP_MACHINE_INTERNAL_H

#include "membership/machine/machine.h"

static inline bool is_alive(const struct machine *machine, int member) {
    return machine->peers[member].state == PEER_ALIVE;
}

/* Returns the bitmap of the members that exist in `block`, which must hold at least one. */
static inline uint64_t block_members(const struct machine *machine, int block) {
    int count = machine->size - block * BLOCK_MEMBERS;
    return count >= BLOCK_MEMBERS ? UINT64_MAX : (UINT64_C(1) << count) - 1;
}

static inline void send_on(struct machine *machine, struct machine_connection *to,
                           const struct control_message *message, const char *text) {
    if (!to->ended && !to->retired) machine->outputs->send(machine->driver, to, message, text);
}

/* overlay_forward sends to the live neighbours. overlay_announce sends a fact about `member` to all
 * neighbours, even those that were given up. overlay_synchronize tells a new neighbour what it may have
 * missed. */
void overlay_forward(struct machine *machine, const struct machine_connection *except,
                     const struct control_message *message, const char *text);
void overlay_announce(struct machine *machine, enum control_kind kind, int member, uint64_t value);
void overlay_synchronize(struct machine *machine, struct machine_connection *to);

/* Records that this member itself is in `state`, and so takes part in no group any more. */
void overlay_expel(struct machine *machine, enum peer_state state);

void neighbours_start(struct machine *machine);
int64_t neighbours_tick(struct machine *machine);
bool neighbours_is_silent(const struct machine *machine, int member);
void neighbours_note_answer(struct machine *machine, int member);
void neighbours_receive_link_down(struct machine *machine, const struct control_message *message);

/* This sees every message first, and returns whether it concerns only the connection. */
bool neighbours_receive(struct machine *machine, struct machine_connection *from,
                        const struct control_message *message);

/* detector_limit is how long a member has to answer a round. detector_unanswered_for is the age of the oldest
 * round that `member` has not answered, or 0. */
int64_t detector_limit(const struct machine *machine);
int64_t detector_unanswered_for(const struct machine *machine, int member);
void detector_join_round(struct machine *machine, uint64_t round);
void detector_note_minority(struct machine *machine, int member);
void detector_receive(struct machine *machine, const struct control_message *message);
void detector_synchronize(struct machine *machine, struct machine_connection *to);
int64_t detector_tick(struct machine *machine);

/* consensus_record applies a flood to the records of `group`, if it is about that group. */
void consensus_record(struct machine_group *group, const struct control_message *message);
void consensus_step(struct machine *machine, struct machine_group *group);

#endif
