/* How every wait in the library passes its time: spin, then yield, then sleep. */
#ifndef BASE_BACKOFF_H
#define BASE_BACKOFF_H

#include <stdbool.h>
#include <stdint.h>

enum wait_policy {
    WAIT_DEDICATED,      /* each rank has a core */
    WAIT_OVERSUBSCRIBED, /* more ranks than cores: whoever we wait for may need ours, so yield at once */
    WAIT_THROTTLED       /* a CPU quota binds: even yielding would spend what the others need */
};

/* Start from {.pace = ...}, and again whenever there is progress. */
struct backoff {
    enum wait_policy wait_policy;
    unsigned spins;
    int64_t began, waited; /* zero in the first microsecond or so, which reads no clock */
};

/* Tells the core that this is a spin loop. */
static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Spins or yields once. False means that the caller should sleep instead. */
bool backoff_spin(struct backoff *backoff);

/* How long to sleep when nothing will wake us: short enough to add little to the wait so far. */
int64_t backoff_nap(const struct backoff *backoff);

#endif
