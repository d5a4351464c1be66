/* What the library's cost model says of a float32 all-reduce:
 *
 *     cost_model HOSTS RANKS_PER_HOST BYTES LATENCY_NS OVERHEAD_NS NS_PER_BYTE
 *
 * Prints the algorithm, its microseconds, and the most peers on other hosts that any rank talks to. The
 * algorithm is the library's own choice, unless GRADSYNC_ALGORITHM names one. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/settings.h"
#include "collective/schedule/select.h"
#include "membership/job.h"

enum { HOSTS, RANKS_PER_HOST, BYTES, LATENCY, OVERHEAD, PER_BYTE, ARGUMENTS, CHUNK_BYTES = 256 << 10 };

struct estimate {
    gsync_algorithm algorithm;
    double ns;
    int peers;
};

/* Every block has the same partners, so the first is enough. */
static int count_remote_peers(const struct schedule *schedule, const struct problem *problem) {
    static int counted_by[JOB_MEMBERS_MAX];
    const int *host = problem->topology->host;
    struct shape shape = schedule->shape(problem);
    struct plan plan = {.dtype = problem->task->dtype};
    schedule->plan(problem, &shape, 0, &plan);
    int peers = 0;
    for (const struct step *step = plan.steps; step < plan.steps + plan.count; step++) {
        if (step->kind > STEP_RECV || host[step->peer] == host[problem->rank]) continue;
        peers += counted_by[step->peer] != problem->rank + 1;
        counted_by[step->peer] = problem->rank + 1;
    }
    plan_destroy(&plan);
    return peers;
}

static gsync_status add_rank(struct problem problem, const struct network *network,
                             struct estimate *estimate) {
    struct ladder ladders[LADDER_KINDS];
    for (int kind = 0; kind < LADDER_KINDS; kind++)
        TRY(ladder_create(problem.topology, problem.rank, kind, &ladders[kind]));
    problem.ladders = ladders;
    const struct schedule *schedule = schedule_named(estimate->algorithm, CALL_ALLREDUCE);
    if (!schedule) schedule = schedule_cheapest(&problem);
    int peers = count_remote_peers(schedule, &problem);
    *estimate = (struct estimate){schedule->algorithm, schedule->cost(&problem, network),
                                  peers > estimate->peers ? peers : estimate->peers};
    for (int kind = 0; kind < LADDER_KINDS; kind++) ladder_destroy(&ladders[kind]);
    return GSYNC_OK;
}

static gsync_status print_estimate(const double *given) {
    static int labels[JOB_MEMBERS_MAX];
    double ranks = given[HOSTS] * given[RANKS_PER_HOST];
    if (given[HOSTS] < 2 || given[RANKS_PER_HOST] < 1 || ranks > JOB_MEMBERS_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "expected 2 hosts or more, and at most %d ranks", JOB_MEMBERS_MAX);
    for (int rank = 0; rank < ranks; rank++) labels[rank] = rank / (int)given[RANKS_PER_HOST];
    int64_t named;
    struct topology topology;
    TRY(setting_number(SETTING_ALGORITHM, &named));
    TRY(topology_create(labels, (int)ranks, 0, &topology));
    struct task task = {
        .kind = CALL_ALLREDUCE, .dtype = GSYNC_F32, .count = (size_t)given[BYTES] / sizeof(float)};
    struct network network = {given[LATENCY], given[OVERHEAD], given[PER_BYTE], given[PER_BYTE] / 4};
    struct estimate estimate = {.algorithm = (gsync_algorithm)named};
    for (int rank = 0; rank < topology.size; rank++)
        TRY(add_rank((struct problem){&task, rank, &topology, .chunk_bytes = CHUNK_BYTES}, &network,
                     &estimate));
    topology_destroy(&topology);
    printf("%s %.1f %d\n", gsync_algorithm_name(estimate.algorithm), estimate.ns / 1000, estimate.peers);
    return GSYNC_OK;
}

int main(int argc, char **argv) {
    double given[ARGUMENTS];
    bool valid = argc == 1 + ARGUMENTS;
    for (int i = 0; valid && i < ARGUMENTS; i++) {
        char *end;
        given[i] = strtod(argv[1 + i], &end);
        valid = end > argv[1 + i] && !*end && given[i] >= 0 && given[i] < 1e15;
    }
    if (valid && print_estimate(given) == GSYNC_OK) return 0;
    fprintf(stderr, "%s\n",
            valid ? gsync_last_error()
                  : "usage: cost_model HOSTS RANKS_PER_HOST BYTES LATENCY_NS OVERHEAD_NS NS_PER_BYTE");
    return 2;
}
