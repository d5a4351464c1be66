/* Chooses a member's neighbours, keeps connections to them, and exchanges heartbeats.
 *
 * As in Chord, a member wants a connection to the live members that lie 1, 2, 4... places after it, its
 * fingers. When one falls silent, the member starts a round of the detector (detector.c), and dials it again
 * and again: after an outage, a new connection works at once, where the old one waits out TCP's backoff.
 * Connections to one member are numbered, and the highest that is known to work replaces the others.
 *
 * A member is declared gone here, with no round, on evidence that its process has ended:
 *
 *   - its connection closes (machine_disconnected). The kernel closes the sockets of a process that dies, so
 * this needs no timeout. A live member therefore closes a connection only if the other side holds a newer
 * one, or has asked for that;
 *   - its listener refuses connections (machine_dial_failed). */
#include "membership/machine/internal.h"

enum { SUCCESSORS_PROBED = 128, SAMPLES_TRUSTED = 4, DETOURS_MAX = 4 };

/* These are the least values of limits that grow with the round trip. We tolerate refusals for a while so
 * that news of how the member ended can arrive first. */
static const int64_t DIAL_LIMIT_NS = 500 * NS_PER_MS, REFUSAL_LIMIT_NS = 300 * NS_PER_MS,
                     LINGER_NS = 500 * NS_PER_MS;
static const int64_t RETRY_NS = 20 * NS_PER_MS;

/* The first dials take as long as they need, since they come before the round trip is known. */
int64_t machine_dial_limit(const struct machine *machine) {
    return max_ns(machine->silence_ns / (machine->connected ? 5 : 2), DIAL_LIMIT_NS) +
           4 * machine->round_trip_ns;
}

/* How long a neighbour may be silent before we suspect it. That is at least three heartbeats. */
static int64_t patience_ns(const struct machine *machine) { return machine->silence_ns / 8; }

static int64_t silent_for(const struct machine *machine, const struct peer_liveness *peer) {
    return machine->clock - peer->heard;
}

bool neighbours_is_silent(const struct machine *machine, int member) {
    return silent_for(machine, &machine->peers[member]) >= patience_ns(machine);
}

/* A heartbeat carries a lease: a time for which its sender will not give the receiver up. */
static void send_heartbeat(struct machine *machine, struct machine_connection *to) {
    const struct peer_liveness *peer = &machine->peers[to->member];
    int64_t lease_ns = detector_limit(machine) - detector_unanswered_for(machine, to->member);
    struct control_message message = {CONTROL_HEARTBEAT, .origin = machine->self, .to = to->member,
                                      .value = peer->finger || peer->probed};
    message.heartbeat = (struct heartbeat){.sent = machine->real_clock,
                                           .echo = peer->has_offset ? machine->real_clock + peer->offset : 0,
                                           .lease_ns = machine->leaving || peer->state != PEER_ALIVE ||
                                                               machine->clock < peer->doubted_until
                                                           ? 0
                                                           : max_ns(lease_ns, 0),
                                           .round_trip_ns = machine->job_round_trip_ns};
    send_on(machine, to, &message, NULL);
}

/* The echo is a time on our own clock at which the heartbeat had not been sent yet. So it dates the lease
 * however long the heartbeat was under way, and it measures the round trip as in NTP. */
static void receive_heartbeat(struct machine *machine, struct machine_connection *from,
                              const struct control_message *message) {
    struct peer_liveness *peer = &machine->peers[from->member];
    const struct heartbeat *heartbeat = &message->heartbeat;
    peer->offset = heartbeat->sent - machine->real_clock;
    peer->has_offset = true;
    peer->wants_us = message->value != 0;
    int64_t sent = heartbeat->echo ? min_ns(heartbeat->echo, machine->real_clock) : from->dialled_after;
    peer->lease_until = sent + heartbeat->lease_ns;
    machine->job_round_trip_ns = max_ns(machine->job_round_trip_ns, heartbeat->round_trip_ns);
    if (!heartbeat->echo) send_heartbeat(machine, from);
    if (!heartbeat->echo || peer->local) return;
    int64_t sample = machine->real_clock - sent;
    peer->round_trip_ns = peer->samples ? min_ns(peer->round_trip_ns, sample) : sample;
    peer->samples += peer->samples < SAMPLES_TRUSTED;
}

/* A link's round trip is the least of its samples, since outages and stops inflate the others. The job's is
 * the longest of any link, and spreads with the heartbeats. */
static void estimate_round_trip(struct machine *machine) {
    int64_t longest = 0;
    for (const struct machine_connection *to = machine->connections; to; to = to->next) {
        const struct peer_liveness *peer = &machine->peers[to->member];
        longest = max_ns(longest, peer->round_trip_ns);
        if (peer->samples == SAMPLES_TRUSTED)
            machine->job_round_trip_ns = max_ns(machine->job_round_trip_ns, peer->round_trip_ns);
    }
    machine->round_trip_ns = min_ns(max_ns(longest, machine->job_round_trip_ns), machine->silence_ns / 8);
}

static void note_contact(struct machine *machine, struct peer_liveness *peer) {
    peer->heard = machine->clock;
    peer->detours = 0;
}

/* Whether all connections are up that this member and the others open at the start. */
static bool has_first_connections(const struct machine *machine) {
    for (int step = 1; step < machine->size; step *= 2) {
        int next = (machine->self + step) % machine->size,
            last = (machine->self + machine->size - step) % machine->size;
        if (is_alive(machine, next) && !machine->peers[next].was_connected) return false;
        if (is_alive(machine, last) && !machine->peers[last].was_connected) return false;
    }
    return true;
}

void machine_connected(struct machine *machine, struct machine_connection *connection, int member,
                       uint32_t serial) {
    struct peer_liveness *peer = &machine->peers[member];
    *connection = (struct machine_connection){
        machine->connections,
        member,
        serial,
        .ended = serial < peer->confirmed_serial,
        .opened = machine->clock,
        .dialled_after = machine->real_clock - min_ns(machine_dial_limit(machine), machine->silence_ns / 2)};
    machine->connections = connection;
    peer->connections++;
    peer->was_connected = true;
    peer->awaited = peer->dial_failed = false;
    peer->refused = 0;
    if (serial > peer->serial) peer->serial = serial;
    note_contact(machine, peer);
    machine->connected |= has_first_connections(machine);
    send_heartbeat(machine, connection);
    overlay_synchronize(machine, connection);
}

bool neighbours_receive(struct machine *machine, struct machine_connection *from,
                        const struct control_message *message) {
    struct peer_liveness *peer = &machine->peers[from->member];
    from->confirmed = true;
    if (from->serial > peer->confirmed_serial)
        peer->confirmed_serial = from->serial, peer->lost_older = false;
    note_contact(machine, peer);
    if (message->kind == CONTROL_HEARTBEAT) receive_heartbeat(machine, from, message);
    if (message->kind == CONTROL_RETIRE) from->ended = true;
    return message->kind == CONTROL_HEARTBEAT || message->kind == CONTROL_RETIRE;
}

static bool holds_other(const struct machine *machine, const struct machine_connection *connection,
                        uint32_t least_serial) {
    for (const struct machine_connection *other = machine->connections; other; other = other->next)
        if (other != connection && other->member == connection->member && other->serial >= least_serial &&
            !other->ended)
            return true;
    return false;
}

/* Whether a close shows that the member has ended. An unconfirmed connection does not by itself, because a
 * dialler may cancel one that we have already accepted. None does while we are leaving, because the others
 * acknowledge that by closing. */
static bool close_is_final(struct machine *machine, const struct machine_connection *connection) {
    struct peer_liveness *peer = &machine->peers[connection->member];
    if (machine->leaving || connection->retired || connection->serial < peer->confirmed_serial) return false;
    if (!connection->confirmed)
        return peer->lost_older && !holds_other(machine, connection, peer->confirmed_serial);
    if (!holds_other(machine, connection, connection->serial + 1)) return true;
    peer->lost_older = true;
    return false;
}

/* This is where a member is found to be dead. Past its lease, it may have given us up and gone on with others
 * before it ended, and the news of that may be lost. It then counts against us as a silent member does. A
 * Unix socket loses nothing, and so needs no lease. */
void machine_disconnected(struct machine *machine, struct machine_connection *connection,
                          enum connection_end end) {
    const struct peer_liveness *peer = &machine->peers[connection->member];
    if (end == END_GARBLED) {
        machine_declare(machine, connection->member, PEER_UNREACHABLE);
        return;
    }
    bool final = end == END_CLOSED && !connection->ended && close_is_final(machine, connection);
    connection->ended = true;
    if (final)
        machine_declare(machine, connection->member,
                        peer->local || machine->real_clock < peer->lease_until ? PEER_DEAD : PEER_SILENT);
}

/* A close that overtakes our last messages looks like a death, which the others would discount. That is
 * harmless unless we go on in another job, and then we outwait the leases that we gave. */
int64_t machine_linger(const struct machine *machine) {
    int64_t ns = 0;
    for (const struct machine_connection *to = machine->connections; to; to = to->next) {
        if (!is_alive(machine, to->member)) continue;
        if (machine->goes_on_elsewhere && !machine->peers[to->member].local)
            return detector_limit(machine) + machine->round_trip_ns;
        ns = LINGER_NS + 2 * machine->round_trip_ns;
    }
    return ns;
}

/* A firewall can refuse too, so while there is other trouble, a refusal from another host is left to the
 * detector. */
void machine_dial_failed(struct machine *machine, int member, bool refused) {
    struct peer_liveness *peer = &machine->peers[member];
    peer->dial_failed = true;
    machine->check_at = min_ns(machine->check_at, peer->dialled_at + RETRY_NS);
    if (!refused || peer->connections) return;
    if (!peer->local && machine->rounds.open && machine->connected) {
        peer->refused = 0;
        return;
    }
    if (!peer->refused) peer->refused = machine->clock;
    if (machine->clock - peer->refused < REFUSAL_LIMIT_NS + machine->round_trip_ns) return;
    bool proven = peer->local && machine->clock >= machine->distrust_until;
    machine_declare(machine, member, proven ? PEER_LEFT : PEER_UNREACHABLE);
}

/* A link can fail while both its ends reach all the others, so no round would ever expire. Their data cannot
 * flow, though, so one of them must go. Answers that keep coming by a detour show such a link, and its ends
 * compare how many of their links are down. The one with more resigns, or on a tie the higher. No other
 * member can be lost this way. */
static int count_links_down(const struct machine *machine, int with) {
    int count = 0;
    for (int member = 0; member < machine->size; member++) {
        const struct peer_liveness *peer = &machine->peers[member];
        bool is_link = peer->finger || peer->connections || member == with;
        count += is_link && is_alive(machine, member) && silent_for(machine, peer) >= machine->silence_ns / 2;
    }
    return count;
}

static void report_link_down(struct machine *machine, int member) {
    machine_flood(machine,
                  (struct control_message){CONTROL_LINK_DOWN, .subject = member,
                                           .value = (uint64_t)count_links_down(machine, member)},
                  NULL);
}

void neighbours_note_answer(struct machine *machine, int member) {
    struct peer_liveness *peer = &machine->peers[member];
    int64_t gap = machine->clock - peer->answered_at, slack = 4 * machine->round_trip_ns;
    peer->answered_at = machine->clock;
    if (!peer->finger || peer->local || !machine->connected || !neighbours_is_silent(machine, member)) return;
    if (gap > machine->silence_ns / 2 + slack) peer->detours = 0;
    if (!peer->detours) peer->first_detour = machine->clock;
    if (!peer->detours || gap >= patience_ns(machine) / 2) peer->detours++;
    if (peer->detours >= DETOURS_MAX &&
        machine->clock - peer->first_detour >= machine->silence_ns / 2 + slack &&
        silent_for(machine, peer) >= machine->silence_ns + slack && is_alive(machine, member))
        report_link_down(machine, member);
}

void neighbours_receive_link_down(struct machine *machine, const struct control_message *message) {
    int other = message->origin;
    if (message->subject != machine->self || !is_alive(machine, other) || machine->expelled) return;
    if (silent_for(machine, &machine->peers[other]) < machine->silence_ns / 2) return;
    uint64_t own = (uint64_t)count_links_down(machine, other);
    if (own > message->value || (own == message->value && machine->self > other))
        overlay_expel(machine, PEER_RESIGNED);
    else report_link_down(machine, other);
}

static void want(struct machine *machine, struct peer_liveness *peer, bool *reason) {
    if (!peer->finger && !peer->probed && !peer->connections) peer->heard = machine->clock;
    *reason = true;
}

static void choose_fingers(struct machine *machine) {
    for (int step = 1, alive = 0; step < machine->size; step++) {
        struct peer_liveness *peer = &machine->peers[(machine->self + step) % machine->size];
        alive += peer->state == PEER_ALIVE;
        if (peer->state == PEER_ALIVE && (alive & (alive - 1)) == 0) want(machine, peer, &peer->finger);
        else peer->finger = false;
        peer->awaited = false;
    }
}

/* At the start, of two members that would dial each other only the lower does. */
void neighbours_start(struct machine *machine) {
    choose_fingers(machine);
    for (int step = 1; step <= machine->self; step *= 2) machine->peers[machine->self - step].awaited = true;
}

/* A partition may cut the overlay on our own side into pieces, whose members must still hear each other's
 * answers. So while a round is late, each member dials the unanswered members that directly follow it. That
 * joins every member to the next one on its side. */
static void choose_probes(struct machine *machine) {
    int64_t late_ns = patience_ns(machine) / 2 + machine->round_trip_ns;
    int probes = machine->rounds.open && machine->connected ? SUCCESSORS_PROBED : 0;
    for (int step = 1; step < machine->size; step++) {
        int member = (machine->self + step) % machine->size;
        struct peer_liveness *peer = &machine->peers[member];
        if (peer->state == PEER_ALIVE && probes > 0)
            probes = detector_unanswered_for(machine, member) >= late_ns ? probes - 1 : 0;
        if (peer->state == PEER_ALIVE && probes > 0) want(machine, peer, &peer->probed);
        else peer->probed = false;
    }
}

/* Returns when `peer` is to be dialled next. Several dials to a silent finger are under way at once, because
 * a dial backs off too. */
static int64_t next_dial(const struct machine *machine, const struct peer_liveness *peer) {
    int64_t limit_ns = machine_dial_limit(machine), suspect_at = peer->heard + patience_ns(machine);
    bool suspect = machine->clock >= suspect_at && !peer->local;
    if (peer->awaited || (peer->connections && peer->local)) return INT64_MAX;
    if (peer->connections && !suspect) return suspect_at;
    if (!peer->dialled_at) return 0;
    if (suspect && peer->finger && (machine->connected || peer->was_connected))
        return peer->dialled_at + max_ns(machine->silence_ns / 50, limit_ns / 12);
    return peer->dialled_at + (peer->dial_failed && !suspect ? RETRY_NS
                               : peer->dial_failed           ? limit_ns / 12
                                                             : limit_ns);
}

/* The two sides' serial numbers differ in their lowest bit. */
static int64_t keep_connected(struct machine *machine, int member) {
    struct peer_liveness *peer = &machine->peers[member];
    if (machine->clock >= next_dial(machine, peer)) {
        peer->dialled_at = machine->clock;
        peer->dial_failed = false;
        peer->serial = (peer->serial / 2 + 1) * 2 + (machine->self < member);
        machine->outputs->dial(machine->driver, member, peer->serial);
    }
    return next_dial(machine, peer);
}

/* A member that has not answered the latest round is on a timer already. */
static int64_t watch(struct machine *machine, const struct peer_liveness *peer) {
    if (peer->rounds[ANSWERED] < machine->rounds.latest) return INT64_MAX;
    int64_t limit_ns =
        machine->connected || peer->was_connected ? patience_ns(machine) : machine->silence_ns / 2;
    int64_t due = max_ns(peer->heard, peer->answered_at) + limit_ns;
    if (machine->clock < due) return due;
    detector_join_round(machine, machine->rounds.latest + 1);
    return INT64_MAX;
}

static bool has_all_fingers(const struct machine *machine) {
    for (const struct peer_liveness *peer = machine->peers; peer < machine->peers + machine->size; peer++)
        if (peer->finger && (!peer->connections || silent_for(machine, peer) >= patience_ns(machine)))
            return false;
    return true;
}

/* Probes and former fingers leave connections that neither side wants. We ask the other side to close those.
 */
static void retire_unwanted(struct machine *machine) {
    if (machine->rounds.open || !has_all_fingers(machine)) return;
    for (struct machine_connection *to = machine->connections; to; to = to->next) {
        const struct peer_liveness *peer = &machine->peers[to->member];
        if (peer->finger || peer->wants_us || peer->connections > 1 || peer->state != PEER_ALIVE ||
            !to->confirmed || machine->clock - to->opened < machine->silence_ns / 2)
            continue;
        send_on(machine, to,
                &(struct control_message){CONTROL_RETIRE, .origin = machine->self, .to = to->member}, NULL);
        to->retired = true;
    }
}

static void close_ended_connections(struct machine *machine) {
    for (struct machine_connection **entry = &machine->connections, *connection; (connection = *entry);) {
        struct peer_liveness *peer = &machine->peers[connection->member];
        if (!connection->ended && connection->serial >= peer->confirmed_serial && peer->state != PEER_DEAD) {
            entry = &connection->next;
            continue;
        }
        if (--peer->connections == 0) peer->dial_failed = true, machine->check_at = 0;
        *entry = connection->next;
        machine->outputs->close(machine->driver, connection);
    }
}

static void check_members(struct machine *machine) {
    if (machine->repair_at && machine->clock >= machine->repair_at) {
        machine->repair_at = 0;
        machine->connected |= has_first_connections(machine);
        choose_fingers(machine);
    }
    choose_probes(machine);
    machine->check_at = INT64_MAX;
    for (int member = 0; member < machine->size; member++) {
        const struct peer_liveness *peer = &machine->peers[member];
        if (peer->state != PEER_ALIVE || !(peer->finger || peer->probed)) continue;
        int64_t due = keep_connected(machine, member);
        if (peer->finger) due = min_ns(due, watch(machine, peer));
        machine->check_at = min_ns(machine->check_at, due);
    }
}

static int64_t next_check(const struct machine *machine) {
    if (machine->expelled) return INT64_MAX;
    return machine->repair_at ? min_ns(machine->check_at, machine->repair_at) : machine->check_at;
}

int64_t neighbours_tick(struct machine *machine) {
    close_ended_connections(machine);
    if (machine->leaving) return machine->clock + machine->heartbeat_ns;
    if (machine->clock >= machine->heartbeat_at) {
        machine->heartbeat_at = machine->clock + machine->heartbeat_ns;
        machine->check_at = 0;
        estimate_round_trip(machine);
        retire_unwanted(machine);
        for (struct machine_connection *to = machine->connections; to; to = to->next)
            if (is_alive(machine, to->member)) send_heartbeat(machine, to);
    }
    if (machine->clock >= next_check(machine)) check_members(machine);
    return min_ns(machine->heartbeat_at, next_check(machine));
}
