/* simulate FIRST COUNT   runs the schedules of COUNT seeds, and lists those that fail
 * simulate SEED          replays one, with a trace */
#include <inttypes.h>
#include <stdlib.h>

#include "base/deadline.h"
#include "simulator/simulator.h"

static int run_many(uint64_t first, uint64_t count) {
    uint64_t failed = 0, events = 0, majorities = 0, outages = 0, shrinks = 0, moves = 0, large = 0;
    double seconds = 0;
    for (uint64_t seed = first; seed < first + count; seed++) {
        struct simulation_result result = simulate(seed, NULL);
        if (*result.violation)
            printf("seed %" PRIu64 ", %d ranks: %s\n", seed, result.ranks, result.violation);
        failed += *result.violation != '\0';
        events += result.events;
        majorities += result.majority_checked;
        outages += result.outage_checked;
        shrinks += (uint64_t)result.shrinks;
        moves += (uint64_t)result.moves;
        large += result.ranks > 16;
        seconds += seconds_of(result.simulated_ns);
    }
    printf("%" PRIu64 " of %" PRIu64 " schedules failed\n", failed, count);
    printf("%" PRIu64 " had a majority that must go on, %" PRIu64 " only short outages, %" PRIu64
           " over 16 ranks\n",
           majorities, outages, large);
    printf("%" PRIu64 " shrinks, %" PRIu64 " moves, %" PRIu64 " events, %.0f simulated hours\n", shrinks,
           moves, events, seconds / 3600);
    return failed > 0;
}

int main(int count, char **arguments) {
    if (count == 2) return *simulate(strtoull(arguments[1], NULL, 10), stdout).violation != '\0';
    if (count == 3) return run_many(strtoull(arguments[1], NULL, 10), strtoull(arguments[2], NULL, 10));
    fputs("usage: simulate SEED | simulate FIRST COUNT\n", stderr);
    return 2;
}
