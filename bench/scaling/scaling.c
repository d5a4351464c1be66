/* Whether time and memory grow faster than the data, from a usual size to ten times that:
 *
 *     gradsync run -n 2 -- bench_scaling [WORD]
 *
 * WORD picks the workloads whose names hold it. Exits 1 if one grows too fast. */
#include <err.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "workloads.h"

/* The two sizes take turns, since the speed of a virtual machine drifts. */
enum { TURNS = 3, WARM_STEPS = 2, LEAST_STEPS = 3 };

/* Short steps are repeated for so long. */
static const double LEAST_MS = 100;

/* The smaller run gets more help from the caches, and memory comes in huge pages. */
static const double MOST_TIME_GROWTH = 1.5 * FACTOR, MEMORY_SLACK_MIB = 4;

struct cost {
    double ms, mib;
};

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static double peak_resident_mib(void) {
    static const char FIELD[] = "VmHWM:";
    FILE *status = fopen("/proc/self/status", "re");
    if (!status) err(1, "/proc/self/status");
    double kib = 0;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (strncmp(line, FIELD, strlen(FIELD)) == 0) kib = strtod(line + strlen(FIELD), NULL);
    fclose(status);
    return kib / 1024;
}

/* What earlier runs freed goes back to the kernel first, or this one would use it unseen. */
static double reset_peak(void) {
    malloc_trim(0);
    FILE *file = fopen("/proc/self/clear_refs", "we");
    if (!file || fputs("5", file) < 0 || fclose(file) != 0) err(1, "/proc/self/clear_refs");
    return peak_resident_mib();
}

static double largest(const struct run *run, double value) {
    check(gsync_allreduce(run->group, &value, &value, 1, GSYNC_F64, GSYNC_MAX));
    return value;
}

static double time_step(struct run *run) {
    run_refill(run);
    check(gsync_barrier(run->group));
    double start = now_ms();
    run->workload->step(run);
    return largest(run, now_ms() - start);
}

static struct cost measure(struct run *run) {
    double before = reset_peak(), best = 0, spent = 0;
    if (run->workload->prepare) run->workload->prepare(run);
    for (int i = 0; i < WARM_STEPS; i++) time_step(run);
    for (int i = 0; i < LEAST_STEPS || spent < LEAST_MS; i++) {
        double ms = time_step(run);
        if (i == 0 || ms < best) best = ms;
        spent += ms;
    }
    return (struct cost){best, largest(run, peak_resident_mib() - before)};
}

static bool is_linear(struct cost usual, struct cost large) {
    return large.ms <= MOST_TIME_GROWTH * usual.ms && large.mib <= FACTOR * usual.mib + MEMORY_SLACK_MIB;
}

static void print_row(const char *name, struct cost usual, struct cost large) {
    printf("%-38s %8.2f %8.1f %6.1fx %8.1f %8.1f ", name, usual.ms, large.ms, large.ms / usual.ms, usual.mib,
           large.mib);
    if (usual.mib >= 1) printf("%6.1fx", large.mib / usual.mib);
    else printf("%7s", "-");
    puts(is_linear(usual, large) ? "" : "  MISSED");
    fflush(stdout);
}

int main(int argc, char **argv) {
    struct buffers buffers = buffers_allocate();
    int rows = 0, missed = 0;
    for (const struct workload *workload = WORKLOADS; workload->name; workload++) {
        if (argc > 1 && !strcasestr(workload->name, argv[1])) continue;
        struct cost costs[2] = {0};
        bool prints = false;
        for (int turn = 0; turn < 2 * TURNS; turn++) {
            int large = turn % 2;
            struct run run = run_open(workload, buffers, large ? FACTOR : 1);
            struct cost cost = measure(&run);
            if (turn < 2 || cost.ms < costs[large].ms) costs[large].ms = cost.ms;
            if (cost.mib > costs[large].mib) costs[large].mib = cost.mib;
            prints = gsync_rank(run.group) == 0;
            run_close(&run);
        }
        if (rows++ == 0 && prints)
            printf("%-38s %8s %8s %7s %8s %8s %7s\n", "", "ms", "at 10x", "growth", "MiB", "at 10x",
                   "growth");
        if (prints) print_row(workload->name, costs[0], costs[1]);
        missed += prints && !is_linear(costs[0], costs[1]);
    }
    if (rows == 0) errx(2, "no workload's name holds \"%s\"", argv[1]);
    return missed ? 1 : 0;
}
