/* The fault campaign:  test_campaign_faults [FIRST_SEED [RUNS [AT_ONCE]]]
 * In each run, real ranks make checked calls until a fault strikes at a random moment. With no arguments,
 * each fault strikes each transport once. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "campaign/verdict.h"
#include "support/ranks.h"

enum { STATUSES = GSYNC_ERR_STATE + 1 };

/* Shared by the processes that take turns at the seeds. */
static struct totals {
    _Atomic uint64_t next_seed;
    uint64_t end_seed;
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

_Noreturn static void work(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    struct site *site = site_open();
    for (uint64_t seed; (seed = totals->next_seed++) < totals->end_seed;) {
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
    exit(0);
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

static uint64_t argument(int argc, char **argv, int index, uint64_t fallback) {
    if (index >= argc) return fallback;
    char *end;
    uint64_t value = strtoull(argv[index], &end, 10);
    if (end > argv[index] && !*end && (value > 0 || index == 1) && value < INT32_MAX) return value;
    fprintf(stderr, "usage: %s [FIRST_SEED [RUNS [AT_ONCE]]]\n", argv[0]);
    exit(2);
}

int main(int argc, char **argv) {
    totals = mmap(NULL, sizeof *totals, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(totals != MAP_FAILED);
    totals->next_seed = argument(argc, argv, 1, 0);
    totals->end_seed = totals->next_seed + argument(argc, argv, 2, PAIRINGS);
    for (uint64_t left = argument(argc, argv, 3, 4); left > 0; left--) {
        pid_t worker = fork();
        CHECK(worker >= 0);
        if (worker == 0) work();
    }
    bool failed = false, skipped = false;
    for (int status; wait(&status) > 0;) {
        if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED) skipped = true;
        else failed |= status != 0;
    }
    if (!skipped) print_totals();
    return failed || totals->broken ? 1 : skipped || totals->skipped ? EXIT_SKIPPED : 0;
}
