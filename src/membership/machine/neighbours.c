/* The failure detector, which uses heartbeats and a fixed timeout. A member is declared gone when a neighbour
 * sees its connection close, hears nothing from it for the silence limit, or is refused by its listener. The
 * overlay floods the verdict, and all members adopt it without a vote. */
#include "membership/machine/internal.h"

enum { SUCCESSORS_PROBED = 128 };

static const int64_t LONGEST_TICK_NS = 250 * NS_PER_MS, REDIAL_NS = 20 * NS_PER_MS,
                     DIAL_LIMIT_NS = 5 * NS_PER_S, REFUSAL_LIMIT_NS = 300 * NS_PER_MS;

static const struct control_message HEARTBEAT = {CONTROL_HEARTBEAT, .to = TO_ALL};

int64_t machine_dial_limit(const struct machine *machine) {
    return min_ns(DIAL_LIMIT_NS, machine->silence_ns);
}

void machine_refused(struct machine *machine, int member) {
    struct peer_liveness *peer = &machine->peers[member];
    if (peer->connections) return;
    if (!peer->refused) peer->refused = machine->clock;
    if (machine->clock - peer->refused >= REFUSAL_LIMIT_NS)
        machine_declare(machine, member, peer->local ? PEER_LEFT : PEER_UNREACHABLE);
}

void machine_connected(struct machine *machine, struct machine_connection *connection, int member,
                       uint32_t serial) {
    *connection = (struct machine_connection){machine->connections, member, .serial = serial};
    machine->connections = connection;
    struct peer_liveness *peer = &machine->peers[member];
    peer->connections++;
    peer->heard = machine->clock;
    peer->refused = 0;
    peer->wanted = false;
    send_on(machine, connection, &HEARTBEAT, NULL);
    overlay_synchronize(machine, connection);
}

void machine_disconnected(struct machine *machine, struct machine_connection *connection,
                          enum connection_end end) {
    const struct peer_liveness *peer = &machine->peers[connection->member];
    if (end == END_GARBLED) {
        machine_declare(machine, connection->member, PEER_UNREACHABLE);
        return;
    }
    connection->ended = true;
    if (!machine->repair_at) machine->repair_at = machine->clock;
    if (!connection->confirmed || machine->leaving) return;
    bool recent = machine->clock >= machine->distrust_until &&
                  machine->real_clock - peer->heard_real < machine->silence_ns - 2 * machine->heartbeat_ns;
    bool proven = end == END_CLOSED && (peer->local || recent);
    machine_declare(machine, connection->member, proven ? PEER_DEAD : PEER_SILENT);
}

static void want_connection(struct machine *machine, int member, int64_t since) {
    struct peer_liveness *peer = &machine->peers[member];
    if (member == machine->self || peer->state != PEER_ALIVE || peer->connections || peer->wanted) return;
    peer->wanted = true;
    peer->heard = since;
}

static void choose_neighbours(struct machine *machine) {
    for (int step = 1, alive = 0; step < machine->size; step++) {
        int member = (machine->self + step) % machine->size;
        if (!is_alive(machine, member)) continue;
        alive++;
        if ((alive & (alive - 1)) == 0) want_connection(machine, member, machine->clock);
    }
}

void neighbours_start(struct machine *machine) {
    choose_neighbours(machine);
    for (int step = 1; step <= machine->self; step *= 2) {
        machine->peers[machine->self - step].wanted = false;
        machine->peers[machine->self - step].heard = 0;
    }
}

bool machine_is_connected(const struct machine *machine) {
    for (int member = 0; member < machine->size; member++)
        if (machine->peers[member].wanted) return false;
    return true;
}

static void check_silence(struct machine *machine, int member) {
    struct peer_liveness *peer = &machine->peers[member];
    int64_t silent_ns = machine->clock - peer->heard;
    bool suspect = silent_ns >= machine->silence_ns / 2;
    if (silent_ns >= machine->silence_ns) machine_declare(machine, member, PEER_SILENT);
    else if (suspect && !peer->suspect && peer->connections)
        for (int step = 1; step <= SUCCESSORS_PROBED && step < machine->size; step++)
            want_connection(machine, (member + step) % machine->size, peer->heard);
    peer->suspect = suspect;
}

static bool check_members(struct machine *machine) {
    if (machine->repair_at && machine->clock >= machine->repair_at) {
        machine->repair_at = 0;
        choose_neighbours(machine);
    }
    bool dialling = false;
    for (int member = 0; member < machine->size; member++) {
        const struct peer_liveness *peer = &machine->peers[member];
        if (peer->state == PEER_ALIVE && (peer->connections || peer->wanted)) check_silence(machine, member);
        if (!peer->wanted) continue;
        dialling = true;
        machine->outputs->dial(machine->driver, member, 0);
    }
    return dialling;
}

static void close_ended_connections(struct machine *machine) {
    for (struct machine_connection **entry = &machine->connections, *connection; (connection = *entry);) {
        struct peer_liveness *peer = &machine->peers[connection->member];
        if (!connection->ended && peer->state != PEER_DEAD) {
            entry = &connection->next;
            continue;
        }
        peer->connections--;
        *entry = connection->next;
        machine->outputs->close(machine->driver, connection);
    }
}

int64_t neighbours_tick(struct machine *machine) {
    close_ended_connections(machine);
    if (machine->leaving) return machine->clock + machine->heartbeat_ns;
    if (machine->clock >= machine->next_check ||
        (machine->repair_at && machine->clock >= machine->repair_at)) {
        bool dialling = !machine->expelled && check_members(machine);
        if (machine->expelled) machine->repair_at = 0;
        machine->next_check =
            machine->clock + min_ns(dialling ? REDIAL_NS : LONGEST_TICK_NS, machine->heartbeat_ns);
    }
    if (machine->clock >= machine->next_heartbeat) {
        machine->next_heartbeat = machine->clock + machine->heartbeat_ns;
        for (struct machine_connection *to = machine->connections; to; to = to->next)
            if (is_alive(machine, to->member)) send_on(machine, to, &HEARTBEAT, NULL);
    }
    return machine->repair_at ? min_ns(machine->next_check, machine->repair_at) : machine->next_check;
}
