/* Who drives a pass, and when. Buckets go strictly in the plan's order, whatever the order of the marks, so
 * all ranks make the same calls. */

#include "base/clock.h"
#include "base/thread.h"
#include "os/cpu.h"
#include "reducer/reducer.h"

static bool can_drive(const gsync_reducer *reducer) {
    const struct progress *progress = &reducer->progress;
    if (!progress->active || progress->done || progress->driving) return false;
    return progress->next_bucket == reducer->pass.layout->plan.bucket_count ||
           progress->unmarked[progress->next_bucket] == 0;
}

static gsync_status advance(gsync_reducer *reducer, size_t next) {
    const struct plan *plan = &reducer->pass.layout->plan;
    gsync_status status = next == 0 ? pass_open(reducer) : GSYNC_OK;
    if (status == GSYNC_OK && next < plan->bucket_count) status = bucket_run(reducer, &plan->buckets[next]);
    return reducer_fail_all(reducer, status);
}

/* Runs the next bucket, letting go of the mutex meanwhile. */
static void drive(gsync_reducer *reducer) {
    struct progress *progress = &reducer->progress;
    size_t next = progress->next_bucket;
    progress->driving = true;
    pthread_mutex_unlock(&reducer->mutex);
    gsync_status status = advance(reducer, next);
    pthread_mutex_lock(&reducer->mutex);
    progress->driving = false;
    progress->done = status != GSYNC_OK || ++progress->next_bucket >= reducer->pass.layout->plan.bucket_count;
    if (status != GSYNC_OK) error_save(status, &progress->error);
}

void *pass_thread(void *argument) {
    gsync_reducer *reducer = argument;
    /* This thread shares a core with the backward pass, and the link is idle while it waits for its turn. */
    cpu_request_short_slices();
    pthread_mutex_lock(&reducer->mutex);
    while (!reducer->stopping) {
        if (!reducer->progress.in_background || !can_drive(reducer)) {
            pthread_cond_wait(&reducer->work_arrived, &reducer->mutex);
            continue;
        }
        int64_t before = reducer->stats.communication_ns;
        drive(reducer);
        reducer->progress.background_ns += reducer->stats.communication_ns - before;
        pthread_cond_signal(&reducer->work_done);
    }
    pthread_mutex_unlock(&reducer->mutex);
    return NULL;
}

void pass_start_locked(gsync_reducer *reducer, const struct pass *pass, enum pass_start start) {
    struct progress *progress = &reducer->progress;
    const struct plan *plan = &pass->layout->plan;
    reducer->pass = *pass;
    progress->active = progress->finite = true;
    progress->done = false;
    progress->in_background =
        start == PASS_IN_BACKGROUND || (start == PASS_AS_MARKED && !reducer->settings.config.no_overlap);
    progress->next_bucket = 0;
    progress->background_ns = 0;
    progress->codec = CODEC_NONE;
    progress->error.status = GSYNC_OK;
    progress->step = pass->base && reducer->step ? reducer->step - 1 : reducer->step;
    for (size_t i = 0; i < plan->bucket_count; i++) {
        progress->unmarked[i] =
            start == PASS_AS_MARKED ? plan->buckets[i].slots * (size_t)reducer->space->devices : 0;
        if (progress->unmarked[i] == 0) reducer->stats.pending += bucket_pieces(reducer, &plan->buckets[i]);
    }
    if (start == PASS_IN_BACKGROUND) pthread_cond_signal(&reducer->work_arrived);
}

gsync_status pass_start(gsync_reducer *reducer, const struct pass *pass, enum pass_start start) {
    struct space *space = reducer->space;
    for (int device = 0; device < space->devices; device++)
        TRY(reducer_fail_all(reducer,
                             space->calls->record(space, device, &reducer->progress.written[device])));
    pthread_mutex_lock(&reducer->mutex);
    pass_start_locked(reducer, pass, start);
    pthread_mutex_unlock(&reducer->mutex);
    return GSYNC_OK;
}

void pass_mark_locked(gsync_reducer *reducer, size_t slot) {
    const struct plan *plan = &reducer->pass.layout->plan;
    size_t bucket = plan->slots[slot].bucket;
    if (--reducer->progress.unmarked[bucket]) return;
    reducer->stats.pending += bucket_pieces(reducer, &plan->buckets[bucket]);
    if (reducer->progress.in_background && can_drive(reducer)) pthread_cond_signal(&reducer->work_arrived);
}

/* The reducer's thread cannot run the caller's interrupt check, so the caller does. */
static void wait_for_thread(gsync_reducer *reducer) {
    thread_wait(&reducer->work_done, &reducer->mutex, CHECK_INTERVAL_NS);
    if (!reducer->progress.driving) return;
    pthread_mutex_unlock(&reducer->mutex);
    if (thread_interrupted()) gsync_group_abort(reducer->group, "interrupted");
    pthread_mutex_lock(&reducer->mutex);
}

/* A pass that ended early leaves events behind, and perhaps work that still touches the caller's memory. */
static void drop_events(gsync_reducer *reducer) {
    struct space *space = reducer->space;
    struct layout *layout = reducer->pass.layout;
    for (int device = 0; device < space->devices; device++)
        await_event(space, device, &reducer->progress.written[device]);
    for (size_t i = 0; !reducer->pass.from && i < layout_bindings(reducer, layout); i++)
        await_event(space, (int)(i / layout->plan.slot_count), &layout->bindings[i].written);
    space->calls->finish(space);
}

static void close_locked(gsync_reducer *reducer) {
    reducer->progress.active = reducer->progress.in_background = false;
    reducer->stats.pending = 0;
}

gsync_status pass_finish(gsync_reducer *reducer) {
    struct progress *progress = &reducer->progress;
    int64_t start = clock_ns();
    pthread_mutex_lock(&reducer->mutex);
    bool overlapped = progress->in_background;
    progress->in_background = false;
    int64_t waited = 0;
    if (progress->driving) {
        while (progress->driving) wait_for_thread(reducer);
        waited = clock_ns() - start;
    }
    while (!progress->done) drive(reducer);
    if (progress->background_ns > waited) reducer->stats.hidden_ns += progress->background_ns - waited;
    if (!reducer->pass.gathers) reducer->stats.codec = progress->codec;
    if (reducer->trace)
        trace_span(reducer->trace, TRACK_CALLER, overlapped ? "wait" : "sync", start, clock_ns(),
                   "\"step\":%llu", (unsigned long long)progress->step + 1);
    close_locked(reducer);
    pthread_mutex_unlock(&reducer->mutex);
    if (progress->error.status == GSYNC_OK) return GSYNC_OK;
    drop_events(reducer);
    return error_restore(&progress->error);
}

void end_marking_locked(gsync_reducer *reducer) {
    for (size_t i = 0; i < layout_bindings(reducer, &reducer->list); i++)
        reducer->list.bindings[i].marked = false;
    reducer->marking = false;
}

void pass_give_up(gsync_reducer *reducer) {
    struct progress *progress = &reducer->progress;
    pthread_mutex_lock(&reducer->mutex);
    bool whole = progress->active && reducer->pass.from, partial = progress->active && !whole;
    if (partial) {
        progress->in_background = false;
        if (progress->driving)
            gsync_group_abort(reducer->group, "a reducer gave up a step that it had begun");
        while (progress->driving) wait_for_thread(reducer);
        close_locked(reducer);
    }
    if (reducer->marking) end_marking_locked(reducer);
    pthread_mutex_unlock(&reducer->mutex);
    if (partial) drop_events(reducer);
    if (whole) pass_finish(reducer);
}

void pass_settle(gsync_reducer *reducer, bool keep_residual, bool count_step) {
    if (reducer_compresses(reducer)) reducer->space->calls->residual_settle(reducer->space, keep_residual);
    if (count_step) reducer_set_step(reducer, reducer->step + 1);
}

void parts_settle(gsync_reducer *reducer) {
    if (reducer->parts_end) pass_settle(reducer, !reducer->parts_overflowed, false);
    reducer->parts_end = 0;
    reducer->parts_overflowed = false;
}

gsync_status pass_complete(gsync_reducer *reducer) {
    gsync_status status = pass_finish(reducer);
    const struct pass *pass = &reducer->pass;
    if (pass->gathers) return status;
    bool keep = status == GSYNC_OK && reducer->progress.finite;
    if (pass->layout == &reducer->flat && !pass->from) {
        reducer->parts_overflowed |= !keep;
        reducer->parts_end = max_size(1, pass->base + pass->layout->plan.count);
    } else {
        pass_settle(reducer, keep, false);
    }
    if (status == GSYNC_OK && pass->base == 0) reducer_set_step(reducer, reducer->step + 1);
    return status;
}
