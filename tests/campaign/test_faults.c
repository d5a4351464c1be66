/* The fault campaign:  test_campaign_faults [FIRST_SEED [RUNS [AT_ONCE]]]
 * In each run, real ranks make checked calls until a fault strikes at a random moment. With no arguments,
 * each fault strikes each transport once. */
#include <stdio.h>

#include "base/clock.h"
#include "campaign/seeds.h"
#include "campaign/verdict.h"
#include "support/ranks.h"

enum { STATUSES = GSYNC_ERR_STATE + 1 };

/* Shared by the processes that take turns at the seeds. */
static struct totals {
    atomic_int runs[WAYS][FAULTS], outcomes[FAULTS][STATUSES + 1], broken, skipped;
    _Atomic uint64_t calls;
    _Atomic int64_t slowest_notice_ns; /* of a kill */
} * totals;

static void count(const struct board *board, const struct observation *seen) {
    const struct script *script = &board->script;
    const struct report *witness = &board->reports[(script->victim + 1) % script->size];
    totals->runs[script->way][script->fault]++;
    totals->outcomes[script->fault][witness->stage == STAGE_DONE ? witness->status : STATUSES]++;
    totals->calls += witness->calls;
    for (int rank = 0; script->fault == FAULT_KILL && !script->early && rank < script->size; rank++) {
        int64_t notice = board->reports[rank].failed_at - seen->struck_at,
                slowest = totals->slowest_notice_ns;
        while (notice > slowest &&
               !atomic_compare_exchange_weak(&totals->slowest_notice_ns, &slowest, notice))
            continue;
    }
}

static void work(void) {
    struct site *site = site_open();
    for (uint64_t seed; seeds_next(&seed);) {
        struct script script = script_draw(seed);
        struct observation seen;
        if (!way_is_installed(script.way)) {
            totals->skipped++;
            continue;
        }
        const struct board *board = site_run(site, &script, &seen);
        const char *broken = verdict(board, &seen);
        count(board, &seen);
        totals->broken += broken != NULL;
        if (broken) verdict_explain(board, broken);
    }
    site_close(site);
}

static void print_totals(void) {
    printf("%-8s", "runs");
    for (int way = 0; way < WAYS; way++) printf(" %8s", WAY_NAMES[way]);
    printf("   what the next rank saw");
    for (int fault = 0; fault < FAULTS; fault++) {
        printf("\n%-8s", FAULT_NAMES[fault]);
        for (int way = 0; way < WAYS; way++) printf(" %8d", totals->runs[way][fault]);
        for (int status = 0; status <= STATUSES; status++)
            if (totals->outcomes[fault][status])
                printf("   %d %s", totals->outcomes[fault][status],
                       status < STATUSES ? gsync_status_name(status) : "ended by MPI");
    }
    printf("\n%llu collectives were checked, a kill was noticed within %.2f s, and %d runs broke a promise\n",
           (unsigned long long)totals->calls, (double)totals->slowest_notice_ns / NS_PER_S, totals->broken);
    if (totals->skipped) printf("skipped: %d runs need an MPI that is not installed\n", totals->skipped);
}

int main(int argc, char **argv) {
    totals = shared_zeroes(sizeof *totals);
    int status = seeds_run(argc, argv, PAIRINGS, 4, work);
    if (status != EXIT_SKIPPED) print_totals();
    return status == 1 || totals->broken ? 1 : totals->skipped ? EXIT_SKIPPED : status;
}
