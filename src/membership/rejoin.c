/* Rejoining: a job that has shrunk takes restarted ranks back, by forming a new job with them.
 *
 *   1. A restarted rank cannot know whether its job is starting or running. So it attempts the ordinary
 *      rendezvous, and runs a rejoin listener beside it (job_join).
 *   2. Between two training steps, the survivors' rank 0 asks its own rejoin listener which missing ranks it
 *      has reached (job_find_restarted).
 *   3. It opens a rendezvous endpoint, and sends each of them an invitation, which cancels their ordinary
 *      rendezvous (job_invite). It broadcasts the same facts to the survivors.
 *   4. All form a new job, with that rank as the root and ranks in the order of launch ranks (job_grow).
 *   5. The survivors confirm in the old group that all have the new one, and move to it (group/recovery.c).
 *
 * While a rank is missing, each step costs a broadcast of one byte. An admission costs the forming of a job
 * and a group. */
#include <stdlib.h>

#include "base/log.h"
#include "membership/rejoin_listener.h"
#include "membership/state.h"
#include "net/stream.h"
#include "os/fd.h"

/* Every invited rank is known to be waiting, so the limit is short: one that does not come must not hold up
 * the training for long. */
static const int64_t RENDEZVOUS_LIMIT_NS = 5 * NS_PER_S, LIMIT_PER_RANK_NS = 20 * NS_PER_MS;

/* On the wire, the last known address of each launch rank follows this. */
struct rejoin_invitation {
    int32_t rank, size, root, port;
    uint8_t token[KEY_BYTES];
};

struct training_state *job_training_state(struct job *job) {
    return &job->rejoin.progress;
}

int job_launch_size(const struct job *job) { return job->config.launch_size; }

int health_launch_rank(const struct health *health, int rank) {
    return health->job->peers[health->members[rank]].launch_rank;
}

/* `address` is that of the root's host. */
static gsync_status form_new_job(const struct bootstrap_config *launched,
                                 const struct rejoin_invitation *invitation, struct address address,
                                 struct rendezvous_endpoint *endpoint, const _Atomic gsync_status *cancel,
                                 struct job **job) {
    struct bootstrap_config config = *launched;
    config.method = VIA_INVITATION;
    config.may_rejoin = false;
    config.rank = invitation->rank;
    config.size = invitation->size;
    config.root = invitation->root;
    config.timeout_ns = RENDEZVOUS_LIMIT_NS + config.size * LIMIT_PER_RANK_NS;
    memcpy(config.unique_id.token, invitation->token, KEY_BYTES);
    if (address_is_loopback(&address)) address = address_loopback(FAMILY_IPV4, 0);
    config.unique_id.addresses = (struct address_list){1, {address_with_port(address, invitation->port)}};
    return job_form(&config, endpoint, cancel, job);
}

/* Keeps the last known address of each launch rank that is still missing, so that it can be probed there. */
static void inherit_addresses(struct job *job, const struct address *addresses) {
    for (int launch_rank = 0; launch_rank < job->config.launch_size; launch_rank++)
        if (job->rejoin.addresses[launch_rank].family == FAMILY_NONE)
            job->rejoin.addresses[launch_rank] = addresses[launch_rank];
}

static gsync_status accept_invitation(const struct bootstrap_config *config, int fd,
                                      struct address *addresses, struct job **job) {
    struct rejoin_invitation invitation;
    struct deadline deadline = deadline_in(RENDEZVOUS_LIMIT_NS);
    TRY(stream_read(fd, &invitation, sizeof invitation, &deadline));
    TRY(stream_read(fd, addresses, (size_t)config->launch_size * sizeof *addresses, &deadline));
    if (invitation.size > config->launch_size || invitation.rank < 0 || invitation.rank >= invitation.size ||
        invitation.root < 0 || invitation.root >= invitation.size || invitation.root == invitation.rank)
        return FAIL(GSYNC_ERR_MISMATCH, "the running job sent an invitation that makes no sense");
    struct address root = socket_peer(fd);
    for (int launch_rank = 0; launch_rank < config->launch_size; launch_rank++)
        if (address_is_loopback(&addresses[launch_rank])) addresses[launch_rank] = root;
    TRY(form_new_job(config, &invitation, root, NULL, NULL, job));
    inherit_addresses(*job, addresses);
    atomic_store(&(*job)->rejoin.progress.replica, REPLICA_MISSING);
    return GSYNC_OK;
}

/* Runs the ordinary rendezvous until it ends, or until an invitation cancels it. */
static gsync_status start_or_rejoin(const struct bootstrap_config *config, bool *was_invited,
                                    struct job **job) {
    _Atomic gsync_status invited = GSYNC_OK;
    struct rejoin_listener *rejoin;
    TRY(rejoin_listener_open(config, NULL, &invited, &rejoin));
    gsync_status status = job_form(config, NULL, &invited, job);
    *was_invited = status != GSYNC_OK && atomic_load(&invited) != GSYNC_OK;
    int fd = *was_invited ? rejoin_listener_take(rejoin, 0) : -1;
    rejoin_listener_close(rejoin);
    if (!*was_invited) return status;
    struct address *addresses = malloc((size_t)config->launch_size * sizeof *addresses);
    status = addresses ? accept_invitation(config, fd, addresses, job) : FAIL_MEMORY("rejoining");
    free(addresses);
    fd_close(&fd);
    return status;
}

gsync_status job_join(const gsync_group_config *config, struct job **job) {
    struct bootstrap_config bootstrap;
    TRY(bootstrap_read(config, &bootstrap));
    if (bootstrap.size == 1) return job_form(&bootstrap, NULL, NULL, job);
    bootstrap.may_rejoin = true;
    for (int64_t end = clock_ns() + bootstrap.timeout_ns;;) {
        bool was_invited = false;
        gsync_status status = start_or_rejoin(&bootstrap, &was_invited, job);
        if (status == GSYNC_ERR_TIMEOUT && !was_invited)
            return FAIL_RANK(status, gsync_last_error_rank(), "%s; and no running job has admitted this rank",
                             gsync_last_error());
        bool transient = status == GSYNC_ERR_PEER || status == GSYNC_ERR_TIMEOUT;
        if (!was_invited || !transient || clock_ns() >= end) return status;
        log_line(LOG_INFO, "rank %d waits to be invited again: %s", bootstrap.launch_rank,
                 gsync_last_error());
    }
}

gsync_status job_find_restarted(struct health *health, uint8_t *waiting, bool *any) {
    struct job *job = health->job;
    if (!job->rejoin.listener)
        TRY(rejoin_listener_open(&job->config, job->rejoin.addresses, NULL, &job->rejoin.listener));
    memset(waiting, true, (size_t)job->config.launch_size);
    for (int rank = 0; rank < health->size; rank++) waiting[health_launch_rank(health, rank)] = false;
    *any = rejoin_listener_find(job->rejoin.listener, waiting);
    return GSYNC_OK;
}

/* Counts the members of the new job below `launch_rank`, which gives that one's rank in the new job. */
static int count_below(const struct health *health, const uint8_t *waiting, int launch_rank) {
    int count = 0;
    for (int rank = 0; rank < health->size; rank++) count += health_launch_rank(health, rank) < launch_rank;
    for (int other = 0; other < launch_rank; other++) count += waiting[other] != 0;
    return count;
}

static struct rejoin_invitation make_invitation(const struct health *health, const uint8_t *waiting,
                                                const struct unique_id *unique_id, int launch_rank) {
    struct rejoin_invitation invitation = {
        count_below(health, waiting, launch_rank), count_below(health, waiting, job_launch_size(health->job)),
        count_below(health, waiting, health_launch_rank(health, 0)), .port = unique_id->addresses.at[0].port};
    memcpy(invitation.token, unique_id->token, KEY_BYTES);
    return invitation;
}

gsync_status job_invite(struct health *health, const uint8_t *waiting, struct unique_id *unique_id) {
    struct job *job = health->job;
    TRY(endpoint_open_with_id(&job->config, &job->rejoin.endpoint, unique_id));
    for (int launch_rank = 0; launch_rank < job->config.launch_size; launch_rank++) {
        if (!waiting[launch_rank]) continue;
        struct rejoin_invitation invitation = make_invitation(health, waiting, unique_id, launch_rank);
        struct deadline deadline = deadline_in(NS_PER_S);
        int fd = rejoin_listener_lend(job->rejoin.listener, launch_rank);
        TRY(stream_write(fd, &invitation, sizeof invitation, &deadline));
        TRY(stream_write(fd, job->rejoin.addresses,
                         (size_t)job->config.launch_size * sizeof *job->rejoin.addresses, &deadline));
    }
    return GSYNC_OK;
}

gsync_status job_grow(struct health *health, const uint8_t *waiting, const struct unique_id *unique_id,
                      struct job **job) {
    struct job *old = health->job;
    struct rejoin_invitation invitation =
        make_invitation(health, waiting, unique_id, old->config.launch_rank);
    TRY(form_new_job(&old->config, &invitation, *job_address(old, health->members[0], ROUTE_TCP),
                     health->rank == 0 ? &old->rejoin.endpoint : NULL, &health->status, job));
    inherit_addresses(*job, old->rejoin.addresses);
    atomic_store(&(*job)->rejoin.progress.replica, REPLICA_CURRENT);
    atomic_store(&(*job)->rejoin.progress.reached, atomic_load(&old->rejoin.progress.reached));
    return GSYNC_OK;
}

void job_stop_finding(struct job *job) {
    rejoin_listener_close(job->rejoin.listener);
    job->rejoin.listener = NULL;
    endpoint_close(&job->rejoin.endpoint);
}

gsync_status rejoin_state_init(struct job *job) {
    job->rejoin.endpoint.listener = -1;
    job->rejoin.addresses = calloc((size_t)job->config.launch_size, sizeof *job->rejoin.addresses);
    return job->rejoin.addresses ? GSYNC_OK : FAIL_MEMORY("the job");
}

void rejoin_state_free(struct job *job) {
    job_stop_finding(job);
    free(job->rejoin.addresses);
}
