/* Restarted ranks come back: the first survivor chairs the meeting of a new job, to which it invites them. */
#include <stdlib.h>

#include "base/log.h"
#include "membership/rejoin_listener.h"
#include "membership/state.h"
#include "net/stream.h"
#include "os/fd.h"

/* Everybody invited is known to be waiting, so the training is not held up for long if one does not come. */
static const int64_t MEETING_LIMIT_NS = 5 * NS_PER_S, LIMIT_PER_RANK_NS = 20 * NS_PER_MS;

/* The address of each seat follows it. */
struct invitation {
    int32_t rank, size, chair, port;
    uint8_t token[KEY_BYTES];
};

struct training_state *job_training_state(struct job *job) {
    return &job->progress;
}

int job_launch_size(const struct job *job) { return job->plan.launch_size; }

int job_launch_rank(const struct job *job, int member) { return job->peers[member].launch_rank; }

/* `address` is the chair's. */
static gsync_status attend(const struct bootstrap_config *launched, const struct invitation *invitation,
                           struct address address, struct venue *venue, const _Atomic gsync_status *cancel,
                           struct job **job) {
    struct bootstrap_config plan = *launched;
    plan.way = WAY_INVITED;
    plan.may_rejoin = false;
    plan.rank = invitation->rank;
    plan.size = invitation->size;
    plan.chair = invitation->chair;
    plan.timeout_ns = MEETING_LIMIT_NS + plan.size * LIMIT_PER_RANK_NS;
    memcpy(plan.sign.token, invitation->token, KEY_BYTES);
    if (address_is_loopback(&address)) address = address_loopback(FAMILY_IPV4, 0);
    plan.sign.addresses = (struct addresses){1, {address_with_port(address, invitation->port)}};
    return job_form(&plan, venue, cancel, job);
}

/* Seats that are still empty are looked for where they were last. */
static void inherit_homes(struct job *job, const struct address *homes) {
    for (int launch_rank = 0; launch_rank < job->plan.launch_size; launch_rank++)
        if (job->homes[launch_rank].family == FAMILY_NONE) job->homes[launch_rank] = homes[launch_rank];
}

static gsync_status accept_invitation(const struct bootstrap_config *plan, int fd, struct address *homes,
                                      struct job **job) {
    struct invitation invitation;
    struct deadline deadline = deadline_in(MEETING_LIMIT_NS);
    TRY(stream_read(fd, &invitation, sizeof invitation, &deadline));
    TRY(stream_read(fd, homes, (size_t)plan->launch_size * sizeof *homes, &deadline));
    if (invitation.size > plan->launch_size || invitation.rank < 0 || invitation.rank >= invitation.size ||
        invitation.chair < 0 || invitation.chair >= invitation.size || invitation.chair == invitation.rank)
        return FAIL(GSYNC_ERR_MISMATCH, "the running job sent an invitation that makes no sense");
    struct address chair = socket_peer(fd);
    for (int launch_rank = 0; launch_rank < plan->launch_size; launch_rank++)
        if (address_is_loopback(&homes[launch_rank])) homes[launch_rank] = chair;
    TRY(attend(plan, &invitation, chair, NULL, NULL, job));
    inherit_homes(*job, homes);
    atomic_store(&(*job)->progress.knowledge, KNOWS_NOTHING);
    return GSYNC_OK;
}

/* A rank cannot know whether its job is starting or running, so it tries both. */
static gsync_status start_or_rejoin(const struct bootstrap_config *plan, bool *was_invited,
                                    struct job **job) {
    _Atomic gsync_status invited = GSYNC_OK;
    struct door *door;
    TRY(door_open_returning(plan, &invited, &door));
    gsync_status status = job_form(plan, NULL, &invited, job);
    *was_invited = status != GSYNC_OK && atomic_load(&invited) != GSYNC_OK;
    int fd = *was_invited ? door_take(door, 0) : -1;
    door_close(door);
    if (!*was_invited) return status;
    struct address *homes = malloc((size_t)plan->launch_size * sizeof *homes);
    status = homes ? accept_invitation(plan, fd, homes, job) : FAIL_MEMORY("rejoining");
    free(homes);
    fd_close(&fd);
    return status;
}

gsync_status job_join(const gsync_group_config *config, struct job **job) {
    struct bootstrap_config plan;
    TRY(bootstrap_read(config, &plan));
    if (plan.size == 1) return job_form(&plan, NULL, NULL, job);
    plan.may_rejoin = true;
    for (int64_t end = clock_ns() + plan.timeout_ns;;) {
        bool was_invited = false;
        gsync_status status = start_or_rejoin(&plan, &was_invited, job);
        if (status == GSYNC_ERR_TIMEOUT && !was_invited)
            return FAIL_RANK(status, gsync_last_error_rank(), "%s; and no running job has admitted this rank",
                             gsync_last_error());
        bool passing = status == GSYNC_ERR_PEER || status == GSYNC_ERR_TIMEOUT;
        if (!was_invited || !passing || clock_ns() >= end) return status;
        log_line(LOG_INFO, "rank %d waits to be invited again: %s", plan.launch_rank, gsync_last_error());
    }
}

gsync_status job_find_restarted(struct health *health, uint8_t *waiting, bool *any) {
    struct job *job = health->job;
    if (!job->door) TRY(door_open_surviving(&job->plan, job->homes, &job->door));
    memset(waiting, true, (size_t)job->plan.launch_size);
    for (int rank = 0; rank < health->size; rank++)
        waiting[job_launch_rank(job, health->members[rank])] = false;
    *any = door_find(job->door, waiting);
    return GSYNC_OK;
}

/* Ranks of the new job are in the order of their seats. */
static int count_below(const struct health *health, const uint8_t *waiting, int launch_rank) {
    int count = 0;
    for (int rank = 0; rank < health->size; rank++)
        count += job_launch_rank(health->job, health->members[rank]) < launch_rank;
    for (int other = 0; other < launch_rank; other++) count += waiting[other] != 0;
    return count;
}

static struct invitation write_invitation(const struct health *health, const uint8_t *waiting,
                                          const struct unique_id *sign, int launch_rank) {
    struct invitation invitation = {
        count_below(health, waiting, launch_rank),
        count_below(health, waiting, health->job->plan.launch_size),
        count_below(health, waiting, job_launch_rank(health->job, health->members[0])),
        sign->addresses.at[0].port,
        {0}};
    memcpy(invitation.token, sign->token, KEY_BYTES);
    return invitation;
}

gsync_status job_invite(struct health *health, const uint8_t *waiting, struct unique_id *sign) {
    struct job *job = health->job;
    TRY(venue_open_signed(&job->plan, &job->venue, sign));
    for (int launch_rank = 0; launch_rank < job->plan.launch_size; launch_rank++) {
        if (!waiting[launch_rank]) continue;
        struct invitation invitation = write_invitation(health, waiting, sign, launch_rank);
        struct deadline deadline = deadline_in(NS_PER_S);
        int fd = door_lend(job->door, launch_rank);
        TRY(stream_write(fd, &invitation, sizeof invitation, &deadline));
        TRY(stream_write(fd, job->homes, (size_t)job->plan.launch_size * sizeof *job->homes, &deadline));
    }
    return GSYNC_OK;
}

gsync_status job_regrow(struct health *health, const uint8_t *waiting, const struct unique_id *sign,
                        struct job **job) {
    struct job *old = health->job;
    struct invitation invitation = write_invitation(health, waiting, sign, old->plan.launch_rank);
    TRY(attend(&old->plan, &invitation, *job_address(old, health->members[0], ROUTE_TCP),
               health->rank == 0 ? &old->venue : NULL, &health->status, job));
    inherit_homes(*job, old->homes);
    atomic_store(&(*job)->progress.knowledge, KNOWS_STATE);
    atomic_store(&(*job)->progress.reached, atomic_load(&old->progress.reached));
    return GSYNC_OK;
}

void job_stop_finding(struct job *job) {
    door_close(job->door);
    job->door = NULL;
    venue_close(&job->venue);
}
