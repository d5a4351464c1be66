/* What a reducer has measured. The reducer's mutex guards it. */
#ifndef REDUCER_STATS_H
#define REDUCER_STATS_H

#include <gradsync/reducer.h>

#include "compress/compression.h"

enum { LATENCIES_KEPT = 4096 };

struct reducer_counters {
    gsync_reducer_stats totals; /* only the counts, the algorithm and the device path; the rest is derived */
    double bus_bytes;
    int64_t communication_ns, hidden_ns;

    const struct compressor *compressor; /* of the last step, or NULL */
    float latencies_s[LATENCIES_KEPT];   /* a ring buffer */
};

/* The measurements of one collective. */
struct collective_timing {
    int64_t start, end;
    size_t bytes_before, bytes_after, sent_bytes;
    gsync_algorithm algorithm;
};

void stats_add(struct reducer_counters *counters, const struct collective_timing *timing, int ranks);

#endif
