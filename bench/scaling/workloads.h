/* The work whose growth is measured. A call that fails ends the program. */
#ifndef SCALING_WORKLOADS_H
#define SCALING_WORKLOADS_H

#include <gradsync.h>

/* The usual sizes, and how many times larger the second run is. */
enum { ELEMENTS = 10000000, TENSORS = 1600, REQUESTS = 1000, SHARED_BUFFERS = 5000, FACTOR = 10 };

/* The user's buffers, which are large enough for any run, and resident before it starts. */
struct buffers {
    float *values, *spare;
    gsync_tensor *tensors;
    gsync_request **requests;
};

struct run {
    const struct workload *workload;
    struct buffers buffers;
    size_t elements, parts;
    int64_t part_elements;
    gsync_group *group;
    gsync_reducer *reducer;
    gsync_optimizer *optimizer;
    gsync_coordinator *coordinator;
};

/* It has `elements` floats in `parts` tensors or requests. Both grow, unless `same_parts`. */
struct workload {
    const char *name;
    size_t elements, parts;
    void (*prepare)(struct run *run); /* may be NULL */
    void (*step)(struct run *run);
    bool same_parts;
    gsync_transport transport;
    gsync_reducer_config config;
};

/* The last has no name. */
extern const struct workload WORKLOADS[];

void check(gsync_status status);

struct buffers buffers_allocate(void);

/* Collective. Each run has a group of its own. */
struct run run_open(const struct workload *workload, struct buffers buffers, size_t factor);
void run_close(struct run *run);

/* Writes new gradients, as a backward pass does. */
void run_refill(const struct run *run);

#endif
