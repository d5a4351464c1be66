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

static bool is_collective(const struct call_id *call) { return call->number != 0; }

/* "allreduce #412" or "recv". */
static const char *prefix(const struct call_id *call, char text[PREFIX_MAX]) {
    if (is_collective(call)) snprintf(text, PREFIX_MAX, "%s #%" PRIu64, call_name(call), call->number);
    else snprintf(text, PREFIX_MAX, "%s", call_name(call));
    return text;
}

static gsync_status explain_mismatch(const struct watch *watch, const struct call_id *call, int rank,
                                     const struct call_id *theirs) {
    char start[PREFIX_MAX], who[RANK_TEXT_MAX], their_text[CALL_TEXT_MAX], our_text[CALL_TEXT_MAX],
        when[40] = "";
    call_describe(theirs, their_text);
    call_describe(call, our_text);
    if (theirs->number != call->number) snprintf(when, sizeof when, " as #%" PRIu64, theirs->number);
    return FAIL_RANK(GSYNC_ERR_MISMATCH, rank, "%s: %s called %s%s, but rank %d called %s",
                     prefix(call, start), watch_describe(watch, rank, who), their_text, when, watch->rank,
                     our_text);
}

gsync_status watch_mismatch(struct watch *watch, const struct call_id *call, int rank,
                            const struct call_id *theirs) {
    return watch_fail(watch, explain_mismatch(watch, call, rank, theirs));
}

void stall_hear(struct watch *watch, int rank, const struct notice *notice) {
    struct standing *standing = &watch->state->standings[rank];
    const struct call_id *own = &watch->state->stalled;
    if (notice->kind == NOTICE_WHERE) {
        struct notice here = {NOTICE_HERE, .group = watch->id, .value = atomic_load(&watch->finished),
                              .call.number = atomic_load(&watch->started)};
        gossip_send(watch->job, notice->origin, here);
    } else if (notice->kind == NOTICE_HERE && !standing->left) {
        standing->answered = true;
        standing->started = notice->call.number;
        standing->finished = notice->value;
    } else if (notice->kind == NOTICE_STALLED && is_collective(own) && own->number == notice->call.number &&
               !call_equal(own, &notice->call)) {
        watch_fail_locked(watch, explain_mismatch(watch, own, rank, &notice->call));
    }
}

static gsync_status explain_absence(const struct watch *watch, const struct call_id *call, int rank) {
    char start[PREFIX_MAX], who[RANK_TEXT_MAX];
    const struct standing *standing = &watch->state->standings[rank];
    prefix(call, start);
    watch_describe(watch, rank, who);
    if (standing->left)
        return FAIL_RANK(GSYNC_ERR_PEER, rank, "%s: %s left the group after #%" PRIu64, start, who,
                         standing->finished);
    return FAIL_RANK(GSYNC_ERR_PEER, rank, "%s: %s %s", start, who,
                     fate_of(watch, rank) == FATE_UNREACHABLE ? "cannot be reached" : "has ended");
}

gsync_status watch_broken(struct watch *watch, const struct call_id *call, int rank, int cause) {
    struct job *job = watch->job;
    pthread_mutex_lock(&job->lock);
    int64_t end = clock_ns() + GRACE_NS;
    for (int64_t left;
         watch_error(watch) == GSYNC_OK && !is_absent(watch, rank) && (left = end - clock_ns()) > 0;)
        thread_wait(&job->changed, &job->lock, left);
    char start[PREFIX_MAX], who[RANK_TEXT_MAX], why[CAUSE_TEXT_MAX];
    gsync_status status = is_absent(watch, rank)
                              ? explain_absence(watch, call, rank)
                              : FAIL_RANK(GSYNC_ERR_PEER, rank, "%s: rank %d lost its connection to %s: %s",
                                          prefix(call, start), watch->rank, watch_describe(watch, rank, who),
                                          socket_cause(cause, why));
    status = watch_fail_locked(watch, status);
    pthread_mutex_unlock(&job->lock);
    return status;
}

/* A long gap between two looks means that this process was stopped, and does not count as waiting. */
static void advance(struct stall *stall) {
    int64_t now = clock_ns();
    if (!stall->last) stall->last = now;
    stall->waited += min_ns(now - stall->last, LONGEST_GAP_NS);
    if (stall->unhurried) stall->excused = stall->waited;
    stall->look = min_ns(now - stall->last, LONGEST_LOOK_NS);
    stall->last = now;
}

/* A quick rank may form the group, and fail it, while this one is still forming it. */
static gsync_status check_failure(struct watch *watch, const struct call_id *call, struct stall *stall) {
    if (atomic_load(&watch->status) == GSYNC_OK) return GSYNC_OK;
    const struct watch_state *state = watch->state;
    bool graced = is_collective(call) ? call->number <= state->graced
                                      : call->kind == CALL_OPEN || state->graced == GRACE_FOR_ALL;
    stall->since_failure += stall->look;
    return graced && stall->since_failure < GRACE_NS ? GSYNC_OK : watch_error(watch);
}

gsync_status stall_check_failure(struct watch *watch, struct stall *stall) {
    advance(stall);
    pthread_mutex_lock(&watch->job->lock);
    uint64_t started = atomic_load(&watch->started);
    struct call_id call = {.number = started > atomic_load(&watch->finished) ? started : 0,
                           .kind = started ? CALL_SEND : CALL_OPEN};
    gsync_status status = check_failure(watch, &call, stall);
    pthread_mutex_unlock(&watch->job->lock);
    return status;
}

/* While many ranks leave, word of how far one came can be lost, and it may be found only by its closed port.
 * Whether it finished a collective is then for the rank that waits for it to tell. */
static bool may_have_finished(const struct watch *watch, int rank, int awaited) {
    enum fate fate = fate_of(watch, rank);
    return watch->state->standings[rank].left ||
           (rank != awaited && (fate == FATE_LEFT || fate == FATE_UNREACHABLE));
}

/* The rank whose absence this call cannot outlast, or NO_RANK. Data may still come unless it is `certain`. */
static int find_absentee(const struct watch *watch, const struct call_id *call, int awaited, bool *certain) {
    int absentee = NO_RANK;
    *certain = false;
    if (!is_collective(call) && awaited != NO_RANK) return is_absent(watch, awaited) ? awaited : NO_RANK;
    for (int rank = 0; rank < watch->size; rank++) {
        const struct standing *standing = &watch->state->standings[rank];
        if (rank == watch->rank) continue;
        if (!is_collective(call) && !is_absent(watch, rank)) return NO_RANK;
        *certain = is_collective(call) && standing->left && standing->finished < call->number;
        if (*certain) return rank;
        if (is_absent(watch, rank) && !(is_collective(call) && may_have_finished(watch, rank, awaited)))
            absentee = rank;
    }
    return absentee;
}

static gsync_status check_absence(struct watch *watch, const struct call_id *call, int awaited,
                                  struct stall *stall) {
    bool certain;
    int absentee = find_absentee(watch, call, awaited, &certain);
    if (absentee == NO_RANK) return GSYNC_OK;
    stall->since_absence += stall->look;
    bool left = watch->state->standings[absentee].left || fate_of(watch, absentee) == FATE_LEFT;
    bool may_have_sent = left && (is_collective(call) || stall->answered);
    if (!certain && stall->since_absence < (may_have_sent ? RESEND_NS : GRACE_NS)) return GSYNC_OK;
    return watch_fail_locked(watch, explain_absence(watch, call, absentee));
}

/* The dialler sees only that nobody answers. A shortage that passes, as the program closes files, is none. */
static gsync_status check_descriptors(struct watch *watch, const struct call_id *call, struct stall *stall) {
    errno = watch->job->lobby.starved;
    if (!errno) stall->since_shortage = 0;
    if (!errno || !atomic_exchange(&watch->state->awaits_connection, false)) return GSYNC_OK;
    if ((stall->since_shortage += stall->look) < GRACE_NS) return GSYNC_OK;
    char start[PREFIX_MAX];
    return watch_fail_locked(watch, FAIL_ERRNO("%s: cannot accept a connection", prefix(call, start)));
}

/* If any two ranks wait in different calls, so do two that are next to each other. */
static void compare_notes(struct watch *watch, const struct call_id *call, struct stall *stall) {
    if (!is_collective(call) || watch->size == 1 || stall->waited < FIRST_NOTE_NS ||
        stall->last < stall->next_note)
        return;
    stall->next_note = stall->last + NOTE_INTERVAL_NS;
    watch->state->stalled = *call;
    gossip_send(watch->job, watch->members[(watch->rank + 1) % watch->size],
                (struct notice){NOTICE_STALLED, .group = watch->id, .call = *call});
}

static void call_roll(struct watch *watch) {
    struct standing *standings = watch->state->standings;
    for (int rank = 0; rank < watch->size; rank++) standings[rank].answered = rank == watch->rank;
    gossip_flood(watch->job, (struct notice){NOTICE_WHERE, .group = watch->id}, NULL);
    int64_t end = clock_ns() + ROLL_CALL_NS, left;
    for (int rank = 0; rank < watch->size; rank++)
        while (!standings[rank].answered && !is_absent(watch, rank) && watch_error(watch) == GSYNC_OK &&
               (left = end - clock_ns()) > 0)
            thread_wait(&watch->job->changed, &watch->job->lock, left);
}

static bool is_laggard(const struct watch *watch, const struct call_id *call, int rank) {
    const struct standing *standing = &watch->state->standings[rank];
    if (rank == watch->rank || !is_collective(call)) return false;
    return standing->left ? standing->finished < call->number
                          : !standing->answered || standing->started < call->number;
}

static size_t describe_laggard(const struct watch *watch, int rank, const char *before, char *text,
                               size_t capacity) {
    const struct standing *standing = &watch->state->standings[rank];
    char who[RANK_TEXT_MAX], where[64] = "does not answer";
    if (standing->answered && standing->finished)
        snprintf(where, sizeof where, "is alive and last finished #%" PRIu64, standing->finished);
    else if (standing->answered) snprintf(where, sizeof where, "is alive and has finished no call");
    return (size_t)snprintf(text, capacity, "%s%s, which %s", before, watch_describe(watch, rank, who),
                            where);
}

static gsync_status time_out(struct watch *watch, const struct call_id *call, int awaited) {
    call_roll(watch);
    char start[PREFIX_MAX], list[(LAGGARDS_SHOWN + 1) * (RANK_TEXT_MAX + 80)] = "";
    int first = NO_RANK, count = 0;
    size_t length = 0;
    for (int rank = 0; rank < watch->size; rank++) {
        if (!is_laggard(watch, call, rank) || ++count > LAGGARDS_SHOWN) continue;
        if (count == 1) first = rank;
        length +=
            describe_laggard(watch, rank, count > 1 ? "; and " : "", list + length, sizeof list - length);
    }
    if (count > LAGGARDS_SHOWN)
        snprintf(list + length, sizeof list - length, "; and %d more", count - LAGGARDS_SHOWN);
    if (count == 0) first = awaited;
    if (count == 0 && awaited != NO_RANK) describe_laggard(watch, awaited, "", list, sizeof list);
    if (first == NO_RANK)
        snprintf(list, sizeof list,
                 is_collective(call) ? "data, though every rank has made the call" : "any rank");
    return watch_fail_locked(watch,
                             FAIL_RANK(GSYNC_ERR_TIMEOUT, first, "%s: timed out after %g s waiting for %s",
                                       prefix(call, start), seconds_of(watch->timeout_ns), list));
}

static gsync_status examine(struct watch *watch, const struct call_id *call, int rank, struct stall *stall) {
    if (atomic_load(&watch->status) != GSYNC_OK) return check_failure(watch, call, stall);
    TRY(check_absence(watch, call, rank, stall));
    TRY(check_descriptors(watch, call, stall));
    compare_notes(watch, call, stall);
    return stall->waited - stall->excused < watch->timeout_ns ? GSYNC_OK : time_out(watch, call, rank);
}

gsync_status watch_stalled(struct watch *watch, const struct call_id *call, int rank, struct stall *stall) {
    char start[PREFIX_MAX];
    advance(stall);
    if (thread_interrupted())
        return watch_fail(watch, FAIL(GSYNC_ERR_ABORTED, "%s: interrupted", prefix(call, start)));
    /* Most waits are over in moments, and should not meet the job thread at its lock. */
    if (stall->waited < NS_PER_MS && atomic_load(&watch->status) == GSYNC_OK) return GSYNC_OK;
    pthread_mutex_lock(&watch->job->lock);
    gsync_status status = examine(watch, call, rank, stall);
    pthread_mutex_unlock(&watch->job->lock);
    return status;
}
