#include "base/deadline.h"

#include "base/thread.h"

static const int64_t LONGEST_PAUSE_NS = 250 * NS_PER_MS;

struct deadline deadline_in(int64_t ns) {
    return (struct deadline){.limit = ns, .last = clock_ns()};
}

int64_t deadline_advance(struct deadline *deadline) {
    int64_t now = clock_ns();
    if (deadline->last) deadline->spent += min_ns(now - deadline->last, LONGEST_GAP_NS);
    deadline->last = now;
    return deadline->spent;
}

gsync_status deadline_poll(struct deadline *deadline, struct pollfd *fds, size_t count, int64_t ns) {
    if (thread_interrupted() || deadline_cancelled(deadline))
        return FAIL(GSYNC_ERR_ABORTED, "interrupted while waiting for other ranks");
    if (deadline_passed(deadline))
        return FAIL(GSYNC_ERR_TIMEOUT, "timed out after %g s", seconds_of(deadline->limit));
    struct timespec slice = clock_timespec(min_ns(ns, CHECK_INTERVAL_NS));
    if (ppoll(fds, count, &slice, NULL) < 0)
        for (size_t i = 0; i < count; i++) fds[i].revents = 0;
    return GSYNC_OK;
}

int64_t deadline_pause(const struct deadline *deadline) {
    return min_ns(NS_PER_MS + deadline->spent / 8, LONGEST_PAUSE_NS);
}
