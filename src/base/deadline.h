/* Time limits that stand still while the process is stopped, so that a job which is suspended and
 * resumed as a whole does not time out. */
#ifndef BASE_DEADLINE_H
#define BASE_DEADLINE_H

#include <poll.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/error.h"

/* A longer gap between two looks at the clock is taken for a stop, and the rest of it is not counted. */
#define LONGEST_GAP_NS (500 * NS_PER_MS)

struct deadline {
    int64_t limit, spent, last;
    /* May be NULL. Once it is not GSYNC_OK, waits end as if interrupted. */
    const _Atomic gsync_status *cancel;
};

struct deadline deadline_in(int64_t ns);

/* Call it at least every CHECK_INTERVAL_NS. */
bool deadline_passed(struct deadline *deadline);

static inline bool deadline_cancelled(const struct deadline *deadline) {
    return deadline->cancel && atomic_load(deadline->cancel) != GSYNC_OK;
}

/* One slice of a wait: polls `fds` for at most `ns` and CHECK_INTERVAL_NS. GSYNC_OK means look, and go on.
 * GSYNC_ERR_TIMEOUT and GSYNC_ERR_ABORTED come with a general message, for the caller to improve on. */
gsync_status deadline_poll(struct deadline *deadline, struct pollfd *fds, size_t count, int64_t ns);

/* How long to wait before trying again: short at first, so that ranks started together meet at once. */
int64_t deadline_pause(const struct deadline *deadline);

static inline double seconds_of(int64_t ns) { return (double)ns / NS_PER_S; }

#endif
