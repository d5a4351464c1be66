#include "collective/mesh.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "transport/tcp.h"

enum { SELF_RING_BYTES = 64 << 10 };

static int local_rank(const struct mesh *mesh, int rank) {
    return topology_local_rank(&mesh->team->topology, rank);
}

static struct bell *shared_bell(const struct mesh *mesh, int rank) {
    return &mesh->team->segment.memory->desks[local_rank(mesh, rank)].bells[mesh->purpose];
}

gsync_status mesh_create(struct team *team, enum purpose purpose, struct mesh *mesh) {
    *mesh = (struct mesh){.team = team, .purpose = purpose, .kick = -1, .backoff.pace = team->pace};
    mesh->bell = team->segment.memory ? shared_bell(mesh, team->rank) : &mesh->own_bell;
    mesh->links = calloc(team->size, sizeof *mesh->links);
    mesh->polled = malloc((2 * (size_t)team->size + 1) * sizeof *mesh->polled);
    if (!mesh->links || !mesh->polled) return FAIL_MEMORY("a group's links");
    if (purpose != FOR_MESSAGES || team->size == 1 || team_is_in_shared_memory(team)) return GSYNC_OK;
    mesh->kick = FD_OPEN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    return mesh->kick < 0 ? FAIL_ERRNO("cannot open an eventfd") : GSYNC_OK;
}

void mesh_destroy(struct mesh *mesh) {
    if (!mesh->team) return;
    for (int peer = 0; mesh->links && peer < mesh->team->size; peer++) {
        struct link *out = mesh->links[peer][OUTGOING], *in = mesh->links[peer][INCOMING];
        if (in && in != out) in->ops->close(in);
        if (out) out->ops->close(out);
    }
    fd_close(&mesh->kick);
    free(mesh->links);
    free(mesh->polled);
    free(mesh->to_self);
}

static gsync_status open_to_self(struct mesh *mesh, struct link **link) {
    if (!mesh->to_self)
        mesh->to_self = aligned_alloc(alignof(struct ring), sizeof(struct ring) + SELF_RING_BYTES);
    if (!mesh->to_self) return FAIL_MEMORY("messages to this rank itself");
    memset(mesh->to_self, 0, sizeof(struct ring));
    return shm_link_create(mesh->to_self, mesh->to_self, SELF_RING_BYTES, mesh->bell, link);
}

static gsync_status open_shm(const struct mesh *mesh, int peer, struct link **link) {
    const struct segment *segment = &mesh->team->segment;
    int here = local_rank(mesh, mesh->team->rank), there = local_rank(mesh, peer);
    return shm_link_create(segment_ring(segment, mesh->purpose, here, there),
                           segment_ring(segment, mesh->purpose, there, here), segment->ring_bytes,
                           shared_bell(mesh, peer), link);
}

static uint32_t first_lane(const struct mesh *mesh) {
    return mesh->purpose == FOR_MESSAGES ? LANE_MESSAGES : LANE_COLLECTIVES;
}

/* Leaves *link NULL if the peer has not dialled yet. It dials lane by lane, so once the last connection is
 * here, all are. */
static gsync_status open_tcp(const struct mesh *mesh, int peer, bool dials, struct link **link) {
    struct watch *watch = mesh->team->watch;
    int count = mesh->team->config.connections ? mesh->team->config.connections : 1,
        sockets[TCP_CONNECTIONS_MAX];
    uint32_t first = first_lane(mesh);
    gsync_status status = GSYNC_OK;
    memset(sockets, -1, sizeof sockets);
    if (dials) {
        for (int i = 0; i < count && status == GSYNC_OK; i++)
            status = job_dial(watch, peer, ROUTE_TCP, first + i, &sockets[i]);
    } else {
        if ((sockets[count - 1] = job_take(watch, first + count - 1, 0, &peer)) < 0) return GSYNC_OK;
        for (int i = 0; i < count - 1 && status == GSYNC_OK; i++)
            if ((sockets[i] = job_take(watch, first + i, NS_PER_S, &peer)) < 0)
                status = FAIL_RANK(GSYNC_ERR_PEER, peer, "a connection from rank %d is missing", peer);
    }
    if (status == GSYNC_OK) return tcp_link_create(sockets, count, link);
    for (int i = 0; i < count; i++) fd_close(&sockets[i]);
    return status;
}

/* Two ranks of a collective both know that they will talk, so one connection serves both ways and carries
 * the acknowledgements along. A message may come unannounced, so each sender dials its own. */
static gsync_status open_link(struct mesh *mesh, int peer, enum direction direction) {
    const struct team *team = mesh->team;
    struct link **links = mesh->links[peer];
    if (peer == team->rank) TRY(open_to_self(mesh, &links[direction]));
    else if (team_shares_memory(team, peer)) TRY(open_shm(mesh, peer, &links[direction]));
    else if (team->mpi) TRY(mpi_route_link(team->mpi, peer, first_lane(mesh), &links[direction]));
    else if (mesh->purpose == FOR_COLLECTIVES)
        TRY(open_tcp(mesh, peer, team->rank < peer, &links[direction]));
    else return open_tcp(mesh, peer, direction == OUTGOING, &links[direction]);
    links[!direction] = links[direction];
    return GSYNC_OK;
}

void mesh_begin(const struct mesh *mesh, int peer, enum direction direction, const struct call_id *call,
                struct iovec *parts, int count, struct transfer *transfer) {
    *transfer =
        (struct transfer){.link = mesh->links[peer][direction],
                          .direction = direction,
                          .checksum = mesh->team->config.checksum && !team_shares_memory(mesh->team, peer),
                          .call = call,
                          .parts = parts,
                          .count = count};
    transfer_begin(transfer);
}

static gsync_status fail_corrupt(struct watch *watch, const struct call_id *call, int peer) {
    char sender[RANK_TEXT_MAX], receiver[RANK_TEXT_MAX];
    return watch_fail(watch, FAIL_RANK(GSYNC_ERR_CORRUPT, peer,
                                       "%s #%llu: data from %s was damaged on its way to %s", call_name(call),
                                       (unsigned long long)call->number, watch_describe(watch, peer, sender),
                                       watch_describe(watch, watch->rank, receiver)));
}

static gsync_status fail_broken(struct watch *watch, const struct transfer *transfer, int peer) {
    if (transfer->cause != LINK_EXPLAINED) return watch_broken(watch, transfer->call, peer, transfer->cause);
    char who[RANK_TEXT_MAX];
    return watch_fail(watch, FAIL_RANK(GSYNC_ERR_PEER, peer, "%s: rank %d cannot reach %s: %s",
                                       call_name(transfer->call), watch->rank,
                                       watch_describe(watch, peer, who), gsync_last_error()));
}

gsync_status mesh_advance(struct mesh *mesh, int peer, struct transfer *transfer,
                          enum transfer_state *state) {
    if (!transfer->link) {
        if (!mesh->links[peer][transfer->direction]) TRY(open_link(mesh, peer, transfer->direction));
        transfer->link = mesh->links[peer][transfer->direction];
    }
    *state = transfer->link ? transfer_advance(transfer) : TRANSFER_WAITING;
    struct watch *watch = mesh->team->watch;
    switch (*state) {
    case TRANSFER_MISMATCH: return watch_mismatch(watch, transfer->call, peer, &transfer->header.call);
    case TRANSFER_CORRUPT: return fail_corrupt(watch, transfer->call, peer);
    case TRANSFER_BROKEN: return fail_broken(watch, transfer, peer);
    default: return GSYNC_OK;
    }
}

static void disarm(struct mesh *mesh) {
    if (mesh->armed) bell_disarm(mesh->bell);
    mesh->armed = false;
}

void mesh_moved(struct mesh *mesh) {
    disarm(mesh);
    mesh->backoff = (struct backoff){.pace = mesh->team->pace};
}

/* The pass between arming the bell and sleeping is the last look that the bell requires. */
bool mesh_idle(struct mesh *mesh) {
    if (mesh->armed) return true;
    if (backoff_spin(&mesh->backoff)) return false;
    mesh->ticket = bell_arm(mesh->bell);
    mesh->armed = true;
    mesh->needs_bell = mesh->needs_looking = false;
    mesh->polled_count = 0;
    return false;
}

void mesh_await(struct mesh *mesh, const struct transfer *transfer) {
    const struct link *link = transfer->link;
    if (link && link->ops->descriptor)
        mesh->polled[mesh->polled_count++] =
            (struct pollfd){link->ops->descriptor(link, transfer->direction),
                            transfer->direction == OUTGOING ? POLLOUT : POLLIN, 0};
    else if (link && link->ops->rings_bell) mesh->needs_bell = true;
    else mesh->needs_looking = true;
}

/* Nothing waits for a futex and a socket at once, so a wait on both naps instead. */
void mesh_sleep(struct mesh *mesh) {
    bool naps = mesh->needs_looking || (mesh->needs_bell && mesh->polled_count > 0);
    int64_t ns = naps ? backoff_nap(&mesh->backoff) : CHECK_INTERVAL_NS;
    if (mesh->polled_count == 0) {
        bell_sleep(mesh->bell, mesh->ticket, ns);
    } else {
        struct timespec limit = clock_timespec(ns);
        struct pollfd *kick = &mesh->polled[mesh->polled_count];
        *kick = (struct pollfd){mesh->kick, POLLIN, 0};
        ppoll(mesh->polled, mesh->polled_count + 1, &limit, NULL);
        if (kick->revents) eventfd_read(mesh->kick, &(eventfd_t){0});
    }
    mesh->backoff.waited = clock_ns() - mesh->backoff.began;
    disarm(mesh);
}

void mesh_kick(struct mesh *mesh) {
    bell_ring(mesh->bell);
    if (mesh->kick >= 0 && atomic_load(&mesh->bell->sleepers)) eventfd_write(mesh->kick, 1);
}
