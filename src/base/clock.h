#ifndef BASE_CLOCK_H
#define BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define NS_PER_US INT64_C(1000)
#define NS_PER_MS INT64_C(1000000)
#define NS_PER_S INT64_C(1000000000)

/* Returns the nanoseconds of the monotonic clock. */
int64_t clock_ns(void);

static inline int64_t min_ns(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max_ns(int64_t a, int64_t b) { return a > b ? a : b; }

struct timespec clock_timespec(int64_t ns);

/* Sleeps for the whole time, even if signals arrive. */
void clock_sleep(int64_t ns);

#endif
