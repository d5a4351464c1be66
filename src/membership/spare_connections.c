#include "membership/spare_connections.h"

#include "membership/state.h"
#include "net/stream.h"
#include "os/fd.h"

static const int64_t RETRY_NS = 2 * NS_PER_S;

/* An accepted spare cannot be closed when descriptors run out, since its claim may be on the way. So the
 * spares may take only a small part of those that are free. */
bool spares_are_affordable(void) { return fd_has_room(4 * ACCEPTED_SPARES_MAX); }

static bool keeps_spares(const struct job *job) {
    return job->network_round_trip_ns >= LONG_ROUND_TRIP_NS && job->config.size <= SPARE_JOB_SIZE_MAX &&
           job->peers[job->config.rank].affords_spares;
}

static void close_dialled(struct dialled_spare *spare) {
    if (spare->state != SPARE_READY) return;
    fd_close(&spare->fd);
    spare->state = SPARE_MISSING;
}

/* The request's channel is the spare's place, which tells the dials to one member apart. */
void spares_replenish(struct job *job) {
    for (int member = 0; keeps_spares(job) && member < job->config.size; member++) {
        const struct peer_liveness *peer = &job->machine.peers[member];
        if (peer->local || !job->peers[member].affords_spares) continue;
        for (uint32_t place = 0; place < SPARES_PER_MEMBER; place++) {
            struct dialled_spare *spare = &job->spares.dialled[member][place];
            if (peer->state != PEER_ALIVE) close_dialled(spare);
            if (peer->state != PEER_ALIVE || spare->state != SPARE_MISSING) continue;
            if (job->machine.clock < spare->retry_at || job->acceptor.dials == ACCEPTOR_DIALS_MAX) continue;
            spare->state = SPARE_DIALLING;
            acceptor_dial(
                &job->acceptor, job_address(job, member, ROUTE_TCP),
                (struct connect_request){CONNECT_SPARE, job->config.rank, member, .channel = place});
        }
    }
}

bool spares_have_room(const struct job *job) {
    return !job->leaving && job->spares.accepted_count < ACCEPTED_SPARES_MAX;
}

void spares_finish_handshake(struct job *job, struct handshake *handshake) {
    struct spare_connections *spares = &job->spares;
    const struct connect_request *request = &handshake->hello.request;
    if (handshake->result != HANDSHAKE_ADMITTED) {
        if (!handshake->dialled) return;
        spares->dialled[request->to][request->channel] =
            (struct dialled_spare){SPARE_MISSING, .retry_at = job->machine.clock + RETRY_NS};
        return;
    }
    data_connection_prepare(job, handshake->dialled ? request->to : request->from, handshake->fd);
    if (handshake->dialled)
        spares->dialled[request->to][request->channel] =
            (struct dialled_spare){SPARE_READY, .fd = handshake->fd};
    else
        spares->accepted[spares->accepted_count++] =
            (struct accepted_spare){handshake->fd, .from = request->from};
    handshake->fd = -1;
}

size_t spares_poll_fds(const struct job *job, struct pollfd *fds) {
    for (int i = 0; i < job->spares.accepted_count; i++)
        fds[i] = (struct pollfd){job->spares.accepted[i].fd, POLLIN, 0};
    return (size_t)job->spares.accepted_count;
}

/* Returns whether the spare has been claimed or has ended. A claim that is not wanted is declined by closing.
 */
static bool read_claim(struct job *job, struct accepted_spare *spare) {
    const struct connect_request *claim = &spare->claim;
    ssize_t got = stream_receive(spare->fd, (char *)&spare->claim + spare->got, sizeof *claim - spare->got);
    if (got <= 0) return got == 0 || !stream_would_block();
    if ((spare->got += (size_t)got) < sizeof *claim) return false;
    if (claim->from == spare->from && accept_queue_wants(job, claim))
        accept_queue_add(job, claim, &spare->fd);
    return true;
}

void spares_read_claims(struct job *job, const struct pollfd *fds) {
    struct spare_connections *spares = &job->spares;
    for (int i = spares->accepted_count - 1; i >= 0; i--) {
        if (!fds[i].revents || !read_claim(job, &spares->accepted[i])) continue;
        fd_close(&spares->accepted[i].fd);
        spares->accepted[i] = spares->accepted[--spares->accepted_count];
    }
}

/* The other end sends nothing on a spare, so anything but silence means that it has ended. */
static bool send_claim(int fd, const struct connect_request *request) {
    char byte;
    return stream_peek(fd, &byte, 1) < 0 && stream_would_block() &&
           stream_send(fd, request, sizeof *request) == sizeof *request;
}

int spares_claim(struct job *job, const struct connect_request *request) {
    for (int place = 0; keeps_spares(job) && place < SPARES_PER_MEMBER; place++) {
        struct dialled_spare *spare = &job->spares.dialled[request->to][place];
        if (spare->state != SPARE_READY) continue;
        spare->state = SPARE_MISSING;
        job_wake(job);
        if (send_claim(spare->fd, request)) return spare->fd;
        fd_close(&spare->fd);
    }
    return -1;
}

static void close_all_dialled(struct job *job) {
    for (int member = 0; member < SPARE_JOB_SIZE_MAX; member++)
        for (int place = 0; place < SPARES_PER_MEMBER; place++)
            close_dialled(&job->spares.dialled[member][place]);
}

void spares_renew(struct job *job) {
    if (!keeps_spares(job)) return;
    close_all_dialled(job);
    job_wake(job);
}

void spares_close(struct job *job) {
    close_all_dialled(job);
    while (job->spares.accepted_count) fd_close(&job->spares.accepted[--job->spares.accepted_count].fd);
}
