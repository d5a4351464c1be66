/* A job forms in three rounds of its meeting. Ranks learn who the others are; then who shares their host
 * and where each listens; and last that all control links are up, so that no death goes unseen. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "membership/state.h"
#include "os/cpu.h"
#include "os/fd.h"

enum { LISTENER_UNIX, LISTENER_TCP, BEATS_IN_SILENCE = 8 };

static const int64_t LONGEST_HEARTBEAT_NS = NS_PER_S, RIVAL_LIMIT_NS = 500 * NS_PER_MS;

struct minutes {
    uint8_t token[KEY_BYTES]; /* makes the job's key differ from that of any other with the same secret */
    int64_t heartbeat_ns;
    int64_t all_near;
};

struct place {
    int32_t host, cores; /* a rank reports the first rank on its host; the chair numbers the hosts */
    struct address network;
};

static void fill_claim(const struct bootstrap_config *plan, struct claim *claim) {
    memset(claim, 0, sizeof *claim); /* its padding travels too */
    claim->version = plan->version;
    claim->rank = plan->rank;
    claim->size = plan->size;
    claim->near = true;
    memcpy(claim->terms, plan->terms, sizeof claim->terms);
    claim->silence_ns = plan->silence_ns;
    claim->quota = cpu_quota();
    cpu_affinity(&claim->cpus);
    claim->card.launch_rank = plan->launch_rank;
    claim->card.member.process = process_token();
    claim->card.member.pid = getpid();
    gethostname(claim->card.member.name, sizeof claim->card.member.name - 1);
}

/* Machines cloned from one snapshot may draw the same numbers, so the name also holds the rank. */
static gsync_status listen_locally(struct job *job, struct address *address) {
    address->family = FAMILY_UNIX;
    secret_random(address->bytes, sizeof address->bytes);
    memcpy(address->bytes, &job->plan.rank, sizeof job->plan.rank);
    job->lobby.listeners[LISTENER_UNIX] = socket_listen(address);
    return job->lobby.listeners[LISTENER_UNIX] >= 0 ? GSYNC_OK : FAIL_ERRNO("cannot listen on a Unix socket");
}

/* If what holds the port is a rank 0 of the same job, it hears of this one, and tells all its guests. */
static gsync_status meet_rival(struct meeting *meeting, struct claim *claim, gsync_status status) {
    struct saved_error taken;
    error_save(status, &taken);
    struct deadline deadline = deadline_in(RIVAL_LIMIT_NS);
    struct letter letter = {0};
    int fd;
    if (venue_reach(meeting->plan, &deadline, &fd, &meeting->pass) != GSYNC_OK) return error_restore(&taken);
    deadline = deadline_in(4 * RIVAL_LIMIT_NS);
    bool heard = meeting_send(fd, claim, sizeof *claim, &deadline) == GSYNC_OK &&
                 meeting_read(fd, &letter, NULL, 0, &deadline) == GSYNC_OK && letter.status != GSYNC_OK;
    fd_close(&fd);
    return heard ? (gsync_status)letter.status : error_restore(&taken);
}

static gsync_status arrive(struct meeting *meeting, struct venue *venue, struct claim *claim) {
    if (!is_chair(meeting->plan)) return meeting_attend(meeting, claim);
    gsync_status status =
        venue->listener >= 0 ? GSYNC_OK : venue_open(meeting->plan, &meeting->deadline, venue);
    if (venue->taken) return meet_rival(meeting, claim, status);
    TRY(status);
    return meeting_receive(meeting, venue, claim);
}

static gsync_status share_cards(struct job *job, struct meeting *meeting, bool *all_near) {
    struct minutes minutes = {.heartbeat_ns = LONGEST_HEARTBEAT_NS, .all_near = true};
    secret_random(minutes.token, sizeof minutes.token);
    for (int rank = 0; meeting->claims && rank < job->plan.size; rank++) {
        const struct claim *claim = &meeting->claims[rank];
        job->peers[rank] = claim->card;
        minutes.heartbeat_ns = min_ns(minutes.heartbeat_ns, claim->silence_ns / BEATS_IN_SILENCE);
        minutes.all_near &= claim->near != 0;
    }
    TRY(meeting_share(meeting, &minutes, sizeof minutes));
    meeting->deadline.spent = 0; /* all have come */
    TRY(meeting_share(meeting, job->peers, (size_t)job->plan.size * sizeof *job->peers));
    for (struct peer_info *card = job->peers; card < job->peers + job->plan.size; card++) {
        card->member.name[sizeof card->member.name - 1] = '\0';
        card->local.family = FAMILY_UNIX;
        if (card->launch_rank < 0 || card->launch_rank >= job->plan.launch_size)
            return FAIL(GSYNC_ERR_MISMATCH, "a rank was launched in a job of another size");
    }
    job->pass = secret_derive(&meeting->pass, minutes.token);
    job->heartbeat_ns = minutes.heartbeat_ns > NS_PER_MS ? minutes.heartbeat_ns : NS_PER_MS;
    *all_near = minutes.all_near;
    return GSYNC_OK;
}

/* Names and ids can be equal on two hosts; only reaching a socket shows that descriptors can be passed. */
static gsync_status find_first_on_host(const struct job *job, int32_t *first) {
    for (*first = 0; *first < job->plan.rank; ++*first) {
        bool reached;
        TRY(socket_probe(&job->peers[*first].local, &reached));
        if (reached) break;
    }
    return GSYNC_OK;
}

/* A connection of the meeting, which shows the addresses that work. */
static int meeting_fd(const struct meeting *meeting) {
    const struct bootstrap_config *plan = meeting->plan;
    return meeting->fds[is_chair(plan) ? (plan->rank + 1) % plan->size : plan->chair];
}

static gsync_status choose_on_interface(const char *name, struct address *address) {
    struct addresses own;
    TRY(address_list_interfaces(name, &own));
    int chosen = 0;
    for (int i = own.count - 1; i >= 0; i--)
        if (own.at[i].family == address->family) chosen = i;
    *address = own.at[chosen];
    return GSYNC_OK;
}

/* A rank advertises the address from which it reached the chair. On the chair's own host that may be
 * loopback, or a bridge: such ranks listen everywhere, and are dialled wherever the chair was. */
static gsync_status listen_on_network(struct job *job, const struct meeting *meeting, bool near,
                                      bool all_near, struct address *advertised) {
    struct address address = socket_local(meeting_fd(meeting));
    bool everywhere = !all_near && near && !*job->plan.interface;
    if (all_near) address = address_loopback(address_is_loopback(&address) ? address.family : FAMILY_IPV4, 0);
    else if (everywhere) address = address_any(0);
    else if (*job->plan.interface) TRY(choose_on_interface(job->plan.interface, &address));
    TRY(socket_listen_in(job->plan.ports, &address, &job->lobby.listeners[LISTENER_TCP]));
    *advertised = everywhere ? (struct address){.port = address.port} : address;
    return GSYNC_OK;
}

/* The claim of the first rank on each host collects the cores of the others. */
static gsync_status number_hosts(struct claim *claims, struct place *places, int size) {
    for (int rank = 0; rank < size; rank++) {
        int first = places[rank].host;
        if (first < 0 || first > rank)
            return FAIL_RANK(GSYNC_ERR_CORRUPT, rank, "rank %d names no host", rank);
        first = places[rank].host = places[first].host;
        cpu_mask_merge(&claims[first].cpus, &claims[rank].cpus);
        claims[first].quota = fmin(claims[first].quota, claims[rank].quota);
    }
    for (int rank = 0, hosts = 0; rank < size; rank++) {
        int first = places[rank].host;
        places[rank].cores = cpu_count(&claims[first].cpus, claims[first].quota);
        places[rank].host = first == rank ? hosts++ : places[first].host;
    }
    return GSYNC_OK;
}

static void note_places(struct job *job, const struct meeting *meeting, const struct place *places) {
    struct address peer = socket_peer(meeting_fd(meeting));
    struct address chair = is_chair(&job->plan) ? address_loopback(FAMILY_IPV4, 0) : peer;
    for (int rank = 0; rank < job->plan.size; rank++) {
        struct peer_info *card = &job->peers[rank];
        card->member.host = places[rank].host;
        card->member.cores = places[rank].cores;
        card->network = places[rank].network;
        if (card->network.family == FAMILY_NONE) card->network = address_with_port(chair, card->network.port);
        if (card->network.scope) card->network.scope = peer.scope;
        job->homes[card->launch_rank] = card->network;
    }
}

static gsync_status exchange_places(struct job *job, struct meeting *meeting, const struct place *own,
                                    struct place *places) {
    TRY(meeting_gather(meeting, own, sizeof *own, places));
    if (meeting->claims) TRY(number_hosts(meeting->claims, places, job->plan.size));
    TRY(meeting_share(meeting, places, (size_t)job->plan.size * sizeof *places));
    note_places(job, meeting, places);
    return GSYNC_OK;
}

static gsync_status share_places(struct job *job, struct meeting *meeting, bool near, bool all_near) {
    struct place own = {0};
    TRY(find_first_on_host(job, &own.host));
    TRY(listen_on_network(job, meeting, near, all_near, &own.network));
    struct place *places = calloc((size_t)job->plan.size, sizeof *places);
    gsync_status status = places ? exchange_places(job, meeting, &own, places) : FAIL_MEMORY("the job");
    free(places);
    return status;
}

/* Links get half the time, so that a blocked port is reported as such before the chair loses patience. */
static gsync_status link_up(struct job *job, struct meeting *meeting) {
    struct deadline deadline = deadline_in(job->plan.timeout_ns / 2);
    deadline.cancel = meeting->deadline.cancel;
    TRY(sentry_start(job));
    for (bool linked = false; !linked;) {
        TRY(meeting_check(meeting));
        TRY(sentry_await_links(job, &deadline, &linked));
    }
    TRY(meeting_gather(meeting, NULL, 0, NULL));
    return meeting_share(meeting, NULL, 0);
}

static gsync_status hold_meeting(struct job *job, struct meeting *meeting, struct venue *venue,
                                 struct claim *claim) {
    bool all_near;
    TRY(arrive(meeting, venue, claim));
    TRY(share_cards(job, meeting, &all_near));
    TRY(share_places(job, meeting, claim->near, all_near));
    return link_up(job, meeting);
}

static gsync_status meet(struct job *job, struct venue *venue, const _Atomic gsync_status *cancel) {
    struct claim claim;
    fill_claim(&job->plan, &claim);
    job->peers[job->plan.rank] = claim.card;
    job->peers[job->plan.rank].member.cores = cpu_count(&claim.cpus, claim.quota);
    if (job->plan.size == 1) return GSYNC_OK;
    TRY(listen_locally(job, &claim.card.local));
    for (int64_t spent = 0;;) {
        struct meeting meeting;
        gsync_status status = meeting_open(&job->plan, cancel, &meeting);
        meeting.deadline.spent = spent;
        if (status == GSYNC_OK) status = hold_meeting(job, &meeting, venue, &claim);
        status = meeting_close(&meeting, status);
        /* A chair that was itself restarted leaves its meeting when the running job finds it. */
        if (!meeting.adjourned || !job->plan.may_rejoin || job->heartbeat_ns) return status;
        spent = meeting.deadline.spent;
    }
}

gsync_status job_form(const struct bootstrap_config *plan, struct venue *venue,
                      const _Atomic gsync_status *cancel, struct job **job) {
    struct venue unopened = {.listener = -1};
    struct job *formed = NULL;
    if (!venue) venue = &unopened;
    gsync_status status = job_allocate(plan, &formed);
    if (status == GSYNC_OK) status = meet(formed, venue, cancel);
    venue_close(venue);
    if (status != GSYNC_OK) {
        job_release(formed);
        return status;
    }
    char where[ADDRESS_TEXT_MAX];
    if (plan->size > 1)
        log_line(LOG_INFO, "rank %d of %d is on host %d, at %s", plan->rank, plan->size,
                 formed->peers[plan->rank].member.host,
                 address_format(&formed->peers[plan->rank].network, where));
    *job = formed;
    return GSYNC_OK;
}
