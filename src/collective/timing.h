/* Where a rank's time in collectives goes: to waiting for peers, or to moving data. Only the thread that runs
 * the collectives writes this, and any thread may read the atomic totals.
 *
 * A small call in shared memory takes about as long as a few clock reads, so it is not timed. Its waits count
 * all the same, because a wait reads the clock anyway once it has lasted about a microsecond. */
#ifndef COLLECTIVE_TIMING_H
#define COLLECTIVE_TIMING_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/backoff.h"

/* The history divides the calls into batches by their numbers, so a batch means the same calls on every rank.
 * Level k has batches of 2^k calls, and keeps the latest HISTORY_BATCHES. */
enum { HISTORY_LEVELS = 11, HISTORY_BATCHES = 63 };

struct call_batch {
    float inside_ns;  /* spent in the calls */
    float elapsed_ns; /* also between them; right only if this batch and the one before measured something */
    uint32_t steps;
};

/* Each level starts with its newest complete batch. */
struct call_history {
    struct call_batch batches[HISTORY_LEVELS][HISTORY_BATCHES];
};

/* Returns how many batches a level holds after so many calls. */
static inline int history_batches(uint64_t calls, int level) {
    return calls >> level < HISTORY_BATCHES ? (int)(calls >> level) : HISTORY_BATCHES;
}

struct timing_mark {
    int64_t inside_ns; /* in all calls so far */
    int64_t clock_ns;  /* when the latest measurement ended */
    uint64_t steps;
};

/* Overlapped calls do not hold up the program, so one delay of a rank shows in each of them, until the
 * program waits and the ranks fall into line again. A step is the calls between two such waits. Only
 * different steps are independent evidence, so they are counted, among the calls that measure something:
 *
 *   - A blocking call on the thread that created the group is a step of its own.
 *   - Any other call may be overlapped, since PyTorch's work queue makes blocking calls on its own thread.
 *     It begins a step if it writes to the same buffer as an earlier call of this step, which the program
 * must then have waited for. Each of DDP's buckets is such a buffer.
 *   - A reducer says where its steps begin, and neither rule applies. */
enum { STEP_BUFFER_BITS = 8 };

struct step_counter {
    pthread_t creator;
    bool is_explicit;
    unsigned calls;        /* in this step */
    uint64_t counted_call; /* a call may wait several times, but counts once */
    struct step_buffer {
        const void *address;
        uint64_t step;
    } buffers[1 << STEP_BUFFER_BITS]; /* a direct-mapped cache */
};

struct timing {
    /* The group sets these two for the running call. */
    const void *output;
    bool is_queued;

    _Atomic uint64_t wait_ns, transfer_ns;
    int64_t call_began; /* 0 unless a timed call is running */
    uint64_t wait_ns_before_call;

    uint64_t latest_call; /* `latest` includes it, and the marks of all earlier calls are written */
    struct timing_mark latest;
    struct timing_mark marks[HISTORY_LEVELS][HISTORY_BATCHES + 1]; /* rings of `latest` at each batch's end */

    struct step_counter step;

    _Atomic uint64_t wait_ns_by_rank[];
};

/* Returns NULL if there is no memory. The caller frees it with free. */
struct timing *timing_create(int ranks, int64_t now);

/* Records a wait for `peer` that has just ended, in call number `call`. */
void timing_add_wait(struct timing *timing, uint64_t call, int peer, const struct backoff *wait);

/* These enclose a timed call. All its time but the waits counts as moving data. The second returns the
 * nanoseconds of those waits. */
void timing_begin_call(struct timing *timing, int64_t now);
int64_t timing_end_call(struct timing *timing, uint64_t call, int64_t now);

/* Says that a step begins, after `calls` calls. */
void timing_begin_step(struct timing *timing, uint64_t calls);

/* `calls` have finished, and none is running. */
void timing_get_history(struct timing *timing, uint64_t calls, struct call_history *history);

/* Adds to a counter that has one writer, and so needs no atomic read-modify-write. */
static inline void counter_add(_Atomic uint64_t *counter, uint64_t amount) {
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

#endif
