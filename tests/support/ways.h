/* Runs a test's ranks once for each way that a call can take. */
#ifndef SUPPORT_WAYS_H
#define SUPPORT_WAYS_H

#include "support/ranks.h"

/* Directly in shared memory, by a schedule over its rings, and over TCP. */
static inline void run_each_way(struct ranks ranks, void (*body)(struct rank *self)) {
    run_ranks(ranks, body);
    ranks.config.algorithm = GSYNC_ALGORITHM_HALVING;
    run_ranks(ranks, body);
    ranks.config.algorithm = GSYNC_ALGORITHM_AUTO;
    ranks.config.transport = GSYNC_TRANSPORT_TCP;
    run_ranks(ranks, body);
}

#endif
