#include <stdio.h>
#include <stdlib.h>

#include "base/types.h"
#include "membership/state.h"

const char *watch_describe(const struct watch *watch, int rank, char text[RANK_TEXT_MAX]) {
    if (rank >= 0 && rank < watch->size)
        return member_describe(job_member(watch->job, watch->members[rank]), rank, text);
    snprintf(text, RANK_TEXT_MAX, "another rank");
    return text;
}

static bool has_failed(const struct watch *watch) { return atomic_load(&watch->status) != GSYNC_OK; }

/* Of the twins only `group` gets the grace, unless that is for all. A later failure can only cut it short. */
static void fail_family(struct job *job, uint64_t family, const struct saved_error *error, uint64_t group,
                        uint64_t graced) {
    for (struct watch *watch = job->watches; watch; watch = watch->state->next) {
        struct watch_state *state = watch->state;
        if (state->family != family) continue;
        uint64_t own = graced == GRACE_FOR_ALL || watch->id == group ? graced : 0;
        if (!has_failed(watch) || own < state->graced) state->graced = own;
        if (has_failed(watch)) continue;
        state->error = *error;
        /* watch_error reads the error after this, with no lock. */
        atomic_store(&watch->status, error->status);
    }
    pthread_cond_broadcast(&job->changed);
}

gsync_status watch_error(struct watch *watch) {
    return has_failed(watch) ? error_restore(&watch->state->error) : GSYNC_OK;
}

gsync_status watch_fail_locked(struct watch *watch, gsync_status status) {
    if (has_failed(watch) || status == GSYNC_OK) return watch_error(watch);
    struct saved_error error;
    error_save(status, &error);
    struct notice notice = {NOTICE_FAILED, .subject = error.rank, .group = watch->state->family,
                            .value = status,
                            .call = {.number = atomic_load(&watch->finished), .digest = watch->id}};
    gossip_flood(watch->job, notice, error.text);
    fail_family(watch->job, watch->state->family, &error, watch->id, 0);
    return status;
}

gsync_status watch_fail(struct watch *watch, gsync_status status) {
    pthread_mutex_lock(&watch->job->lock);
    status = watch_fail_locked(watch, status);
    pthread_mutex_unlock(&watch->job->lock);
    return status;
}

/* Every rank hears of a fate for itself, so this failure is not sent round. */
static void apply_fate(struct watch *watch, int member) {
    struct job *job = watch->job;
    int rank = watch->state->ranks[member];
    if (rank == NO_RANK || watch->state->standings[rank].left) return;
    enum fate fate = job->contacts[member].fate;
    struct saved_error error = {GSYNC_ERR_PEER, rank, ""};
    char who[RANK_TEXT_MAX];
    watch_describe(watch, rank, who);
    if (member == job->plan.rank && job->expelled && watch->size > 1)
        snprintf(error.text, sizeof error.text,
                 "this rank, %s, was silent or unreachable for too long, and the others gave it up", who);
    else if (fate == FATE_DEAD) snprintf(error.text, sizeof error.text, "%s died", who);
    else if (fate == FATE_SILENT)
        snprintf(error.text, sizeof error.text,
                 "%s has been silent for %g s: it is stopped, or its host or the network is down", who,
                 seconds_of(job->plan.silence_ns));
    else return;
    fail_family(job, watch->state->family, &error, watch->id, fate == FATE_DEAD ? GRACE_FOR_ALL : 0);
}

void watch_hear_fate(struct job *job, int member) {
    for (struct watch *watch = job->watches; watch; watch = watch->state->next) apply_fate(watch, member);
    pthread_cond_broadcast(&job->changed);
}

/* An error that blames nobody is its origin's own. */
static void apply_failure(struct watch *watch, const struct early_failure *failure) {
    int origin = watch->state->ranks[failure->origin];
    if (watch->state->family != failure->family || origin == NO_RANK) return;
    struct saved_error error = failure->error;
    char who[RANK_TEXT_MAX];
    if (error.rank < 0 || error.rank >= watch->size) {
        error.rank = origin;
        snprintf(error.text, sizeof error.text, "%s: %.*s", watch_describe(watch, origin, who),
                 ERROR_TEXT_MAX - RANK_TEXT_MAX - 2, failure->error.text);
    }
    fail_family(watch->job, failure->family, &error, failure->group, failure->finished);
}

static void apply_early(struct watch *watch, const struct early *early) {
    int rank = watch->state->ranks[early->origin];
    if (watch->id != early->group || rank == NO_RANK) return;
    struct standing *standing = &watch->state->standings[rank];
    if (early->kind == NOTICE_VOTE) standing->vote = early->value;
    if (early->kind == NOTICE_DECISION) standing->decision = early->value;
    if (early->kind == NOTICE_LEFT) standing->left = true, standing->finished = early->value;
}

static void keep_early(struct job *job, struct early early) {
    job->early[job->early_count++ % EARLY_MAX] = early;
}

struct watch *watch_find(const struct job *job, uint64_t id) {
    struct watch *watch = job->watches;
    while (watch && watch->id != id) watch = watch->state->next;
    return watch;
}

static void hear_failure(struct job *job, const struct notice *notice, const char *text) {
    struct early_failure failure = {notice->group,
                                    notice->call.digest,
                                    notice->call.number,
                                    notice->origin,
                                    {(gsync_status)notice->value, notice->subject, ""}};
    snprintf(failure.error.text, sizeof failure.error.text, "%s", text);
    for (struct watch *watch = job->watches; watch; watch = watch->state->next)
        apply_failure(watch, &failure);
    for (size_t i = 0; i < min_size(job->early_failure_count, EARLY_FAILURES_MAX); i++)
        if (job->early_failures[i].family == failure.family) return;
    job->early_failures[job->early_failure_count++ % EARLY_FAILURES_MAX] = failure;
}

static void hear_standing(struct job *job, const struct notice *notice) {
    struct early early = {notice->group, notice->value, notice->origin, notice->kind};
    for (struct watch *watch = job->watches; watch; watch = watch->state->next) apply_early(watch, &early);
    if (!watch_find(job, notice->group)) keep_early(job, early);
}

void watch_hear(struct job *job, const struct notice *notice, const char *text) {
    struct watch *watch = watch_find(job, notice->group);
    if (notice->kind == NOTICE_FAILED) hear_failure(job, notice, text);
    else if (notice->kind == NOTICE_LEFT || notice->kind == NOTICE_VOTE || notice->kind == NOTICE_DECISION)
        hear_standing(job, notice);
    else if (watch && watch->state->ranks[notice->origin] != NO_RANK)
        stall_hear(watch, watch->state->ranks[notice->origin], notice);
    pthread_cond_broadcast(&job->changed);
}

bool watch_was_left(const struct job *job, uint64_t group) {
    if (watch_find(job, group)) return false;
    for (size_t i = 0; i < min_size(job->early_count, EARLY_MAX); i++)
        if (job->early[i].group == group && job->early[i].origin == job->plan.rank) return true;
    return false;
}

/* A failure that was reported comes first: the deaths may be of ranks that exited because of it. */
static void catch_up(struct watch *watch, const struct watch *twin) {
    struct job *job = watch->job;
    const struct watch *same = watch_find(job, watch->id);
    watch->state->next = job->watches;
    job->watches = watch;
    atomic_store(&watch->state->parked, connection_count_parked(job, watch->id));
    if (same && same->size == watch->size) {
        memcpy(watch->state->standings, same->state->standings,
               (size_t)watch->size * sizeof(struct standing));
        watch->state->whole = same->state->whole;
    }
    for (size_t i = job->early_count - min_size(job->early_count, EARLY_MAX); i < job->early_count; i++)
        apply_early(watch, &job->early[i % EARLY_MAX]);
    if (twin && has_failed(twin))
        fail_family(job, twin->state->family, &twin->state->error, twin->id, twin->state->graced);
    for (size_t i = 0; i < min_size(job->early_failure_count, EARLY_FAILURES_MAX); i++)
        apply_failure(watch, &job->early_failures[i]);
    for (int rank = 0; rank < watch->size; rank++) apply_fate(watch, watch->members[rank]);
}

/* A watch and all that it points to are one block. */
struct block {
    struct watch watch;
    struct watch_state state;
    struct standing standings[];
};

/* The other ranks may be waiting in the group already. */
static gsync_status stay_out(struct job *job, uint64_t id, struct watch *twin, gsync_status status) {
    if (twin) return watch_fail(twin, status);
    pthread_mutex_lock(&job->lock);
    gossip_flood(job, (struct notice){NOTICE_FAILED, .subject = NO_RANK, .group = id, .value = status},
                 gsync_last_error());
    gossip_flood(job, (struct notice){NOTICE_LEFT, .group = id}, NULL);
    pthread_mutex_unlock(&job->lock);
    return status;
}

gsync_status watch_create(struct job *job, uint64_t id, const int *members, int size, int64_t timeout_ms,
                          struct watch *twin, struct watch **watch) {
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
    block->watch = (struct watch){.job = job,
                                  .id = id,
                                  .rank = ranks[job->plan.rank],
                                  .size = size,
                                  .members = copy,
                                  .timeout_ns = timeout_ms * NS_PER_MS,
                                  .state = &block->state};
    job_retain(job);
    pthread_mutex_lock(&job->lock);
    catch_up(&block->watch, twin);
    pthread_mutex_unlock(&job->lock);
    *watch = &block->watch;
    return GSYNC_OK;
}

void watch_withdraw(struct watch *watch) {
    if (watch->state->withdrawn || watch->size == 1) return;
    watch->state->withdrawn = true;
    gossip_flood(watch->job,
                 (struct notice){NOTICE_LEFT, .group = watch->id, .value = atomic_load(&watch->finished)},
                 NULL);
}

/* A shrink holds a second watch of the group that it opens, and this rank has left only with the last. */
void watch_destroy(struct watch *watch) {
    if (!watch) return;
    struct job *job = watch->job;
    pthread_mutex_lock(&job->lock);
    struct watch **place = &job->watches;
    while (*place != watch) place = &(*place)->state->next;
    *place = watch->state->next;
    if (!watch_find(job, watch->id)) {
        watch_withdraw(watch);
        keep_early(job, (struct early){watch->id, 0, job->plan.rank, NOTICE_LEFT});
        connection_close_parked(job, &watch->id);
    }
    pthread_mutex_unlock(&job->lock);
    free(watch);
    job_release(job);
}

bool watch_is_gone(struct watch *watch, int rank) {
    struct job *job = watch->job;
    pthread_mutex_lock(&job->lock);
    bool gone = is_proven_gone(watch, rank);
    pthread_mutex_unlock(&job->lock);
    return gone;
}
