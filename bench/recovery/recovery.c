/* How long a group takes to form, and training stands still when rank 0 is lost:
 *
 *     gradsync run -n 4 --keep-going -- bench_recovery kill
 *     gradsync run -n 4 --keep-going -- bench_recovery stop
 *
 * A step is an all-reduce of 4 MiB. Times are of the slowest survivor; those of `stop` count from the end of
 * the silence limit, which is set to a second. All ranks must share a clock, and so a host. */
#include <gradsync.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { COUNT = 1 << 20, WARM_STEPS = 20, SILENCE_MS = 1000 };

static float gradients[COUNT];

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static void check(gsync_status status) {
    if (status == GSYNC_OK) return;
    fprintf(stderr, "%s\n", gsync_last_error());
    exit(1);
}

static gsync_status step(gsync_group *group) {
    return gsync_allreduce(group, gradients, gradients, COUNT, GSYNC_F32, GSYNC_SUM);
}

int main(int count, char **arguments) {
    bool stop = count == 2 && strcmp(arguments[1], "stop") == 0;
    gsync_group_config config = {sizeof config, .silence_ms = SILENCE_MS};
    gsync_group *group, *survivors;
    double forming[2] = {now_ms()};
    check(gsync_group_create(&config, &group));
    forming[1] = now_ms();
    check(gsync_allreduce(group, forming, forming, 2, GSYNC_F64, GSYNC_MAX));
    if (gsync_world_size(group) < 3 || (!stop && (count != 2 || strcmp(arguments[1], "kill") != 0))) {
        fprintf(stderr, "usage: bench_recovery kill|stop, on three ranks or more\n");
        return 2;
    }
    for (int i = 0; i < WARM_STEPS; i++) check(step(group));
    double victim[] = {getpid(), now_ms()};
    check(gsync_broadcast(group, victim, 2, GSYNC_F64, 0));
    if (gsync_rank(group) == 0) raise(stop ? SIGSTOP : SIGKILL);

    double start = victim[1] + (stop ? SILENCE_MS : 0), times[3];
    while (step(group) == GSYNC_OK) continue;
    times[0] = now_ms() - start;
    check(gsync_group_shrink(group, &survivors));
    gsync_group_destroy(group);
    times[1] = now_ms() - start;
    check(step(survivors));
    times[2] = now_ms() - start;

    check(gsync_allreduce(survivors, times, times, 3, GSYNC_F64, GSYNC_MAX));
    if (gsync_rank(survivors) == 0) {
        printf("formed in %.0f ms from the last rank's start\n", forming[1] - forming[0]);
        printf("%s: named after %.0f ms, shrunk after %.0f ms, next step done after %.0f ms\n", arguments[1],
               times[0], times[1], times[2]);
        if (stop) kill((pid_t)victim[0], SIGKILL);
    }
    gsync_group_destroy(survivors);
    return 0;
}
