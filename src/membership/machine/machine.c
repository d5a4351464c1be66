/* The state machine's clock, its groups, and the order of its steps. */
#include <stdlib.h>

#include "base/types.h"
#include "membership/machine/internal.h"

/* A shrink logs three floods for each rank. */
enum { LOG_BASE = 2048, LOG_PER_MEMBER = 6 };

bool machine_init(struct machine *machine, int self, int size, int64_t silence_ns,
                  const struct machine_outputs *outputs, void *driver) {
    *machine = (struct machine){self, size, silence_ns, .outputs = outputs, .driver = driver, .clock = 1};
    machine->peers = calloc((size_t)size, sizeof *machine->peers);
    machine->log_capacity = LOG_BASE + LOG_PER_MEMBER * (size_t)size;
    machine->log = malloc(machine->log_capacity * sizeof *machine->log);
    machine->rounds.unsent = calloc(divide_up((size_t)size, BLOCK_MEMBERS), sizeof *machine->rounds.unsent);
    return machine->peers && machine->log && machine->rounds.unsent;
}

void machine_free(struct machine *machine) {
    for (size_t i = 0; i < min_size(machine->log_total, machine->log_capacity); i++)
        free(machine->log[i].text);
    free(machine->rounds.unsent);
    free(machine->log);
    free(machine->peers);
}

void machine_start(struct machine *machine, int64_t heartbeat_ns, int64_t now) {
    machine->heartbeat_ns = heartbeat_ns;
    machine->real_clock = now;
    neighbours_start(machine);
}

/* Time in which this member could not run does not count as the others' silence. A turn is due at least once
 * in each heartbeat interval, so a much longer gap was a stop. After a stop that was long enough for the
 * others to notice, they may have gone on without us. */
void machine_advance(struct machine *machine, int64_t now) {
    int64_t gap = now - machine->real_clock;
    machine->real_clock = now;
    machine->clock += min_ns(gap, 2 * machine->heartbeat_ns);
    if (gap >= machine->silence_ns / 2) machine->distrust_until = machine->clock + machine->silence_ns;
}

void machine_settle(struct machine *machine) {
    for (struct machine_group *group = machine->groups; group; group = group->next)
        if (group->shrink.state == SHRINK_VOTING) consensus_step(machine, group);
}

int64_t machine_tick(struct machine *machine) {
    int64_t due = neighbours_tick(machine);
    if (!machine->leaving && !machine->expelled) due = min_ns(due, detector_tick(machine));
    if (machine->repair_at && !machine->leaving && !machine->expelled) due = min_ns(due, machine->repair_at);
    machine_settle(machine);
    return due > machine->clock ? due - machine->clock : 0;
}

void machine_leave(struct machine *machine, enum peer_state state) {
    machine->leaving = true;
    machine->goes_on_elsewhere |= state == PEER_STAYED;
    machine_declare(machine, machine->self, state);
}

int64_t machine_latency(const struct machine *machine) {
    int hops = 32 - __builtin_clz((unsigned)machine->size);
    return hops * machine->round_trip_ns;
}

int64_t machine_verdict_limit(const struct machine *machine) {
    return machine->silence_ns / 6 + detector_limit(machine) + machine_latency(machine);
}

void machine_add_group(struct machine *machine, struct machine_group *group) {
    const struct machine_group *same = machine->groups;
    while (same && (same->id != group->id || same->size != group->size)) same = same->next;
    for (int rank = 0; same && rank < group->size; rank++) {
        group->records[rank] = same->records[rank];
        group->records[rank].views = 0;
    }
    size_t kept = min_size(machine->log_total, machine->log_capacity);
    for (size_t i = machine->log_total - kept; i < machine->log_total; i++) {
        const struct control_message *message = &machine->log[i % machine->log_capacity].message;
        if (message->origin != machine->self) consensus_record(group, message);
    }
    group->next = machine->groups;
    machine->groups = group;
}

void machine_remove_group(struct machine *machine, struct machine_group *group) {
    struct machine_group **entry = &machine->groups;
    while (*entry != group) entry = &(*entry)->next;
    *entry = group->next;
}

bool machine_has_left(const struct machine *machine, uint64_t group) {
    for (size_t i = 0; i < min_size(machine->log_total, machine->log_capacity); i++) {
        const struct control_message *message = &machine->log[i].message;
        if (message->kind == CONTROL_LEFT && message->group == group && message->origin == machine->self)
            return true;
    }
    return false;
}
