/* Keeps the health of each group of a job, and applies failures, peer states and control messages to it. */
#include <stdio.h>
#include <stdlib.h>

#include "base/types.h"
#include "membership/health_state.h"

const char *health_describe(const struct health *health, int rank, char text[RANK_TEXT_MAX]) {
    if (rank >= 0 && rank < health->size)
        return member_describe(job_member(health->job, health->members[rank]), rank, text);
    snprintf(text, RANK_TEXT_MAX, "another rank");
    return text;
}

static bool has_failed(const struct health *health) { return atomic_load(&health->status) != GSYNC_OK; }

/* Fails every group of a failure domain. Only `group` gets the grace period, unless it is GRACE_FOR_ALL. A
 * later failure keeps the first error, and can only narrow the grace. */
static void fail_domain(struct job *job, uint64_t domain, const struct saved_error *error, uint64_t group,
                        uint64_t grace_until) {
    for (struct health *health = job->healths; health; health = health->state->next) {
        struct health_state *state = health->state;
        if (state->domain != domain) continue;
        uint64_t own = grace_until == GRACE_FOR_ALL || health->id == group ? grace_until : 0;
        if (!has_failed(health) || own < state->grace_until) state->grace_until = own;
        if (has_failed(health)) continue;
        state->error = *error;
        /* This store publishes the error: health_error loads the status and then reads the error, with no
         * lock. */
        atomic_store(&health->status, error->status);
    }
    pthread_cond_broadcast(&job->changed);
}

gsync_status health_error(struct health *health) {
    return has_failed(health) ? error_restore(&health->state->error) : GSYNC_OK;
}

gsync_status health_fail_locked(struct health *health, gsync_status status) {
    if (has_failed(health) || status == GSYNC_OK) return health_error(health);
    struct saved_error error;
    error_save(status, &error);
    struct control_message message = {
        CONTROL_FAILED, .subject = error.rank, .group = health->state->domain, .value = status,
        .call = {.number = atomic_load(&health->finished), .digest = health->id}};
    machine_flood(&health->job->machine, message, error.text);
    control_flush_all(health->job);
    fail_domain(health->job, health->state->domain, &error, health->id, 0);
    return status;
}

gsync_status health_fail(struct health *health, gsync_status status) {
    pthread_mutex_lock(&health->job->lock);
    status = health_fail_locked(health, status);
    pthread_mutex_unlock(&health->job->lock);
    return status;
}

/* Fails the group if `member` is in it and has died, fallen silent or given up. Every rank learns of the
 * peer's state by itself, so this failure is not flooded. A member that left or is unreachable fails only the
 * calls that need it, which the watchdog decides. */
static void apply_peer_state(struct health *health, int member) {
    struct job *job = health->job;
    int rank = health->state->group.ranks[member];
    if (rank == NO_RANK || health->state->group.records[rank].left) return;
    enum peer_state state = job->machine.peers[member].state;
    struct saved_error error = {GSYNC_ERR_PEER, rank, ""};
    char who[RANK_TEXT_MAX];
    health_describe(health, rank, who);
    if (member == job->config.rank) state = health->size > 1 ? job->machine.expelled : PEER_ALIVE;
    if (state == PEER_RESIGNED)
        snprintf(error.text, sizeof error.text,
                 "%s gave up: its link to another rank has been down for %g s, though both are running", who,
                 seconds_of(job->config.silence_ns));
    else if (member == job->config.rank && state != PEER_ALIVE)
        snprintf(error.text, sizeof error.text,
                 "this rank, %s, was silent or unreachable for too long, and the others gave it up", who);
    else if (state == PEER_STAYED)
        snprintf(error.text, sizeof error.text, "%s went on in its former group", who);
    else if (state == PEER_DEAD) snprintf(error.text, sizeof error.text, "%s died", who);
    else if (state == PEER_SILENT)
        snprintf(error.text, sizeof error.text,
                 "%s has been silent for %g s: it is stopped, or its host or the network is down", who,
                 seconds_of(job->config.silence_ns));
    else return;
    fail_domain(job, health->state->domain, &error, health->id, state == PEER_DEAD ? GRACE_FOR_ALL : 0);
}

void health_peer_changed(struct job *job, int member) {
    for (struct health *health = job->healths; health; health = health->state->next)
        apply_peer_state(health, member);
    pthread_cond_broadcast(&job->changed);
}

/* An error that names no rank is attributed to its origin. */
static void apply_failure(struct health *health, const struct group_failure *failure) {
    int origin = health->state->group.ranks[failure->origin];
    if (health->state->domain != failure->domain || origin == NO_RANK) return;
    struct saved_error error = failure->error;
    char who[RANK_TEXT_MAX];
    if (error.rank < 0 || error.rank >= health->size) {
        error.rank = origin;
        snprintf(error.text, sizeof error.text, "%s: %.*s", health_describe(health, origin, who),
                 ERROR_TEXT_MAX - RANK_TEXT_MAX - 2, failure->error.text);
    }
    fail_domain(health->job, failure->domain, &error, failure->group, failure->finished);
}

struct health *health_find(const struct job *job, uint64_t id) {
    struct health *health = job->healths;
    while (health && health->id != id) health = health->state->next;
    return health;
}

static void receive_failure(struct job *job, const struct control_message *message, const char *text) {
    struct group_failure failure = {message->group, message->call.digest, message->call.number,
                                    message->origin,
                                    .error = {(gsync_status)message->value, message->subject, ""}};
    snprintf(failure.error.text, sizeof failure.error.text, "%s", text);
    for (struct health *health = job->healths; health; health = health->state->next)
        apply_failure(health, &failure);
    for (size_t i = 0; i < min_size(job->failures_total, FAILURES_MAX); i++)
        if (job->failures[i].domain == failure.domain) return;
    job->failures[job->failures_total++ % FAILURES_MAX] = failure;
}

void health_receive(struct job *job, const struct control_message *message, const char *text) {
    struct health *health = health_find(job, message->group);
    if (message->kind == CONTROL_FAILED) receive_failure(job, message, text);
    else if (health && health->state->group.ranks[message->origin] != NO_RANK)
        watchdog_receive(health, health->state->group.ranks[message->origin], message);
    pthread_cond_broadcast(&job->changed);
}

bool health_was_left(const struct job *job, uint64_t group) {
    return !health_find(job, group) && machine_has_left(&job->machine, group);
}

/* Adds a new group to the job, and applies what was heard about it before it existed here. Reported failures
 * come before peer states, because ranks may have died only by exiting after such a failure. */
static void register_health(struct health *health, const struct health *sibling) {
    struct job *job = health->job;
    const struct health *same = health_find(job, health->id);
    health->state->next = job->healths;
    job->healths = health;
    atomic_store(&health->state->accepted, accept_queue_count(job, health->id));
    if (same && same->size == health->size) health->state->whole = same->state->whole;
    machine_add_group(&job->machine, &health->state->group);
    if (sibling && has_failed(sibling))
        fail_domain(job, sibling->state->domain, &sibling->state->error, sibling->id,
                    sibling->state->grace_until);
    for (size_t i = 0; i < min_size(job->failures_total, FAILURES_MAX); i++)
        apply_failure(health, &job->failures[i]);
    for (int rank = 0; rank < health->size; rank++) apply_peer_state(health, health->members[rank]);
}

/* A group's health is one allocation. The other arrays follow the records. */
struct health_block {
    struct health health;
    struct health_state state;
    struct rank_record records[];
};

/* The other ranks may already be waiting in the group that this rank could not create, so we tell them. */
static gsync_status report_create_failure(struct job *job, uint64_t id, struct health *sibling,
                                          gsync_status status) {
    if (sibling) return health_fail(sibling, status);
    pthread_mutex_lock(&job->lock);
    struct control_message failed = {CONTROL_FAILED, .subject = NO_RANK, .group = id, .value = status};
    machine_flood(&job->machine, failed, gsync_last_error());
    machine_flood(&job->machine, (struct control_message){CONTROL_LEFT, .group = id}, NULL);
    control_flush_all(job);
    pthread_mutex_unlock(&job->lock);
    return status;
}

gsync_status health_create(struct job *job, uint64_t id, const int *members, int size, int64_t timeout_ms,
                           struct health *sibling, struct health **health) {
    size_t numbers = (size_t)size + (size_t)job->config.size;
    size_t per_rank = sizeof(struct rank_record) + sizeof(struct rank_progress) + sizeof(uint64_t);
    struct health_block *block = calloc(1, sizeof *block + (size_t)size * per_rank + numbers * sizeof(int));
    if (!block) return report_create_failure(job, id, sibling, FAIL_MEMORY("a group"));
    block->state.progress = (struct rank_progress *)(block->records + size);
    uint64_t *votes = (uint64_t *)(block->state.progress + size);
    int *copy = (int *)(votes + size), *ranks = copy + size;
    memcpy(copy, members, (size_t)size * sizeof *copy);
    for (int member = 0; member < job->config.size; member++) ranks[member] = NO_RANK;
    for (int rank = 0; rank < size; rank++) ranks[members[rank]] = rank;
    block->state.group = (struct machine_group){.id = id,
                                                .rank = ranks[job->config.rank],
                                                .size = size,
                                                .members = copy,
                                                .ranks = ranks,
                                                .records = block->records,
                                                .shrink.votes = votes};
    block->state.domain = sibling ? sibling->state->domain : id;
    block->state.whole = sibling ? sibling->state->whole : size == job->config.size;
    block->health = (struct health){.job = job,
                                    .id = id,
                                    .rank = ranks[job->config.rank],
                                    .size = size,
                                    .members = copy,
                                    .timeout_ns = timeout_ms * NS_PER_MS,
                                    .state = &block->state};
    job_retain(job);
    pthread_mutex_lock(&job->lock);
    register_health(&block->health, sibling);
    pthread_mutex_unlock(&job->lock);
    *health = &block->health;
    return GSYNC_OK;
}

void health_withdraw(struct health *health) {
    if (health->state->withdrawn || health->size == 1) return;
    health->state->withdrawn = true;
    machine_leave_group(&health->job->machine, &health->state->group, atomic_load(&health->finished));
    control_flush_all(health->job);
}

void health_leave(struct health *health) {
    pthread_mutex_lock(&health->job->lock);
    health_withdraw(health);
    pthread_mutex_unlock(&health->job->lock);
}

/* During a shrink, two of these have the new group's id. This rank has left that group only when both are
 * destroyed. */
void health_destroy(struct health *health) {
    if (!health) return;
    struct job *job = health->job;
    pthread_mutex_lock(&job->lock);
    struct health **entry = &job->healths;
    while (*entry != health) entry = &(*entry)->state->next;
    *entry = health->state->next;
    machine_remove_group(&job->machine, &health->state->group);
    if (!health_find(job, health->id)) {
        health_withdraw(health);
        accept_queue_close(job, &health->id);
    }
    pthread_mutex_unlock(&job->lock);
    free(health);
    job_release(job);
}

bool health_is_gone(struct health *health, int rank) {
    pthread_mutex_lock(&health->job->lock);
    bool gone = is_proven_gone(health, rank);
    pthread_mutex_unlock(&health->job->lock);
    return gone;
}
