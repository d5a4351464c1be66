/* A deterministic simulator, in the manner of FoundationDB's, for the membership state machine. It runs the
 * library's own code for every rank, in simulated time, over a model of TCP. A seed fixes the job, its
 * network and its faults, so a failure can be replayed. */
#ifndef SIMULATOR_SIMULATOR_H
#define SIMULATOR_SIMULATOR_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum { VIOLATION_MAX = 256 };

struct simulation_result {
    char violation[VIOLATION_MAX]; /* the first property that did not hold, or empty */
    int ranks, shrinks, moves;
    bool majority_checked, outage_checked; /* the schedule met the conditions of these properties */
    int64_t simulated_ns;
    uint64_t events;
};

/* Runs the schedule of `seed`. `trace` may be NULL. */
struct simulation_result simulate(uint64_t seed, FILE *trace);

#endif
