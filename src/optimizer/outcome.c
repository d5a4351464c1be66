#include "optimizer/outcome.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "optimizer/optimizer.h"

uint64_t outcome_file_key(bool loads, const char *path) {
    return hash_bytes(path ? path : "", path ? strlen(path) : 0, loads) | CALL_KEY_FILES;
}

void outcome_forget(struct call_outcome *outcome) {
    free(outcome->records);
    outcome->records = NULL;
    outcome->is_inherited = false;
    outcome->state = OUTCOME_NONE;
}

static gsync_status apply(gsync_optimizer *optimizer) {
    struct call_outcome *outcome = &optimizer->outcome;
    return outcome->records ? checkpoint_restore(optimizer, &outcome->selection) : GSYNC_OK;
}

/* A load is applied again, since a rank that was ahead may have accumulated in the meantime. */
bool outcome_answers(gsync_optimizer *optimizer, uint64_t key, gsync_status *status) {
    struct call_outcome *outcome = &optimizer->outcome;
    bool is_local =
        (outcome->state == OUTCOME_OWED || outcome->state == OUTCOME_OFFERED) && outcome->key == key;
    if (outcome->state == OUTCOME_PREPARED) outcome_forget(outcome);
    if (outcome->state != OUTCOME_NONE) outcome->state = OUTCOME_RETURNED;
    if (!is_local) {
        outcome->interrupted = key;
        return false;
    }
    *status = apply(optimizer);
    if (*status == GSYNC_OK) *status = error_restore(&outcome->result);
    return true;
}

gsync_status outcome_commit(gsync_optimizer *optimizer, uint64_t key, gsync_status agreed, char *records,
                            const struct state_selection *selection) {
    struct call_outcome *outcome = &optimizer->outcome;
    outcome_forget(outcome);
    outcome->state = OUTCOME_PREPARED;
    outcome->key = key;
    error_save(agreed, &outcome->result);
    outcome->records = records;
    if (records) outcome->selection = *selection;

    TRY(optimizer_barrier(optimizer));
    outcome->state = OUTCOME_RETURNED;
    outcome->count++;
    outcome->interrupted = CALL_KEY_NONE;
    TRY(apply(optimizer));
    return error_restore(&outcome->result);
}

/* A program may take over a lost rank's micro-batches before it repeats a sync, so that repeat stays owed. */
void outcome_note_accumulation(struct call_outcome *outcome) {
    if (outcome->state == OUTCOME_OFFERED ||
        (outcome->state == OUTCOME_OWED && outcome->key != CALL_KEY_SYNC))
        outcome->state = OUTCOME_RETURNED;
}

static struct optimizer_position position_of(const gsync_optimizer *optimizer) {
    const struct call_outcome *outcome = &optimizer->outcome;
    const gsync_reducer *reducer = optimizer->backend.reducer;
    bool prepared = outcome->state == OUTCOME_PREPARED;
    return (struct optimizer_position){
        .outcomes = outcome->count,
        .step = optimizer->step,
        .reducer_step = reducer ? reducer_steps(reducer) : 0,
        .pending = optimizer->buffers.pending,
        .interrupted = outcome->interrupted,
        .repeats_calls = optimizer->config.repeats_calls,
        .awaited = prepared || outcome->state == OUTCOME_OWED ? outcome->count + prepared : 0,
        .awaited_key = outcome->key,
        .awaited_status = (uint64_t)outcome->result.status,
        .committed = optimizer->committed};
}

/* Outcomes count before steps, because a load may set the step back. */
static bool is_behind(const struct optimizer_position *a, const struct optimizer_position *b) {
    return a->outcomes != b->outcomes ? a->outcomes < b->outcomes : a->step < b->step;
}

static struct optimizer_position furthest_of(const struct optimizer_position *positions, int ranks) {
    struct optimizer_position total = positions[0];
    for (int rank = 1; rank < ranks; rank++)
        if (is_behind(&total, &positions[rank])) total = positions[rank];
    total.awaited = 0;
    for (const struct optimizer_position *rank = positions; rank < positions + ranks; rank++) {
        if (rank->awaited && rank->awaited == total.outcomes) {
            total.awaited = rank->awaited;
            total.awaited_key = rank->awaited_key;
            total.awaited_status = rank->awaited_status;
        }
        total.repeats_calls |= rank->repeats_calls;
        if (is_behind(rank, &total)) continue;
        total.pending |= rank->pending;
        if (rank->interrupted) total.interrupted = rank->interrupted;
        if (rank->reducer_step > total.reducer_step) total.reducer_step = rank->reducer_step;
    }
    return total;
}

static gsync_status find_furthest(gsync_optimizer *optimizer, struct optimizer_position *furthest) {
    struct optimizer_position own = position_of(optimizer);
    TRY(optimizer_allgather(optimizer, &own, optimizer->positions, sizeof own));
    *furthest = furthest_of(optimizer->positions, optimizer->channel.ranks);
    return GSYNC_OK;
}

/* A new rank takes the trainer's state from a survivor, which may be one that has yet to repeat the call. */
static void offer_to_new_rank(struct call_outcome *outcome, const struct optimizer_position *furthest) {
    gsync_status status = (gsync_status)furthest->awaited_status;
    if (status != GSYNC_OK) error_set(NO_RANK, "this call failed on the other ranks before this one joined");
    error_save(status, &outcome->result);
    outcome->key = furthest->awaited_key;
    outcome->is_inherited = true;
    outcome->state = OUTCOME_OFFERED;
}

/* Some programs save or load on all ranks after every move, rather than repeat the call that failed. A rank
 * that is owed the outcome cannot tell, and answers locally, so the ranks ahead must then do the same. They
 * can if they were interrupted in another call: a program that repeats would make that one first. Otherwise
 * no rank can tell, and the late rank's next call is a new one unless the config says that it is a repeat. */
gsync_status outcome_catch_up(gsync_optimizer *optimizer, bool is_new, struct optimizer_position *furthest) {
    struct call_outcome *outcome = &optimizer->outcome;
    TRY(find_furthest(optimizer, furthest));
    bool is_late = outcome->state == OUTCOME_PREPARED && furthest->outcomes == outcome->count + 1;
    bool expects_repeat =
        furthest->repeats_calls || (furthest->interrupted && furthest->interrupted != furthest->awaited_key);
    outcome->count = furthest->outcomes;
    if (is_late) {
        outcome->state = expects_repeat ? OUTCOME_OWED : OUTCOME_RETURNED;
        outcome->interrupted = CALL_KEY_NONE;
        return apply(optimizer);
    }
    if (outcome->state == OUTCOME_PREPARED) outcome_forget(outcome);
    if (outcome->state == OUTCOME_OFFERED) outcome->state = OUTCOME_RETURNED;
    if (!furthest->awaited || !expects_repeat || furthest->interrupted == furthest->awaited_key)
        return GSYNC_OK;
    if (is_new) offer_to_new_rank(outcome, furthest);
    else if (outcome->state == OUTCOME_RETURNED && (furthest->interrupted || outcome->is_inherited))
        outcome->state = OUTCOME_OFFERED;
    return GSYNC_OK;
}
