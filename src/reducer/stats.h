/* What a reducer has measured. Its mutex guards this. */
#ifndef REDUCER_STATS_H
#define REDUCER_STATS_H

#include <gradsync/group.h>

#include "kernels/codec.h"

enum { LATENCIES_KEPT = 4096 };

struct stats {
    uint64_t operations, pending;
    uint64_t bytes_before, bytes_after, sent_bytes;
    double bus_bytes;
    int64_t communication_ns, hidden_ns;
    gsync_algorithm algorithm;
    enum codec codec;
    float latencies_s[LATENCIES_KEPT]; /* a ring */
};

struct operation {
    int64_t start, end;
    size_t bytes_before, bytes_after, sent_bytes;
    gsync_algorithm algorithm;
};

void stats_add(struct stats *stats, const struct operation *operation, int ranks);

#endif
