/* The recovery campaign:  test_campaign_recovery [FIRST_SEED [RUNS [AT_ONCE]]]
 * In each run, real ranks train through an outage that heals, over a long link, or through a second fault
 * during the recovery from a first. Lost ranks are restarted, and the run ends when all train together again.
 * With no arguments, there is one run of each kind. */
#include <stdio.h>

#include "base/clock.h"
#include "campaign/recovery/supervisor.h"
#include "campaign/seeds.h"
#include "support/test.h"

static struct totals { atomic_int runs[KINDS], restarts[KINDS], losses[KINDS], broken[KINDS]; } * totals;

static void explain(const struct logbook *logbook, const char *broken) {
    const struct scenario *scenario = &logbook->scenario;
    printf("seed %llu, %s: %s\n    victims %d and %d%s; host %d cut for %d ms; round trip %d ms\n",
           (unsigned long long)scenario->seed, KIND_NAMES[scenario->kind], broken, scenario->victim,
           scenario->second_victim, scenario->on_return ? ", on the first's return" : "", scenario->cut_host,
           (int)(scenario->outage_ns / NS_PER_MS), (int)(scenario->round_trip_ns / NS_PER_MS));
    for (int rank = 0; rank < scenario->size; rank++) {
        const struct rank_log *log = &logbook->ranks[rank];
        printf("    rank %d on host %d: step %llu among %d, %d starts, %d shrinks, %d losses: %s\n", rank,
               scenario->host_of[rank], (unsigned long long)log->step, log->size, log->starts, log->shrinks,
               log->losses, log->last_error);
    }
    fflush(stdout);
}

static void work(void) {
    struct supervisor *supervisor = supervisor_open();
    for (uint64_t seed; seeds_next(&seed);) {
        struct scenario scenario = scenario_draw(seed);
        const struct logbook *logbook;
        const char *broken = supervisor_run(supervisor, &scenario, &logbook);
        totals->runs[scenario.kind]++;
        totals->broken[scenario.kind] += broken != NULL;
        for (int rank = 0; rank < scenario.size; rank++) {
            totals->restarts[scenario.kind] += logbook->ranks[rank].starts - 1;
            totals->losses[scenario.kind] += logbook->ranks[rank].losses;
        }
        if (broken) explain(logbook, broken);
    }
    supervisor_close(supervisor);
}

int main(int argc, char **argv) {
    totals = shared_zeroes(sizeof *totals);
    int status = seeds_run(argc, argv, KINDS, KINDS, work), broken = 0;
    if (status == EXIT_SKIPPED) return status;
    printf("%-18s %6s %9s %14s %16s\n", "", "runs", "restarts", "ranks cut off", "broken promises");
    for (int kind = 0; kind < KINDS; kind++) {
        printf("%-18s %6d %9d %14d %16d\n", KIND_NAMES[kind], totals->runs[kind], totals->restarts[kind],
               totals->losses[kind], totals->broken[kind]);
        broken += totals->broken[kind];
    }
    return broken ? 1 : status;
}
