/* What the two programs that mpirun starts share. Their arguments name the scenarios to run. */
#ifndef MPI_SCENARIOS_H
#define MPI_SCENARIOS_H

#include <stdio.h>
#include <stdlib.h>

#include "base/types.h"
#include "support/calls.h"

struct scenario {
    const char *name;
    void (*run)(void);
};

#define SCENARIO(name) \
    { #name, name }

static inline void run_scenarios(const struct scenario *scenarios, char **names) {
    for (; *names; names++) {
        const struct scenario *scenario = scenarios;
        while (scenario->name && strcmp(scenario->name, *names) != 0) scenario++;
        CHECK(scenario->name);
        scenario->run();
    }
}

static inline gsync_transport transport_of(const gsync_group *group) {
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    CHECK_OK(gsync_group_get_stats(group, &stats));
    return stats.transport;
}

static inline void make_random_calls(gsync_group *group, uint64_t seed, int count, size_t largest_count) {
    struct calls calls = {.seed = seed, .largest_count = largest_count};
    for (int i = 0; i < count; i++) CHECK_OK(random_call(group, &calls));
}

#endif
