#include "collective/timing.h"

#include <stdlib.h>

/* Buffers may never repeat, so a step ends after STEP_CALLS_MAX calls at the latest. */
enum { MARKS = HISTORY_BATCHES + 1, STEP_CALLS_MAX = 1 << STEP_BUFFER_BITS };

struct timing *timing_create(int ranks, int64_t now) {
    struct timing *timing = calloc(1, sizeof *timing + (size_t)ranks * sizeof *timing->wait_ns_by_rank);
    if (!timing) return NULL;
    timing->latest.clock_ns = now;
    timing->step.creator = pthread_self();
    return timing;
}

/* Marks the end of every batch that precedes `call`. Calls that measure nothing never come here, so this may
 * have many batches to catch up on. */
static void advance(struct timing *timing, uint64_t call) {
    for (int level = 0; level < HISTORY_LEVELS; level++) {
        uint64_t round_up = (UINT64_C(1) << level) - 1;
        uint64_t first = (timing->latest_call + round_up) >> level, end = (call + round_up) >> level;
        if (first >= end) break;
        for (uint64_t batch = end - first > MARKS ? end - MARKS : first; batch < end; batch++)
            timing->marks[level][batch % MARKS] = timing->latest;
    }
    timing->latest_call = call;
}

static void count_step(struct timing *timing) {
    struct step_counter *step = &timing->step;
    uint64_t hash = (uintptr_t)timing->output * UINT64_C(0x9e3779b97f4a7c15); /* Fibonacci hashing */
    struct step_buffer *seen = &step->buffers[hash >> (64 - STEP_BUFFER_BITS)];
    bool blocks_program = !timing->is_queued && pthread_equal(pthread_self(), step->creator);
    bool repeats = seen->address == timing->output && seen->step == timing->latest.steps;
    if (blocks_program || repeats || ++step->calls >= STEP_CALLS_MAX) {
        timing->latest.steps++;
        step->calls = 0;
    }
    *seen = (struct step_buffer){timing->output, timing->latest.steps};
}

static void add_to_history(struct timing *timing, uint64_t call, int64_t began, int64_t ended) {
    advance(timing, call);
    if (call != timing->step.counted_call && !timing->step.is_explicit) count_step(timing);
    timing->step.counted_call = call;
    timing->latest.inside_ns += ended - began;
    timing->latest.clock_ns = ended;
}

void timing_begin_step(struct timing *timing, uint64_t calls) {
    advance(timing, calls + 1);
    timing->step.is_explicit = true;
    timing->latest.steps++;
}

void timing_add_wait(struct timing *timing, uint64_t call, int peer, const struct backoff *wait) {
    counter_add(&timing->wait_ns_by_rank[peer], (uint64_t)wait->waited);
    counter_add(&timing->wait_ns, (uint64_t)wait->waited);
    if (!timing->call_began) add_to_history(timing, call, wait->began, wait->began + wait->waited);
}

void timing_begin_call(struct timing *timing, int64_t now) {
    timing->call_began = now;
    timing->wait_ns_before_call = atomic_load_explicit(&timing->wait_ns, memory_order_relaxed);
}

int64_t timing_end_call(struct timing *timing, uint64_t call, int64_t now) {
    int64_t waited =
        (int64_t)(atomic_load_explicit(&timing->wait_ns, memory_order_relaxed) - timing->wait_ns_before_call);
    int64_t rest = now - timing->call_began - waited;
    if (rest > 0) counter_add(&timing->transfer_ns, (uint64_t)rest);
    add_to_history(timing, call, timing->call_began, now);
    timing->call_began = 0;
    return waited;
}

void timing_get_history(struct timing *timing, uint64_t calls, struct call_history *history) {
    advance(timing, calls + 1);
    *history = (struct call_history){0};
    for (int level = 0; level < HISTORY_LEVELS; level++)
        for (int age = 0; age < history_batches(calls, level); age++) {
            uint64_t batch = (calls >> level) - (uint64_t)age;
            const struct timing_mark *end = &timing->marks[level][batch % MARKS],
                                     *start = &timing->marks[level][(batch - 1) % MARKS];
            history->batches[level][age] = (struct call_batch){(float)(end->inside_ns - start->inside_ns),
                                                               (float)(end->clock_ns - start->clock_ns),
                                                               (uint32_t)(end->steps - start->steps)};
        }
}
