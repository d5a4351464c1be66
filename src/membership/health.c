#include <stdio.h>
#include <stdlib.h>

#include "base/types.h"
#include "membership/state.h"

const char *health_describe(const struct health *health, int rank, char text[RANK_TEXT_MAX]) {
    if (rank >= 0 && rank < health->size)
        return member_describe(job_member(health->job, health->members[rank]), rank, text);
    snprintf(text, RANK_TEXT_MAX, "another rank");
    return text;
}

static bool has_failed(const struct health *health) { return atomic_load(&health->status) != GSYNC_OK; }

/* Of the twins only `group` gets the grace, unless that is for all. A later failure can only cut it short. */
static void fail_family(struct job *job, uint64_t family, const struct saved_error *error, uint64_t group,
                        uint64_t graced) {
    for (struct health *health = job->healths; health; health = health->state->next) {
        struct health_state *state = health->state;
        if (state->family != family) continue;
        uint64_t own = graced == GRACE_FOR_ALL || health->id == group ? graced : 0;
        if (!has_failed(health) || own < state->graced) state->graced = own;
        if (has_failed(health)) continue;
        state->error = *error;
        /* health_error reads the error after this, with no lock. */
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
    struct control_message notice = {
        NOTICE_FAILED, .subject = error.rank, .group = health->state->family, .value = status,
        .call = {.number = atomic_load(&health->finished), .digest = health->id}};
    gossip_flood(health->job, notice, error.text);
    fail_family(health->job, health->state->family, &error, health->id, 0);
    return status;
}

gsync_status health_fail(struct health *health, gsync_status status) {
    pthread_mutex_lock(&health->job->lock);
    status = health_fail_locked(health, status);
    pthread_mutex_unlock(&health->job->lock);
    return status;
}

/* Every rank hears of a fate for itself, so this failure is not sent round. */
static void apply_fate(struct health *health, int member) {
    struct job *job = health->job;
    int rank = health->state->ranks[member];
    if (rank == NO_RANK || health->state->standings[rank].left) return;
    enum fate fate = job->contacts[member].fate;
    struct saved_error error = {GSYNC_ERR_PEER, rank, ""};
    char who[RANK_TEXT_MAX];
    health_describe(health, rank, who);
    if (member == job->plan.rank && job->expelled && health->size > 1)
        snprintf(error.text, sizeof error.text,
                 "this rank, %s, was silent or unreachable for too long, and the others gave it up", who);
    else if (fate == FATE_DEAD) snprintf(error.text, sizeof error.text, "%s died", who);
    else if (fate == FATE_SILENT)
        snprintf(error.text, sizeof error.text,
                 "%s has been silent for %g s: it is stopped, or its host or the network is down", who,
                 seconds_of(job->plan.silence_ns));
    else return;
    fail_family(job, health->state->family, &error, health->id, fate == FATE_DEAD ? GRACE_FOR_ALL : 0);
}

void health_hear_fate(struct job *job, int member) {
    for (struct health *health = job->healths; health; health = health->state->next)
        apply_fate(health, member);
    pthread_cond_broadcast(&job->changed);
}

/* An error that blames nobody is its origin's own. */
static void apply_failure(struct health *health, const struct early_failure *failure) {
    int origin = health->state->ranks[failure->origin];
    if (health->state->family != failure->family || origin == NO_RANK) return;
    struct saved_error error = failure->error;
    char who[RANK_TEXT_MAX];
    if (error.rank < 0 || error.rank >= health->size) {
        error.rank = origin;
        snprintf(error.text, sizeof error.text, "%s: %.*s", health_describe(health, origin, who),
                 ERROR_TEXT_MAX - RANK_TEXT_MAX - 2, failure->error.text);
    }
    fail_family(health->job, failure->family, &error, failure->group, failure->finished);
}

static void apply_early(struct health *health, const struct early *early) {
    int rank = health->state->ranks[early->origin];
    if (health->id != early->group || rank == NO_RANK) return;
    struct standing *standing = &health->state->standings[rank];
    if (early->kind == NOTICE_VOTE) standing->vote = early->value;
    if (early->kind == NOTICE_DECISION) standing->decision = early->value;
    if (early->kind == NOTICE_LEFT) standing->left = true, standing->finished = early->value;
}

static void keep_early(struct job *job, struct early early) {
    job->early[job->early_count++ % EARLY_MAX] = early;
}

struct health *health_find(const struct job *job, uint64_t id) {
    struct health *health = job->healths;
    while (health && health->id != id) health = health->state->next;
    return health;
}

static void hear_failure(struct job *job, const struct control_message *notice, const char *text) {
    struct early_failure failure = {notice->group,
                                    notice->call.digest,
                                    notice->call.number,
                                    notice->origin,
                                    {(gsync_status)notice->value, notice->subject, ""}};
    snprintf(failure.error.text, sizeof failure.error.text, "%s", text);
    for (struct health *health = job->healths; health; health = health->state->next)
        apply_failure(health, &failure);
    for (size_t i = 0; i < min_size(job->early_failure_count, EARLY_FAILURES_MAX); i++)
        if (job->early_failures[i].family == failure.family) return;
    job->early_failures[job->early_failure_count++ % EARLY_FAILURES_MAX] = failure;
}

static void hear_standing(struct job *job, const struct control_message *notice) {
    struct early early = {notice->group, notice->value, notice->origin, notice->kind};
    for (struct health *health = job->healths; health; health = health->state->next)
        apply_early(health, &early);
    if (!health_find(job, notice->group)) keep_early(job, early);
}

void health_hear(struct job *job, const struct control_message *notice, const char *text) {
    struct health *health = health_find(job, notice->group);
    if (notice->kind == NOTICE_FAILED) hear_failure(job, notice, text);
    else if (notice->kind == NOTICE_LEFT || notice->kind == NOTICE_VOTE || notice->kind == NOTICE_DECISION)
        hear_standing(job, notice);
    else if (health && health->state->ranks[notice->origin] != NO_RANK)
        watchdog_hear(health, health->state->ranks[notice->origin], notice);
    pthread_cond_broadcast(&job->changed);
}

bool health_was_left(const struct job *job, uint64_t group) {
    if (health_find(job, group)) return false;
    for (size_t i = 0; i < min_size(job->early_count, EARLY_MAX); i++)
        if (job->early[i].group == group && job->early[i].origin == job->plan.rank) return true;
    return false;
}

/* A failure that was reported comes first: the deaths may be of ranks that exited because of it. */
static void catch_up(struct health *health, const struct health *twin) {
    struct job *job = health->job;
    const struct health *same = health_find(job, health->id);
    health->state->next = job->healths;
    job->healths = health;
    atomic_store(&health->state->parked, connection_count_parked(job, health->id));
    if (same && same->size == health->size) {
        memcpy(health->state->standings, same->state->standings,
               (size_t)health->size * sizeof(struct standing));
        health->state->whole = same->state->whole;
    }
    for (size_t i = job->early_count - min_size(job->early_count, EARLY_MAX); i < job->early_count; i++)
        apply_early(health, &job->early[i % EARLY_MAX]);
    if (twin && has_failed(twin))
        fail_family(job, twin->state->family, &twin->state->error, twin->id, twin->state->graced);
    for (size_t i = 0; i < min_size(job->early_failure_count, EARLY_FAILURES_MAX); i++)
        apply_failure(health, &job->early_failures[i]);
    for (int rank = 0; rank < health->size; rank++) apply_fate(health, health->members[rank]);
}

/* A watch and all that it points to are one block. */
struct block {
    struct health health;
    struct health_state state;
    struct standing standings[];
};

/* The other ranks may be waiting in the group already. */
static gsync_status stay_out(struct job *job, uint64_t id, struct health *twin, gsync_status status) {
    if (twin) return health_fail(twin, status);
    pthread_mutex_lock(&job->lock);
    gossip_flood(job,
                 (struct control_message){NOTICE_FAILED, .subject = NO_RANK, .group = id, .value = status},
                 gsync_last_error());
    gossip_flood(job, (struct control_message){NOTICE_LEFT, .group = id}, NULL);
    pthread_mutex_unlock(&job->lock);
    return status;
}

gsync_status health_create(struct job *job, uint64_t id, const int *members, int size, int64_t timeout_ms,
                           struct health *twin, struct health **health) {
    size_t numbers = (size_t)size + (size_t)job->plan.size;
    struct block *block =
        calloc(1, sizeof *block + (size_t)size * sizeof(struct standing) + numbers * sizeof(int));
    if (!block) return stay_out(job, id, twin, FAIL_MEMORY("a group"));
    int *copy = (int *)(block->standings + size), *ranks = copy + size;
    memcpy(copy, members, (size_t)size * sizeof *copy);
    for (int member = 0; member < job->plan.size; member++) ranks[member] = NO_RANK;
    for (int rank = 0; rank < size; rank++) ranks[members[rank]] = rank;
    block->state.ranks = ranks;
    block->state.standings = block->standings;
    block->state.family = twin ? twin->state->family : id;
    block->state.whole = twin ? twin->state->whole : size == job->plan.size;
    block->health = (struct health){.job = job,
                                    .id = id,
                                    .rank = ranks[job->plan.rank],
                                    .size = size,
                                    .members = copy,
                                    .timeout_ns = timeout_ms * NS_PER_MS,
                                    .state = &block->state};
    job_retain(job);
    pthread_mutex_lock(&job->lock);
    catch_up(&block->health, twin);
    pthread_mutex_unlock(&job->lock);
    *health = &block->health;
    return GSYNC_OK;
}

void health_withdraw(struct health *health) {
    if (health->state->withdrawn || health->size == 1) return;
    health->state->withdrawn = true;
    gossip_flood(
        health->job,
        (struct control_message){NOTICE_LEFT, .group = health->id, .value = atomic_load(&health->finished)},
        NULL);
}

/* A shrink holds a second watch of the group that it opens, and this rank has left only with the last. */
void health_destroy(struct health *health) {
    if (!health) return;
    struct job *job = health->job;
    pthread_mutex_lock(&job->lock);
    struct health **place = &job->healths;
    while (*place != health) place = &(*place)->state->next;
    *place = health->state->next;
    if (!health_find(job, health->id)) {
        health_withdraw(health);
        keep_early(job, (struct early){health->id, 0, job->plan.rank, NOTICE_LEFT});
        connection_close_parked(job, &health->id);
    }
    pthread_mutex_unlock(&job->lock);
    free(health);
    job_release(job);
}

bool health_is_gone(struct health *health, int rank) {
    struct job *job = health->job;
    pthread_mutex_lock(&job->lock);
    bool gone = is_proven_gone(health, rank);
    pthread_mutex_unlock(&job->lock);
    return gone;
}
