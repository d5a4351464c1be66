#include "base/backoff.h"

#include <sched.h>

#include "base/clock.h"
#include "base/thread.h"

enum { UNTIMED_SPINS = 64 };

/* Waking from sleep takes tens of microseconds, so after a millisecond it adds only a few percent. */
static const struct {
    int64_t spin_ns, yield_ns;
} PHASES[] = {
    [WAIT_DEDICATED] = {30 * NS_PER_US, NS_PER_MS},
    [WAIT_OVERSUBSCRIBED] = {0, NS_PER_MS},
    [WAIT_THROTTLED] = {0, 5 * NS_PER_US},
};

/* The library's own threads share a core with the trainer's computation. Yielding to it gives away a
 * whole time slice, while a sleeper that is woken gets the core back at once. */
static const int64_t BACKGROUND_YIELD_NS = 50 * NS_PER_US;

bool backoff_spin(struct backoff *backoff) {
    if (backoff->wait_policy == WAIT_DEDICATED && backoff->spins++ < UNTIMED_SPINS) {
        cpu_relax();
        return true;
    }
    int64_t now = clock_ns();
    if (!backoff->began) backoff->began = now;
    backoff->waited = now - backoff->began;
    if (backoff->waited < PHASES[backoff->wait_policy].spin_ns) {
        cpu_relax();
        return true;
    }
    if (backoff->waited >= PHASES[backoff->wait_policy].yield_ns) return false;
    if (thread_is_background() &&
        (backoff->wait_policy == WAIT_DEDICATED || backoff->waited >= BACKGROUND_YIELD_NS))
        return false;
    sched_yield();
    backoff->waited = clock_ns() - backoff->began; /* another thread may have run for a whole time slice */
    return true;
}

int64_t backoff_nap(const struct backoff *backoff) {
    int64_t nap = backoff->waited / 8;
    return nap < CHECK_INTERVAL_NS ? nap + 1 : CHECK_INTERVAL_NS;
}
