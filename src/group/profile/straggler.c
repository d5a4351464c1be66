#include "group/profile/straggler.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"

/* The chance of naming any rank when none is late by more than the margin. */
static const double SIGNIFICANCE = 0.005;

/* The margin is the largest of these three. Equal machines differ by a percent or two. Overlapped calls can
 * end a little sooner on some ranks of a tree than on others. And the work inside small calls is not timed.
 */
static const double MARGIN_OF_WORK = 0.025, MARGIN_OF_ELAPSED = 0.01, MARGIN_NS_PER_CALL = 5000;

/* A rank must have been late in one of the newest batches, so that one that has recovered is soon cleared. */
enum { RECENT_BATCHES = 4 };

struct lateness {
    int late_batches;
    uint64_t steps; /* that this rank has counted, which may be too few */
    bool is_recent;
    double late_ns, others_work_ns;
};

/* Returns the fewest heads in `tosses` that a fair coin reaches with at most this probability. */
static int critical_count(int tosses, double probability) {
    double term = ldexp(1, -tosses), tail = term;
    int heads = tosses;
    for (; tail <= probability; heads--) {
        term *= (double)heads / (tosses - heads + 1);
        tail += term;
    }
    return heads + 1;
}

static int ascending(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* Returns the median of the sorted values without one copy of `own`. */
static double median_of_others(const float *sorted, int count, float own) {
    int lower = (count - 2) / 2, upper = (count - 1) / 2;
    return ((double)sorted[lower + (sorted[lower] >= own)] + sorted[upper + (sorted[upper] >= own)]) / 2;
}

static void add_batch(const struct call_history *histories, int ranks, int level, int age, float *sorted,
                      struct lateness *by_rank) {
    /* A rank that never waits may have measured nothing, so the time comes from the one that measured most.
     */
    struct call_batch longest = histories[0].batches[level][age];
    for (int rank = 0; rank < ranks; rank++) {
        const struct call_batch *batch = &histories[rank].batches[level][age];
        sorted[rank] = batch->inside_ns;
        if (batch->inside_ns > longest.inside_ns) longest = *batch;
    }
    qsort(sorted, (size_t)ranks, sizeof *sorted, ascending);
    double least_margin = fmax(MARGIN_OF_ELAPSED * longest.elapsed_ns, ldexp(MARGIN_NS_PER_CALL, level));
    for (int rank = 0; rank < ranks; rank++) {
        float own = histories[rank].batches[level][age].inside_ns;
        double others = median_of_others(sorted, ranks, own), work = longest.elapsed_ns - others;
        bool late = others - own > fmax(MARGIN_OF_WORK * work, least_margin);
        by_rank[rank].late_batches += late;
        by_rank[rank].steps += histories[rank].batches[level][age].steps;
        by_rank[rank].is_recent |= late && age < RECENT_BATCHES;
        by_rank[rank].late_ns += others - own;
        by_rank[rank].others_work_ns += work;
    }
}

/* The batches of one step share their noise, so the effective sample size is at most the number of steps. */
static int independent_trials(const struct lateness *by_rank, int ranks, int batches) {
    uint64_t steps = 0;
    for (int rank = 0; rank < ranks; rank++)
        if (by_rank[rank].steps > steps) steps = by_rank[rank].steps;
    return steps < (uint64_t)batches ? (int)steps : batches;
}

/* Of several ranks that pass the test, this names the latest. */
static void test_level(const struct lateness *by_rank, int ranks, int level, int batches,
                       gsync_straggler *straggler) {
    int trials = independent_trials(by_rank, ranks, batches);
    if (trials == 0) return;
    double needed = (double)critical_count(trials, SIGNIFICANCE / HISTORY_LEVELS / ranks) * batches / trials;
    for (int rank = 0; rank < ranks; rank++) {
        const struct lateness *found = &by_rank[rank];
        double seconds = found->late_ns / NS_PER_S;
        if (found->late_batches < needed || !found->is_recent || seconds <= straggler->wait_seconds) continue;
        straggler->rank = rank;
        straggler->calls = (uint64_t)batches << level;
        straggler->wait_seconds = seconds;
        straggler->slowdown = found->late_ns / fmax(found->others_work_ns, 1);
    }
}

gsync_status straggler_find(const struct call_history *histories, int ranks, uint64_t calls,
                            gsync_straggler *straggler) {
    *straggler = (gsync_straggler){.size = sizeof *straggler, .rank = NO_RANK};
    if (ranks < 2) return GSYNC_OK;
    float *sorted = malloc((size_t)ranks * sizeof *sorted);
    struct lateness *by_rank = malloc((size_t)ranks * sizeof *by_rank);
    bool has_memory = sorted && by_rank;
    for (int level = 0; has_memory && level < HISTORY_LEVELS && straggler->rank == NO_RANK; level++) {
        int batches = history_batches(calls, level);
        for (int rank = 0; rank < ranks; rank++) by_rank[rank] = (struct lateness){0};
        for (int age = 0; age < batches; age++) add_batch(histories, ranks, level, age, sorted, by_rank);
        test_level(by_rank, ranks, level, batches, straggler);
    }
    free(sorted);
    free(by_rank);
    return has_memory ? GSYNC_OK : FAIL_MEMORY("the search for a straggler");
}
