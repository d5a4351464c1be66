/* Job initialization. Once all ranks have joined the rendezvous, they run three rounds over it:
 *
 *   1. The root broadcasts the join reply and every rank's peer info. The job's key is derived from the
 *      reply's token.
 *   2. Each rank finds the first rank on its host, by probing the Unix sockets of the lower ranks, and opens
 *      its TCP listener. The root gathers the results, numbers the hosts, and broadcasts every rank's
 *      location.
 *   3. Each rank starts its job thread and waits for its control connections, and all pass a barrier. So once
 *      job_form returns on any rank, the failure detector covers every rank.
 *
 * For n ranks, the root sends O(n) bytes to each, and so O(n^2) in all. A rank makes up to n local probes. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "bootstrap/nat.h"
#include "membership/state.h"
#include "os/cpu.h"
#include "os/fd.h"
#include "os/tcp.h"

enum { LISTENER_UNIX, LISTENER_TCP };

static const int64_t LONGEST_HEARTBEAT_NS = NS_PER_S, OTHER_ROOT_LIMIT_NS = 500 * NS_PER_MS;

struct join_reply {
    uint8_t token[KEY_BYTES]; /* makes the key differ from any other job's with the same secret */
    int64_t heartbeat_ns;
    int64_t round_trip_ns;         /* the longest between the root and a peer */
    int64_t network_round_trip_ns; /* the same, without the time that processes took */
    int64_t one_host;
    struct size_limits sizes;
};

struct rank_location {
    int32_t host, cores; /* a rank sends the first rank on its host, and the root numbers the hosts */
    struct address network, advertised; /* for ranks of its own host, and for the others if it is set */
};

static void fill_request(const struct bootstrap_config *config, struct join_request *request) {
    memset(request, 0, sizeof *request); /* the padding is sent too */
    request->version = config->version;
    request->rank = config->rank;
    request->size = config->size;
    request->on_root_host = true;
    memcpy(request->settings, config->settings, sizeof request->settings);
    request->silence_ns = config->silence_ns;
    request->quota = cpu_quota();
    cpu_affinity(&request->cpus);
    request->info.launch_rank = config->launch_rank;
    request->info.ports = config->ports;
    request->info.advertises = config->advertised.family != FAMILY_NONE;
    request->info.affords_spares = spares_are_affordable();
    request->info.member.process = process_token();
    request->info.member.pid = getpid();
    gethostname(request->info.member.name, sizeof request->info.member.name - 1);
}

/* Machines that were cloned from one snapshot may draw the same random numbers, so the socket's name also
 * holds the rank. */
static gsync_status listen_locally(struct job *job, struct address *address) {
    address->family = FAMILY_UNIX;
    secret_random(address->bytes, sizeof address->bytes);
    memcpy(address->bytes, &job->config.rank, sizeof job->config.rank);
    job->acceptor.listeners[LISTENER_UNIX] = socket_listen(address);
    return job->acceptor.listeners[LISTENER_UNIX] >= 0 ? GSYNC_OK
                                                       : FAIL_ERRNO("cannot listen on a Unix socket");
}

/* The root's port is taken. If another rank 0 of the same job holds it, we send that one our request, so that
 * it reports the duplicate to all its peers and to us. */
static gsync_status report_duplicate_root(struct rendezvous *rdzv, struct join_request *request,
                                          gsync_status status) {
    struct saved_error taken;
    error_save(status, &taken);
    struct deadline deadline = deadline_in(OTHER_ROOT_LIMIT_NS);
    struct rendezvous_header header = {0};
    struct handshake other;
    if (endpoint_connect(rdzv->config, &deadline, &other) != GSYNC_OK) return error_restore(&taken);
    deadline = deadline_in(4 * OTHER_ROOT_LIMIT_NS);
    bool replied = rendezvous_send(other.fd, request, sizeof *request, &deadline) == GSYNC_OK &&
                   rendezvous_read(other.fd, &header, NULL, 0, &deadline) == GSYNC_OK &&
                   header.status != GSYNC_OK;
    fd_close(&other.fd);
    return replied ? (gsync_status)header.status : error_restore(&taken);
}

static gsync_status connect_ranks(struct rendezvous *rdzv, struct rendezvous_endpoint *endpoint,
                                  struct join_request *request) {
    if (!is_root(rdzv->config)) return rendezvous_join(rdzv, request);
    gsync_status status =
        endpoint->listener >= 0 ? GSYNC_OK : endpoint_open(rdzv->config, &rdzv->deadline, endpoint);
    if (endpoint->taken) return report_duplicate_root(rdzv, request, status);
    TRY(status);
    return rendezvous_serve(rdzv, endpoint, request);
}

static gsync_status share_peer_info(struct job *job, struct rendezvous *rdzv, bool *one_host) {
    struct join_reply reply = {.heartbeat_ns = LONGEST_HEARTBEAT_NS,
                               .round_trip_ns = rdzv->round_trip_ns,
                               .one_host = true,
                               .sizes = job->config.sizes};
    secret_random(reply.token, sizeof reply.token);
    if (rdzv->requests) nat_detect(rdzv);
    for (int rank = 0; rdzv->requests && rank < job->config.size; rank++) {
        const struct join_request *request = &rdzv->requests[rank];
        job->peers[rank] = request->info;
        reply.heartbeat_ns = min_ns(reply.heartbeat_ns, request->silence_ns / HEARTBEATS_PER_LIMIT);
        reply.one_host &= request->on_root_host != 0;
        reply.network_round_trip_ns =
            max_ns(reply.network_round_trip_ns, tcp_least_round_trip_ns(rdzv->fds[rank]));
    }
    TRY(rendezvous_broadcast(rdzv, &reply, sizeof reply));
    rdzv->deadline.spent = 0; /* all have joined, so the time limit starts again */
    TRY(rendezvous_broadcast(rdzv, job->peers, (size_t)job->config.size * sizeof *job->peers));
    for (struct peer_info *info = job->peers; info < job->peers + job->config.size; info++) {
        info->member.name[sizeof info->member.name - 1] = '\0';
        info->local.family = FAMILY_UNIX;
        if (info->launch_rank < 0 || (info->launch_rank >= job->config.launch_size && !reply.sizes.most))
            return FAIL(GSYNC_ERR_MISMATCH, "a rank was launched in a job of another size");
        if (info->launch_rank == 0) job->config.master_ports = info->ports;
    }
    job->key = secret_derive(&rdzv->key, reply.token);
    job->heartbeat_ns = reply.heartbeat_ns > NS_PER_MS ? reply.heartbeat_ns : NS_PER_MS;
    job->rejoin.round_trip_ns = reply.round_trip_ns;
    job->network_round_trip_ns = reply.network_round_trip_ns;
    job->rejoin.sizes = reply.sizes;
    *one_host = reply.one_host;
    return GSYNC_OK;
}

/* Host names and machine ids can be equal on two hosts. Only reaching a rank's Unix socket shows that
 * descriptors can be passed to it. */
static gsync_status find_first_on_host(const struct job *job, int32_t *first) {
    for (*first = 0; *first < job->config.rank; ++*first) {
        bool reached;
        TRY(socket_probe(&job->peers[*first].local, &reached));
        if (reached) break;
    }
    return GSYNC_OK;
}

/* Returns one connection of the rendezvous. Its two addresses are known to work. */
static int rendezvous_fd(const struct rendezvous *rdzv) {
    const struct bootstrap_config *config = rdzv->config;
    return rdzv->fds[is_root(config) ? (config->rank + 1) % config->size : config->root];
}

static gsync_status choose_on_interface(const char *name, struct address *address) {
    struct address_list own;
    TRY(address_list_interfaces(name, &own));
    int chosen = 0;
    for (int i = own.count - 1; i >= 0; i--)
        if (own.at[i].family == address->family) chosen = i;
    *address = own.at[chosen];
    return GSYNC_OK;
}

/* A rank advertises the address from which it reached the root. On the root's own host that may be loopback
 * or a bridge, which other hosts cannot reach. Such a rank listens on all interfaces and advertises only a
 * port, with FAMILY_NONE, and each peer dials it at the address where that peer reached the root. A rank with
 * GRADSYNC_ADVERTISE listens on all interfaces too, since we do not know where its ports are forwarded to. */
static gsync_status listen_on_network(struct job *job, const struct rendezvous *rdzv, bool on_root_host,
                                      bool one_host, struct rank_location *own) {
    const struct bootstrap_config *config = &job->config;
    struct address address = socket_local(rendezvous_fd(rdzv));
    bool advertises = !one_host && config->advertised.family != FAMILY_NONE;
    bool everywhere = !one_host && (on_root_host || advertises) && !*config->interface;
    if (one_host) address = address_loopback(address_is_loopback(&address) ? address.family : FAMILY_IPV4, 0);
    else if (everywhere) address = address_any(0);
    else if (*config->interface) TRY(choose_on_interface(config->interface, &address));
    TRY(socket_listen_in(config->ports, &address, &job->acceptor.listeners[LISTENER_TCP]));
    if (advertises) own->advertised = address_with_port(config->advertised, address.port);
    own->network = !everywhere  ? address
                   : advertises ? address_loopback(FAMILY_IPV4, address.port)
                                : (struct address){.port = address.port};
    return GSYNC_OK;
}

/* Numbers the hosts, and counts their cores. The request of the first rank on each host accumulates the CPU
 * masks and quotas of the others. */
static gsync_status number_hosts(struct join_request *requests, struct rank_location *locations, int size) {
    for (int rank = 0; rank < size; rank++) {
        int first = locations[rank].host;
        if (first < 0 || first > rank)
            return FAIL_RANK(GSYNC_ERR_CORRUPT, rank, "rank %d names no host", rank);
        first = locations[rank].host = locations[first].host;
        cpu_mask_merge(&requests[first].cpus, &requests[rank].cpus);
        requests[first].quota = fmin(requests[first].quota, requests[rank].quota);
    }
    for (int rank = 0, hosts = 0; rank < size; rank++) {
        int first = locations[rank].host;
        locations[rank].cores = cpu_count(&requests[first].cpus, requests[first].quota);
        locations[rank].host = first == rank ? hosts++ : locations[first].host;
    }
    return GSYNC_OK;
}

static void store_locations(struct job *job, const struct rendezvous *rdzv,
                            const struct rank_location *locations) {
    struct address peer = socket_peer(rendezvous_fd(rdzv));
    struct address root = is_root(&job->config) ? address_loopback(FAMILY_IPV4, 0) : peer;
    for (int rank = 0; rank < job->config.size; rank++) {
        struct peer_info *info = &job->peers[rank];
        info->member.host = locations[rank].host;
        info->member.cores = locations[rank].cores;
        bool elsewhere = locations[rank].host != locations[job->config.rank].host;
        info->network = elsewhere && locations[rank].advertised.family != FAMILY_NONE
                            ? locations[rank].advertised
                            : locations[rank].network;
        if (info->network.family == FAMILY_NONE) info->network = address_with_port(root, info->network.port);
        if (info->network.scope) info->network.scope = peer.scope;
        if (info->launch_rank < job->config.launch_size)
            job->rejoin.contacts[info->launch_rank] = job_contact(job, rank);
    }
}

static gsync_status exchange_locations(struct job *job, struct rendezvous *rdzv,
                                       const struct rank_location *own, struct rank_location *locations) {
    TRY(rendezvous_gather(rdzv, own, sizeof *own, locations));
    if (rdzv->requests) TRY(number_hosts(rdzv->requests, locations, job->config.size));
    TRY(rendezvous_broadcast(rdzv, locations, (size_t)job->config.size * sizeof *locations));
    store_locations(job, rdzv, locations);
    return GSYNC_OK;
}

static gsync_status share_locations(struct job *job, struct rendezvous *rdzv, bool on_root_host,
                                    bool one_host) {
    struct rank_location own = {0};
    TRY(find_first_on_host(job, &own.host));
    TRY(listen_on_network(job, rdzv, on_root_host, one_host, &own));
    struct rank_location *locations = calloc((size_t)job->config.size, sizeof *locations);
    gsync_status status = locations ? exchange_locations(job, rdzv, &own, locations) : FAIL_MEMORY("the job");
    free(locations);
    return status;
}

/* The overlay gets half of the timeout, so that a blocked port is reported as such before the root times
 * out. */
static gsync_status connect_overlay(struct job *job, struct rendezvous *rdzv) {
    struct deadline deadline = deadline_in(job->config.timeout_ns / 2);
    deadline.cancel = rdzv->deadline.cancel;
    TRY(detector_start(job));
    for (bool connected = false; !connected;) {
        TRY(rendezvous_check(rdzv));
        TRY(detector_await_overlay(job, &deadline, &connected));
    }
    TRY(rendezvous_gather(rdzv, NULL, 0, NULL));
    return rendezvous_broadcast(rdzv, NULL, 0);
}

static gsync_status run_rounds(struct job *job, struct rendezvous *rdzv, struct rendezvous_endpoint *endpoint,
                               struct join_request *request) {
    bool one_host;
    TRY(connect_ranks(rdzv, endpoint, request));
    TRY(share_peer_info(job, rdzv, &one_host));
    TRY(share_locations(job, rdzv, request->on_root_host, one_host));
    return connect_overlay(job, rdzv);
}

static gsync_status run_rendezvous(struct job *job, struct rendezvous_endpoint *endpoint,
                                   const _Atomic gsync_status *cancel) {
    struct join_request request;
    fill_request(&job->config, &request);
    job->peers[job->config.rank] = request.info;
    job->peers[job->config.rank].member.cores = cpu_count(&request.cpus, request.quota);
    if (job->config.size == 1) return GSYNC_OK;
    TRY(listen_locally(job, &request.info.local));
    for (int64_t spent = 0;;) {
        struct rendezvous rdzv;
        gsync_status status = rendezvous_open(&job->config, cancel, &rdzv);
        rdzv.deadline.spent = spent;
        if (status == GSYNC_OK) status = run_rounds(job, &rdzv, endpoint, &request);
        status = rendezvous_close(&rdzv, status);
        /* A root that is itself a restarted rank abandons its rendezvous when the running job invites it, and
         * so does one that starts without some ranks. Its peers then try again, unless the join reply, which
         * sets heartbeat_ns, had already come. */
        if (!rdzv.root_lost || !job->config.may_rejoin || job->heartbeat_ns) return status;
        spent = rdzv.deadline.spent;
    }
}

gsync_status job_form(const struct bootstrap_config *config, struct rendezvous_endpoint *endpoint,
                      const _Atomic gsync_status *cancel, struct job **job) {
    struct rendezvous_endpoint unopened = {.listener = -1};
    struct job *formed = NULL;
    if (!endpoint) endpoint = &unopened;
    gsync_status status = job_allocate(config, &formed);
    if (status == GSYNC_OK) status = run_rendezvous(formed, endpoint, cancel);
    endpoint_close(endpoint);
    if (status != GSYNC_OK) {
        job_release(formed);
        return status;
    }
    char where[ADDRESS_TEXT_MAX];
    const struct peer_info *own = &formed->peers[config->rank];
    struct address address =
        own->advertises ? address_with_port(config->advertised, own->network.port) : own->network;
    if (config->size > 1)
        log_line(LOG_INFO, "rank %d of %d is on host %d, at %s", config->rank, config->size, own->member.host,
                 address_format(&address, where));
    *job = formed;
    return GSYNC_OK;
}
