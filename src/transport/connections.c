#include "transport/connections.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/thread.h"
#include "net/stream.h"
#include "os/fd.h"
#include "os/interface.h"
#include "os/wakeup.h"
#include "transport/tcp/link.h"

/* One connection carries about 10 Gbit/s: a core handles its packets, and clouds cap it. */
enum { SELF_RING_BYTES = 64 << 10, CONNECTION_MEGABITS = 10000, DESCRIPTORS_MAX = 256 };

/* On loopback, two ends that send on one connection at once contend for each other's socket, which costs a
 * long frame more than acknowledgements of its own do. */
enum { BULK_BYTES = 64 << 10 };

static int local_rank(const struct connection_table *connections, int rank) {
    return topology_local_rank(&connections->team->topology, rank);
}

static struct event_count *shared_bell(const struct connection_table *connections, int rank) {
    return &connections->team->segment.memory->blocks[local_rank(connections, rank)]
                .event_counts[connections->channel];
}

gsync_status connections_create(struct team *team, enum transport_channel channel,
                                struct connection_table *connections) {
    *connections = (struct connection_table){
        .team = team, .channel = channel, .kick = -1, .backoff.wait_policy = team->wait_policy};
    connections->event_count =
        team->segment.memory ? shared_bell(connections, team->rank) : &connections->own_event_count;
    connections->links = calloc(team->size, sizeof *connections->links);
    connections->polled = malloc((2 * (size_t)team->size + 1) * sizeof *connections->polled);
    if (!connections->links || !connections->polled) return FAIL_MEMORY("a group's links");
    if (channel == CHANNEL_COLLECTIVES && team_is_on_loopback(team) &&
        !(connections->bulk_links = calloc(team->size, sizeof *connections->bulk_links)))
        return FAIL_MEMORY("a group's links");
    if (channel != CHANNEL_MESSAGES || team->size == 1 || team_is_in_shared_memory(team)) return GSYNC_OK;
    connections->kick = wakeup_open();
    return connections->kick < 0 ? FAIL_ERRNO("cannot open an eventfd") : GSYNC_OK;
}

static void close_links(struct link *(*links)[2], int size) {
    for (int peer = 0; links && peer < size; peer++) {
        struct link *out = links[peer][OUTGOING], *in = links[peer][INCOMING];
        if (in && in != out) in->ops->close(in);
        if (out) out->ops->close(out);
    }
    free(links);
}

void connections_destroy(struct connection_table *connections) {
    if (!connections->team) return;
    close_links(connections->links, connections->team->size);
    close_links(connections->bulk_links, connections->team->size);
    fd_close(&connections->kick);
    free(connections->polled);
    free(connections->to_self);
}

static gsync_status open_to_self(struct connection_table *connections, struct link **link) {
    if (!connections->to_self)
        connections->to_self =
            aligned_alloc(alignof(struct shm_ring), sizeof(struct shm_ring) + SELF_RING_BYTES);
    if (!connections->to_self) return FAIL_MEMORY("messages to this rank itself");
    memset(connections->to_self, 0, sizeof(struct shm_ring));
    return shm_link_create(connections->to_self, connections->to_self, SELF_RING_BYTES,
                           connections->event_count, link);
}

static gsync_status open_shm(const struct connection_table *connections, int peer, struct link **link) {
    const struct shm_segment *segment = &connections->team->segment;
    int here = local_rank(connections, connections->team->rank), there = local_rank(connections, peer);
    return shm_link_create(segment_ring(segment, connections->channel, here, there),
                           segment_ring(segment, connections->channel, there, here), segment->ring_bytes,
                           shared_bell(connections, peer), link);
}

static gsync_status fail_corrupt(struct health *health, const struct call_signature *call, int peer) {
    char sender[RANK_TEXT_MAX], receiver[RANK_TEXT_MAX];
    return health_fail(health,
                       FAIL_RANK(GSYNC_ERR_CORRUPT, peer,
                                 "%s #%llu: data from %s was damaged on its way to %s", call_name(call),
                                 (unsigned long long)call->number, health_describe(health, peer, sender),
                                 health_describe(health, health->rank, receiver)));
}

static uint32_t first_lane(const struct connection_table *connections) {
    return connections->channel == CHANNEL_MESSAGES ? LANE_MESSAGES : LANE_COLLECTIVES;
}

/* More connections than the link needs only get in each other's way. So there are as many as it takes this
 * host's ranks together to fill the interface, while an all-to-all stays within the usual descriptor limit.
 */
static int choose_connections(const struct team *team, int peer, int socket) {
    const struct topology *topology = &team->topology;
    int host = topology->host[team->rank];
    if (team->config.connections) return team->config.connections;
    if (topology->host[peer] == host) return 1;
    size_t wanted = divide_up(interface_megabits(socket),
                              (size_t)CONNECTION_MEGABITS * topology_host_size(topology, host));
    return (int)max_size(1, min_size(wanted, min_size(TCP_CONNECTIONS_MAX, DESCRIPTORS_MAX / team->size)));
}

/* The connections of a link, on consecutive lanes. The first byte on the first says how many there are. */
struct bundle {
    const struct call_signature *call;
    int peer;
    uint32_t lane;
    uint8_t count;
    int sockets[TCP_CONNECTIONS_MAX];
};

static gsync_status dial_bundle(const struct team *team, struct bundle *bundle) {
    TRY(job_dial(team->health, bundle->peer, ROUTE_TCP, bundle->lane, &bundle->sockets[0]));
    bundle->count = (uint8_t)choose_connections(team, bundle->peer, bundle->sockets[0]);
    if (stream_send(bundle->sockets[0], &bundle->count, 1) != 1)
        return health_broken(team->health, bundle->call, bundle->peer, errno);
    for (int i = 1; i < bundle->count; i++)
        TRY(job_dial(team->health, bundle->peer, ROUTE_TCP, bundle->lane + i, &bundle->sockets[i]));
    return GSYNC_OK;
}

/* Leaves the count 0 if the peer has not begun to dial. Once it has, the rest needs nothing of this rank. */
static gsync_status take_bundle(const struct team *team, struct bundle *bundle) {
    struct health *health = team->health;
    struct watchdog watchdog = {0};
    int peer = bundle->peer, *sockets = bundle->sockets;
    if ((sockets[0] = job_take(health, bundle->lane, 0, &peer)) < 0) return GSYNC_OK;
    while (poll(&(struct pollfd){sockets[0], POLLIN, 0}, 1, CHECK_INTERVAL_NS / NS_PER_MS) != 1)
        TRY(watchdog_check(health, bundle->call, peer, &watchdog));
    ssize_t got = stream_receive(sockets[0], &bundle->count, 1);
    if (got != 1) return health_broken(health, bundle->call, peer, got == 0 ? 0 : errno);
    if (bundle->count < 1 || bundle->count > TCP_CONNECTIONS_MAX)
        return fail_corrupt(health, bundle->call, peer);
    for (int i = 1; i < bundle->count; i++)
        while ((sockets[i] = job_take(health, bundle->lane + i, CHECK_INTERVAL_NS, &peer)) < 0)
            TRY(watchdog_check(health, bundle->call, peer, &watchdog));
    return GSYNC_OK;
}

/* Leaves *link NULL if the peer has not dialled yet. */
static gsync_status open_tcp(const struct connection_table *connections, int peer,
                             const struct call_signature *call, uint32_t lane, bool dials,
                             struct link **link) {
    struct bundle bundle = {.call = call, .peer = peer, .lane = lane};
    memset(bundle.sockets, -1, sizeof bundle.sockets);
    gsync_status status = (dials ? dial_bundle : take_bundle)(connections->team, &bundle);
    if (status == GSYNC_OK && bundle.count > 0) return tcp_link_create(bundle.sockets, bundle.count, link);
    for (int i = 0; i < TCP_CONNECTIONS_MAX; i++) fd_close(&bundle.sockets[i]);
    return status;
}

static bool is_bulk(const struct connection_table *connections, const struct frame_transfer *transfer) {
    return connections->bulk_links && transfer->bytes >= BULK_BYTES;
}

static struct link **links_for(const struct connection_table *connections, int peer,
                               const struct frame_transfer *transfer) {
    return (is_bulk(connections, transfer) ? connections->bulk_links : connections->links)[peer];
}

/* Two ranks of a collective both know that they will talk, so one connection serves both ways and carries
 * the acknowledgements along. A message may come unannounced, so each sender dials its own. */
static gsync_status open_link(struct connection_table *connections, int peer,
                              const struct frame_transfer *transfer) {
    enum direction direction = transfer->direction;
    const struct team *team = connections->team;
    struct link **links = links_for(connections, peer, transfer);
    if (is_bulk(connections, transfer))
        return open_tcp(connections, peer, transfer->call, LANE_BULK, direction == OUTGOING,
                        &links[direction]);
    if (peer == team->rank) TRY(open_to_self(connections, &links[direction]));
    else if (team_shares_memory(team, peer)) TRY(open_shm(connections, peer, &links[direction]));
    else if (team->mpi) TRY(mpi_route_link(team->mpi, peer, first_lane(connections), &links[direction]));
    else if (connections->channel == CHANNEL_COLLECTIVES)
        TRY(open_tcp(connections, peer, transfer->call, LANE_COLLECTIVES, team->rank < peer,
                     &links[direction]));
    else
        return open_tcp(connections, peer, transfer->call, LANE_MESSAGES, direction == OUTGOING,
                        &links[direction]);
    links[!direction] = links[direction];
    return GSYNC_OK;
}

void connections_begin(const struct connection_table *connections, int peer, enum direction direction,
                       const struct call_signature *call, struct iovec *parts, int count,
                       struct frame_transfer *transfer) {
    *transfer = (struct frame_transfer){.direction = direction,
                                        .checksum = connections->team->config.checksum &&
                                                    !team_shares_memory(connections->team, peer),
                                        .call = call,
                                        .parts = parts,
                                        .count = count};
    frame_begin(transfer);
    transfer->link = links_for(connections, peer, transfer)[direction];
}

static gsync_status fail_broken(struct health *health, const struct frame_transfer *transfer, int peer) {
    if (transfer->cause != LINK_EXPLAINED)
        return health_broken(health, transfer->call, peer, transfer->cause);
    char who[RANK_TEXT_MAX];
    return health_fail(health, FAIL_RANK(GSYNC_ERR_PEER, peer, "%s: rank %d cannot reach %s: %s",
                                         call_name(transfer->call), health->rank,
                                         health_describe(health, peer, who), gsync_last_error()));
}

gsync_status connections_advance(struct connection_table *connections, int peer,
                                 struct frame_transfer *transfer, enum frame_state *state) {
    if (!transfer->link) {
        struct link **link = &links_for(connections, peer, transfer)[transfer->direction];
        if (!*link) TRY(open_link(connections, peer, transfer));
        transfer->link = *link;
    }
    *state = transfer->link ? frame_advance(transfer) : FRAME_WAITING;
    struct health *health = connections->team->health;
    switch (*state) {
    case FRAME_MISMATCH: return health_mismatch(health, transfer->call, peer, &transfer->header.call);
    case FRAME_CORRUPT: return fail_corrupt(health, transfer->call, peer);
    case FRAME_BROKEN: return fail_broken(health, transfer, peer);
    default: return GSYNC_OK;
    }
}

static void disarm(struct connection_table *connections) {
    if (connections->armed) event_count_cancel(connections->event_count);
    connections->armed = false;
}

void connections_progressed(struct connection_table *connections) {
    disarm(connections);
    connections->backoff = (struct backoff){.wait_policy = connections->team->wait_policy};
}

/* A background thread that spun on sockets would take the trainer's core after every TCP segment. */
static bool spin(struct connection_table *connections) {
    const struct team *team = connections->team;
    if (!thread_is_background() || team_is_in_shared_memory(team) || team->mpi)
        return backoff_spin(&connections->backoff);
    if (!connections->backoff.began) connections->backoff.began = clock_ns();
    return false;
}

/* The pass between arming the bell and sleeping is the last look that the bell requires. */
bool connections_idle(struct connection_table *connections) {
    if (connections->armed) return true;
    if (spin(connections)) return false;
    connections->ticket = event_count_prepare(connections->event_count);
    connections->armed = true;
    connections->needs_event_count = connections->needs_looking = false;
    connections->polled_count = 0;
    return false;
}

void connections_watch(struct connection_table *connections, const struct frame_transfer *transfer) {
    const struct link *link = transfer->link;
    if (link && link->ops->descriptor)
        connections->polled[connections->polled_count++] =
            (struct pollfd){link->ops->descriptor(link, transfer->direction),
                            transfer->direction == OUTGOING ? POLLOUT : POLLIN, 0};
    else if (link && link->ops->notifies_event_count) connections->needs_event_count = true;
    else connections->needs_looking = true;
}

/* Nothing waits for a futex and a socket at once, so a wait on both naps instead. */
void connections_sleep(struct connection_table *connections) {
    bool naps =
        connections->needs_looking || (connections->needs_event_count && connections->polled_count > 0);
    int64_t ns = naps ? backoff_nap(&connections->backoff) : CHECK_INTERVAL_NS;
    if (connections->polled_count == 0) {
        event_count_wait(connections->event_count, connections->ticket, ns);
    } else {
        struct timespec limit = clock_timespec(ns);
        struct pollfd *kick = &connections->polled[connections->polled_count];
        *kick = (struct pollfd){connections->kick, POLLIN, 0};
        ppoll(connections->polled, connections->polled_count + 1, &limit, NULL);
        if (kick->revents) wakeup_clear(connections->kick);
    }
    connections->backoff.waited = clock_ns() - connections->backoff.began;
    disarm(connections);
}

void connections_wake(struct connection_table *connections) {
    event_count_notify(connections->event_count);
    if (connections->kick >= 0 && atomic_load(&connections->event_count->sleepers))
        wakeup_signal(connections->kick);
}
