/* What a reducer has measured. The reducer's mutex guards it. */
#ifndef REDUCER_STATS_H
#define REDUCER_STATS_H

#include <gradsync/reducer.h>

#include "compress/compression.h"

enum { LATENCIES_KEPT = 4096 };

struct reducer_counters {
    uint64_t operations, pending;
    uint64_t bytes_before, bytes_after, sent_bytes;
    double bus_bytes;
    int64_t communication_ns, hidden_ns;
    gsync_algorithm algorithm;
    gsync_device_path device_path;
    const struct compressor *compressor; /* of the last step, or NULL */
    float latencies_s[LATENCIES_KEPT];   /* a ring buffer */
};

/* The measurements of one collective. */
struct collective_timing {
    int64_t start, end;
    size_t bytes_before, bytes_after, sent_bytes;
    gsync_algorithm algorithm;
};

void stats_add(struct reducer_counters *stats, const struct collective_timing *timing, int ranks);

#endif
