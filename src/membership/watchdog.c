/* Finding out why a call waits, and saying so. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/thread.h"
#include "membership/state.h"

enum { PREFIX_MAX = 48, LAGGARDS_SHOWN = 8 };

/* For what a rank sent before it ended to arrive, and for its kernel to resend that if it left in order. */
static const int64_t GRACE_NS = 500 * NS_PER_MS, RESEND_NS = 5 * NS_PER_S;

/* While this rank is kept from running, its peers likely are too; so that uses up little of a grace. */
static const int64_t LONGEST_LOOK_NS = 100 * NS_PER_MS;

static const int64_t FIRST_NOTE_NS = 100 * NS_PER_MS, NOTE_INTERVAL_NS = 300 * NS_PER_MS;
static const int64_t ROLL_CALL_NS = 500 * NS_PER_MS; /* for the ranks to say where they are */

static bool is_collective(const struct call_signature *call) { return call->number != 0; }

/* "allreduce #412" or "recv". */
static const char *prefix(const struct call_signature *call, char text[PREFIX_MAX]) {
    if (is_collective(call)) snprintf(text, PREFIX_MAX, "%s #%" PRIu64, call_name(call), call->number);
    else snprintf(text, PREFIX_MAX, "%s", call_name(call));
    return text;
}

static gsync_status explain_mismatch(const struct health *health, const struct call_signature *call, int rank,
                                     const struct call_signature *theirs) {
    char start[PREFIX_MAX], who[RANK_TEXT_MAX], their_text[CALL_TEXT_MAX], our_text[CALL_TEXT_MAX],
        when[40] = "";
    call_describe(theirs, their_text);
    call_describe(call, our_text);
    if (theirs->number != call->number) snprintf(when, sizeof when, " as #%" PRIu64, theirs->number);
    return FAIL_RANK(GSYNC_ERR_MISMATCH, rank, "%s: %s called %s%s, but rank %d called %s",
                     prefix(call, start), health_describe(health, rank, who), their_text, when, health->rank,
                     our_text);
}

gsync_status health_mismatch(struct health *health, const struct call_signature *call, int rank,
                             const struct call_signature *theirs) {
    return health_fail(health, explain_mismatch(health, call, rank, theirs));
}

void watchdog_hear(struct health *health, int rank, const struct control_message *notice) {
    struct standing *standing = &health->state->standings[rank];
    const struct call_signature *own = &health->state->stalled;
    if (notice->kind == NOTICE_WHERE) {
        struct control_message here = {NOTICE_HERE, .group = health->id,
                                       .value = atomic_load(&health->finished),
                                       .call.number = atomic_load(&health->started)};
        gossip_send(health->job, notice->origin, here);
    } else if (notice->kind == NOTICE_HERE && !standing->left) {
        standing->answered = true;
        standing->started = notice->call.number;
        standing->finished = notice->value;
    } else if (notice->kind == NOTICE_STALLED && is_collective(own) && own->number == notice->call.number &&
               !call_equal(own, &notice->call)) {
        health_fail_locked(health, explain_mismatch(health, own, rank, &notice->call));
    }
}

static gsync_status explain_absence(const struct health *health, const struct call_signature *call,
                                    int rank) {
    char start[PREFIX_MAX], who[RANK_TEXT_MAX];
    const struct standing *standing = &health->state->standings[rank];
    prefix(call, start);
    health_describe(health, rank, who);
    if (standing->left)
        return FAIL_RANK(GSYNC_ERR_PEER, rank, "%s: %s left the group after #%" PRIu64, start, who,
                         standing->finished);
    return FAIL_RANK(GSYNC_ERR_PEER, rank, "%s: %s %s", start, who,
                     fate_of(health, rank) == FATE_UNREACHABLE ? "cannot be reached" : "has ended");
}

gsync_status health_broken(struct health *health, const struct call_signature *call, int rank, int cause) {
    struct job *job = health->job;
    pthread_mutex_lock(&job->lock);
    int64_t end = clock_ns() + GRACE_NS;
    for (int64_t left;
         health_error(health) == GSYNC_OK && !is_absent(health, rank) && (left = end - clock_ns()) > 0;)
        thread_wait(&job->changed, &job->lock, left);
    char start[PREFIX_MAX], who[RANK_TEXT_MAX], why[CAUSE_TEXT_MAX];
    gsync_status status = is_absent(health, rank)
                              ? explain_absence(health, call, rank)
                              : FAIL_RANK(GSYNC_ERR_PEER, rank, "%s: rank %d lost its connection to %s: %s",
                                          prefix(call, start), health->rank,
                                          health_describe(health, rank, who), socket_cause(cause, why));
    status = health_fail_locked(health, status);
    pthread_mutex_unlock(&job->lock);
    return status;
}

/* A long gap between two looks means that this process was stopped, and does not count as waiting. */
static void advance(struct watchdog *watchdog) {
    int64_t now = clock_ns();
    if (!watchdog->last) watchdog->last = now;
    watchdog->waited += min_ns(now - watchdog->last, LONGEST_GAP_NS);
    if (watchdog->unhurried) watchdog->excused = watchdog->waited;
    watchdog->look = min_ns(now - watchdog->last, LONGEST_LOOK_NS);
    watchdog->last = now;
}

/* A quick rank may form the group, and fail it, while this one is still forming it. */
static gsync_status check_failure(struct health *health, const struct call_signature *call,
                                  struct watchdog *watchdog) {
    if (atomic_load(&health->status) == GSYNC_OK) return GSYNC_OK;
    const struct health_state *state = health->state;
    bool graced = is_collective(call) ? call->number <= state->graced
                                      : call->kind == CALL_OPEN || state->graced == GRACE_FOR_ALL;
    watchdog->since_failure += watchdog->look;
    return graced && watchdog->since_failure < GRACE_NS ? GSYNC_OK : health_error(health);
}

gsync_status watchdog_check_failure(struct health *health, struct watchdog *watchdog) {
    advance(watchdog);
    pthread_mutex_lock(&health->job->lock);
    uint64_t started = atomic_load(&health->started);
    struct call_signature call = {.number = started > atomic_load(&health->finished) ? started : 0,
                                  .kind = started ? CALL_SEND : CALL_OPEN};
    gsync_status status = check_failure(health, &call, watchdog);
    pthread_mutex_unlock(&health->job->lock);
    return status;
}

/* While many ranks leave, word of how far one came can be lost, and it may be found only by its closed port.
 * Whether it finished a collective is then for the rank that waits for it to tell. */
static bool may_have_finished(const struct health *health, int rank, int awaited) {
    enum fate fate = fate_of(health, rank);
    return health->state->standings[rank].left ||
           (rank != awaited && (fate == FATE_LEFT || fate == FATE_UNREACHABLE));
}

/* The rank whose absence this call cannot outlast, or NO_RANK. Data may still come unless it is `certain`. */
static int find_absentee(const struct health *health, const struct call_signature *call, int awaited,
                         bool *certain) {
    int absentee = NO_RANK;
    *certain = false;
    if (!is_collective(call) && awaited != NO_RANK) return is_absent(health, awaited) ? awaited : NO_RANK;
    for (int rank = 0; rank < health->size; rank++) {
        const struct standing *standing = &health->state->standings[rank];
        if (rank == health->rank) continue;
        if (!is_collective(call) && !is_absent(health, rank)) return NO_RANK;
        *certain = is_collective(call) && standing->left && standing->finished < call->number;
        if (*certain) return rank;
        if (is_absent(health, rank) && !(is_collective(call) && may_have_finished(health, rank, awaited)))
            absentee = rank;
    }
    return absentee;
}

static gsync_status check_absence(struct health *health, const struct call_signature *call, int awaited,
                                  struct watchdog *watchdog) {
    bool certain;
    int absentee = find_absentee(health, call, awaited, &certain);
    if (absentee == NO_RANK) return GSYNC_OK;
    watchdog->since_absence += watchdog->look;
    bool left = health->state->standings[absentee].left || fate_of(health, absentee) == FATE_LEFT;
    bool may_have_sent = left && (is_collective(call) || watchdog->answered);
    if (!certain && watchdog->since_absence < (may_have_sent ? RESEND_NS : GRACE_NS)) return GSYNC_OK;
    return health_fail_locked(health, explain_absence(health, call, absentee));
}

/* The dialler sees only that nobody answers. A shortage that passes, as the program closes files, is none. */
static gsync_status check_descriptors(struct health *health, const struct call_signature *call,
                                      struct watchdog *watchdog) {
    errno = health->job->lobby.starved;
    if (!errno) watchdog->since_shortage = 0;
    if (!errno || !atomic_exchange(&health->state->awaits_connection, false)) return GSYNC_OK;
    if ((watchdog->since_shortage += watchdog->look) < GRACE_NS) return GSYNC_OK;
    char start[PREFIX_MAX];
    return health_fail_locked(health, FAIL_ERRNO("%s: cannot accept a connection", prefix(call, start)));
}

/* If any two ranks wait in different calls, so do two that are next to each other. */
static void compare_notes(struct health *health, const struct call_signature *call,
                          struct watchdog *watchdog) {
    if (!is_collective(call) || health->size == 1 || watchdog->waited < FIRST_NOTE_NS ||
        watchdog->last < watchdog->next_note)
        return;
    watchdog->next_note = watchdog->last + NOTE_INTERVAL_NS;
    health->state->stalled = *call;
    gossip_send(health->job, health->members[(health->rank + 1) % health->size],
                (struct control_message){NOTICE_STALLED, .group = health->id, .call = *call});
}

static void call_roll(struct health *health) {
    struct standing *standings = health->state->standings;
    for (int rank = 0; rank < health->size; rank++) standings[rank].answered = rank == health->rank;
    gossip_flood(health->job, (struct control_message){NOTICE_WHERE, .group = health->id}, NULL);
    int64_t end = clock_ns() + ROLL_CALL_NS, left;
    for (int rank = 0; rank < health->size; rank++)
        while (!standings[rank].answered && !is_absent(health, rank) && health_error(health) == GSYNC_OK &&
               (left = end - clock_ns()) > 0)
            thread_wait(&health->job->changed, &health->job->lock, left);
}

static bool is_laggard(const struct health *health, const struct call_signature *call, int rank) {
    const struct standing *standing = &health->state->standings[rank];
    if (rank == health->rank || !is_collective(call)) return false;
    return standing->left ? standing->finished < call->number
                          : !standing->answered || standing->started < call->number;
}

static size_t describe_laggard(const struct health *health, int rank, const char *before, char *text,
                               size_t capacity) {
    const struct standing *standing = &health->state->standings[rank];
    char who[RANK_TEXT_MAX], where[64] = "does not answer";
    if (standing->answered && standing->finished)
        snprintf(where, sizeof where, "is alive and last finished #%" PRIu64, standing->finished);
    else if (standing->answered) snprintf(where, sizeof where, "is alive and has finished no call");
    return (size_t)snprintf(text, capacity, "%s%s, which %s", before, health_describe(health, rank, who),
                            where);
}

static gsync_status time_out(struct health *health, const struct call_signature *call, int awaited) {
    call_roll(health);
    char start[PREFIX_MAX], list[(LAGGARDS_SHOWN + 1) * (RANK_TEXT_MAX + 80)] = "";
    int first = NO_RANK, count = 0;
    size_t length = 0;
    for (int rank = 0; rank < health->size; rank++) {
        if (!is_laggard(health, call, rank) || ++count > LAGGARDS_SHOWN) continue;
        if (count == 1) first = rank;
        length +=
            describe_laggard(health, rank, count > 1 ? "; and " : "", list + length, sizeof list - length);
    }
    if (count > LAGGARDS_SHOWN)
        snprintf(list + length, sizeof list - length, "; and %d more", count - LAGGARDS_SHOWN);
    if (count == 0) first = awaited;
    if (count == 0 && awaited != NO_RANK) describe_laggard(health, awaited, "", list, sizeof list);
    if (first == NO_RANK)
        snprintf(list, sizeof list,
                 is_collective(call) ? "data, though every rank has made the call" : "any rank");
    return health_fail_locked(health,
                              FAIL_RANK(GSYNC_ERR_TIMEOUT, first, "%s: timed out after %g s waiting for %s",
                                        prefix(call, start), seconds_of(health->timeout_ns), list));
}

static gsync_status examine(struct health *health, const struct call_signature *call, int rank,
                            struct watchdog *watchdog) {
    if (atomic_load(&health->status) != GSYNC_OK) return check_failure(health, call, watchdog);
    TRY(check_absence(health, call, rank, watchdog));
    TRY(check_descriptors(health, call, watchdog));
    compare_notes(health, call, watchdog);
    return watchdog->waited - watchdog->excused < health->timeout_ns ? GSYNC_OK
                                                                     : time_out(health, call, rank);
}

gsync_status watchdog_check(struct health *health, const struct call_signature *call, int rank,
                            struct watchdog *watchdog) {
    char start[PREFIX_MAX];
    advance(watchdog);
    if (thread_interrupted())
        return health_fail(health, FAIL(GSYNC_ERR_ABORTED, "%s: interrupted", prefix(call, start)));
    /* Most waits are over in moments, and should not meet the job thread at its lock. */
    if (watchdog->waited < NS_PER_MS && atomic_load(&health->status) == GSYNC_OK) return GSYNC_OK;
    pthread_mutex_lock(&health->job->lock);
    gsync_status status = examine(health, call, rank, watchdog);
    pthread_mutex_unlock(&health->job->lock);
    return status;
}
