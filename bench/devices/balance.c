/* A compute-bound kernel on two host devices of one pinned thread each: how it scales, and how soon the
 * measured policy finds the best split when two rival threads leave one device a third of its core. */
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "measure.h"

enum { COUNT = 400000, ROUNDS = 200, RUNS = 5, RIVALS = 2 };

static float values[COUNT];
static int cpus[2];
static atomic_bool finished;

static gsync_coordinator *open_pinned(int devices) {
    gsync_coordinator *coordinator;
    must(gsync_coordinator_create(NULL, &coordinator));
    for (int d = 0; d < devices; d++)
        must(gsync_coordinator_add_device(
            coordinator,
            &(gsync_device_config){sizeof(gsync_device_config), .threads = 1, .cpus = &cpus[d]}));
    iterate(coordinator, (gsync_argument){.data = values}, 0, 0, NULL,
            NULL); /* compiles, and measures nothing */
    return coordinator;
}

static double run_once(gsync_coordinator *coordinator, const gsync_assignment *split,
                       gsync_operation_result *result) {
    return iterate(coordinator, (gsync_argument){.data = values}, COUNT, ROUNDS, split, result);
}

static double typical(gsync_coordinator *coordinator, const gsync_assignment *split) {
    double seconds[RUNS];
    for (int run = 0; run < RUNS; run++) seconds[run] = run_once(coordinator, split, NULL);
    return median(seconds, RUNS);
}

static void *rival(void *argument) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpus[1], &set);
    sched_setaffinity(0, sizeof set, &set);
    while (!finished) continue;
    return argument;
}

static void measure_scaling(void) {
    gsync_coordinator *one = open_pinned(1), *two = open_pinned(2);
    double alone = typical(one, NULL), together = typical(two, NULL);
    printf("one device %.1f ms, two devices %.1f ms: %.2fx\n", 1e3 * alone, 1e3 * together, alone / together);
    gsync_coordinator_destroy(one);
    gsync_coordinator_destroy(two);
}

static void measure_balance(void) {
    gsync_coordinator *fixed = open_pinned(2), *learning = open_pinned(2);
    double best = INFINITY;
    for (size_t percent = 15; percent <= 35; percent += 5) {
        size_t slow = COUNT * percent / 100;
        double seconds =
            typical(fixed, (gsync_assignment[]){{.count = COUNT - slow}, {COUNT - slow, .count = slow}});
        printf("fixed, slow device %zu%%: %.1f ms\n", percent, 1e3 * seconds);
        best = fmin(best, seconds);
    }
    for (int run = 1; run <= RUNS; run++) {
        gsync_operation_result result = GSYNC_INIT(gsync_operation_result);
        double seconds = run_once(learning, NULL, &result);
        printf("measured run %d, slow device %.1f%%: %.1f ms, %+.1f%% on the best fixed split\n", run,
               100.0 * (double)result.devices[1].count / COUNT, 1e3 * seconds, 100 * (seconds / best - 1));
    }
    gsync_coordinator_destroy(fixed);
    gsync_coordinator_destroy(learning);
}

int main(void) {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    if (CPU_COUNT(&allowed) < 2) return fputs("this needs two cores\n", stderr), 1;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) /* the first and the last are seldom one core's two threads */
        if (CPU_ISSET(cpu, &allowed)) cpus[1] = cpu;
    while (!CPU_ISSET(cpus[0], &allowed)) cpus[0]++;
    measure_scaling();

    pthread_t rivals[RIVALS];
    for (int r = 0; r < RIVALS; r++)
        if (pthread_create(&rivals[r], NULL, rival, NULL) != 0)
            return fputs("cannot start a thread\n", stderr), 1;
    measure_balance();
    finished = true;
    for (int r = 0; r < RIVALS; r++) pthread_join(rivals[r], NULL);
    return 0;
}
