#include "transport/tcp/socket_set.h"

#include <errno.h>
#include <poll.h>

#include "base/clock.h"
#include "base/thread.h"
#include "base/types.h"
#include "net/stream.h"
#include "os/fd.h"
#include "os/interface.h"
#include "os/tcp.h"

/* One connection carries about 10 Gbit/s, because one core handles its packets and clouds cap each flow. */
enum { CONNECTION_MEGABITS = 10000, DESCRIPTORS_MAX = 256 };

/* Numbers a connection for job_dial. The numbers below TCP_CONNECTIONS_MAX are left for shared memory's
 * setup. */
static uint32_t dial_channel(const struct link_request *request, int index) {
    return (request->channel + 1) * TCP_CONNECTIONS_MAX + index;
}

/* More connections than the network needs only compete with each other. So this chooses as many as it takes
 * this host's ranks together to fill the interface, but so few that an all-to-all stays within the usual
 * limit on descriptors. */
static int choose_connections(const struct transport_context *context, int peer, int socket) {
    const struct topology *topology = &context->topology;
    int host = topology->host[context->rank];
    if (context->config.connections) return context->config.connections;
    if (topology->host[peer] == host) return 1;
    size_t wanted = divide_up(interface_megabits(socket),
                              (size_t)CONNECTION_MEGABITS * topology_host_size(topology, host));
    return (int)max_size(1, min_size(wanted, min_size(TCP_CONNECTIONS_MAX, DESCRIPTORS_MAX / context->size)));
}

/* The first byte on the first connection tells the peer how many there are. */
static gsync_status dial_sockets(const struct transport_context *context, const struct link_request *request,
                                 struct socket_set *set) {
    TRY(job_dial(context->health, request->peer, ROUTE_TCP, dial_channel(request, 0), &set->sockets[0]));
    set->count = (uint8_t)choose_connections(context, request->peer, set->sockets[0]);
    if (stream_send(set->sockets[0], &set->count, 1) != 1)
        return health_broken(context->health, request->call, request->peer, errno);
    for (int i = 1; i < set->count; i++)
        TRY(job_dial(context->health, request->peer, ROUTE_TCP, dial_channel(request, i), &set->sockets[i]));
    return GSYNC_OK;
}

/* Once the peer has begun to dial, it needs nothing from this rank to finish, so waiting for the rest is
 * safe. */
static gsync_status accept_sockets(struct health *health, const struct link_request *request,
                                   struct socket_set *set) {
    struct watchdog watchdog = {0};
    int peer = request->peer, *sockets = set->sockets;
    if ((sockets[0] = job_take(health, dial_channel(request, 0), 0, &peer)) < 0) return GSYNC_OK;
    while (poll(&(struct pollfd){sockets[0], POLLIN, 0}, 1, CHECK_INTERVAL_NS / NS_PER_MS) != 1)
        TRY(watchdog_check(health, request->call, peer, &watchdog));
    ssize_t got = stream_receive(sockets[0], &set->count, 1);
    if (got != 1) return health_broken(health, request->call, peer, got == 0 ? 0 : errno);
    if (set->count < 1 || set->count > TCP_CONNECTIONS_MAX)
        return transport_fail_corrupt(health, request->call, peer);
    for (int i = 1; i < set->count; i++)
        while ((sockets[i] = job_take(health, dial_channel(request, i), CHECK_INTERVAL_NS, &peer)) < 0)
            TRY(watchdog_check(health, request->call, peer, &watchdog));
    return GSYNC_OK;
}

/* On a long link, the usual send buffer of 4 MiB may be in flight all at once. That limits the rate. It also
 * makes every non-blocking send look like a pause to BBR, which then never leaves its startup phase and loses
 * a fifth of its packets. */
gsync_status socket_set_open(const struct transport_context *context, const struct link_request *request,
                             bool dials, struct socket_set *set) {
    set->count = 0;
    memset(set->sockets, -1, sizeof set->sockets);
    TRY(dials ? dial_sockets(context, request, set) : accept_sockets(context->health, request, set));
    for (int i = 0; i < set->count; i++)
        if (tcp_least_round_trip_ns(set->sockets[i]) >= LONG_ROUND_TRIP_NS)
            tcp_enlarge_send_buffer(set->sockets[i]);
    return GSYNC_OK;
}

void socket_set_close(struct socket_set *set) {
    for (int i = 0; i < TCP_CONNECTIONS_MAX; i++) fd_close(&set->sockets[i]);
}
