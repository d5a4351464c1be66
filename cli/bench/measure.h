/* Times one collective at one size, and checks what it returns. */
#ifndef CLI_BENCH_MEASURE_H
#define CLI_BENCH_MEASURE_H

#include <gradsync/group.h>

enum collective {
    COLLECTIVE_ALLREDUCE,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_REDUCE,
    COLLECTIVE_ALLGATHER,
    COLLECTIVE_GATHER,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_SCATTER,
    COLLECTIVE_ALLTOALL,
    COLLECTIVE_BARRIER,
    COLLECTIVE_COUNT
};

struct workload {
    enum collective collective;
    gsync_dtype dtype;
    bool shared;       /* buffers come from gsync_alloc */
    int64_t budget_ns; /* about how long to spend on one size */
};

/* Times are the slowest rank's. */
struct measurement {
    size_t bytes; /* of the larger buffer: what was asked for, rounded up to whole elements and parts */
    int calls;
    double median_us, p99_us;
    double algorithm_bandwidth, bus_bandwidth; /* bytes a second */
    gsync_algorithm algorithm;
};

const char *measure_collective_name(int collective);

/* Collective. Exits with an error after a failure or a wrong result. */
struct measurement measure(gsync_group *group, const struct workload *workload, size_t bytes);

#endif
