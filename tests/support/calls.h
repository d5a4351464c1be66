/* Seeded random collectives, checked against a scalar reference. */
#ifndef SUPPORT_CALLS_H
#define SUPPORT_CALLS_H

#include "support/ranks.h"

struct calls {
    uint64_t seed; /* the same on all ranks; each call advances it */
    size_t largest_count;
    bool any_order;   /* use values whose sums are exact, for algorithms that leave the sum tree */
    const int *hosts; /* by rank, equal for ranks of one host; NULL if there is one */
};

/* Makes one collective of a random kind, type, operation, count and root. Each rank chooses for itself
 * whether it works in place, blocks, and uses shared buffers. If the call succeeds, a wrong result or a
 * stray write ends the rank; if it fails, its status is returned. */
gsync_status random_call(gsync_group *group, struct calls *calls);

#endif
