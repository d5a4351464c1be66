/* The time limit of a wait. Time in which the process is stopped does not count, so a job that is suspended
 * and resumed as a whole does not time out. No clock says when a process was stopped. Instead a waiter looks
 * at the clock at least every CHECK_INTERVAL_NS, and a much longer gap between two looks is taken for a stop.
 */
#ifndef BASE_DEADLINE_H
#define BASE_DEADLINE_H

#include <poll.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/error.h"

/* A gap between two looks at the clock counts for at most this long. */
#define LONGEST_GAP_NS (500 * NS_PER_MS)

/* A deadline whose `last` is zero starts at its first use, so {.limit = ns} costs nothing until a wait is
 * long. */
struct deadline {
    int64_t limit, spent, last;
    /* This may be NULL. Once it is not GSYNC_OK, waits end as if they were interrupted. */
    const _Atomic gsync_status *cancel;
};

/* Returns a deadline that starts now. */
struct deadline deadline_in(int64_t ns);

/* Looks at the clock, and returns the time spent so far. */
int64_t deadline_advance(struct deadline *deadline);

static inline bool deadline_passed(struct deadline *deadline) {
    return deadline_advance(deadline) >= deadline->limit;
}

static inline bool deadline_cancelled(const struct deadline *deadline) {
    return deadline->cancel && atomic_load(deadline->cancel) != GSYNC_OK;
}

/* Polls `fds` once, for at most `ns` and at most CHECK_INTERVAL_NS. On GSYNC_OK the caller looks for what it
 * awaits, and calls again. GSYNC_ERR_TIMEOUT and GSYNC_ERR_ABORTED come with a general message, which the
 * caller may replace with a better one. */
gsync_status deadline_poll(struct deadline *deadline, struct pollfd *fds, size_t count, int64_t ns);

/* Returns how long to wait before a retry. It is short at first, so that ranks which were started together
 * find each other at once. */
int64_t deadline_pause(const struct deadline *deadline);

static inline double seconds_of(int64_t ns) { return (double)ns / NS_PER_S; }

#endif
