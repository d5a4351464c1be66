#include "reducer/tuner.h"

#include <math.h>

#include "base/log.h"
#include "group/group.h"

/* The first step of an algorithm also opens its connections and faults in its buffers, so one step would
 * mislead. */
enum { STEPS_EACH = 3 };

static void add_candidate(struct algorithm_tuner *tuner, gsync_algorithm algorithm) {
    tuner->candidates[tuner->candidate_count++] = algorithm;
}

gsync_status algorithm_tuner_init(struct algorithm_tuner *tuner, const gsync_group *group, int interval) {
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    TRY(gsync_group_get_stats(group, &stats));
    *tuner = (struct algorithm_tuner){.interval = interval};
    add_candidate(tuner, GSYNC_ALGORITHM_AUTO);
    if (stats.transport == GSYNC_TRANSPORT_SHM) add_candidate(tuner, GSYNC_ALGORITHM_DIRECT);
    add_candidate(tuner, GSYNC_ALGORITHM_DOUBLING);
    add_candidate(tuner, GSYNC_ALGORITHM_HALVING);
    add_candidate(tuner, GSYNC_ALGORITHM_TREE);
    /* A local group size that the user set may cut across the sum tree, which would change the bits. */
    if (stats.hosts > 1 && stats.hosts < gsync_world_size(group) &&
        group_config(group)->local_group_size == 0)
        add_candidate(tuner, GSYNC_ALGORITHM_HIERARCHICAL);
    return GSYNC_OK;
}

/* A rank's time includes its wait for slower ranks, so the least time of any rank measures the algorithm
 * best. */
static gsync_status choose(struct algorithm_tuner *tuner, gsync_group *group) {
    TRY(gsync_allreduce(group, tuner->cost, tuner->cost, (size_t)tuner->candidate_count, GSYNC_F64,
                        GSYNC_MIN));
    int best = 0;
    for (int i = 0; i < tuner->candidate_count; i++) {
        log_line(LOG_DEBUG, "reducer: %s takes %.3g ns a byte", gsync_algorithm_name(tuner->candidates[i]),
                 tuner->cost[i]);
        if (tuner->cost[i] < tuner->cost[best]) best = i;
    }
    log_line(LOG_INFO, "reducer: the fastest algorithm is %s", gsync_algorithm_name(tuner->candidates[best]));
    return group_set_algorithm(group, tuner->candidates[best]);
}

gsync_status algorithm_tuner_begin_step(struct algorithm_tuner *tuner, gsync_group *group) {
    int64_t trial_steps = (int64_t)tuner->candidate_count * STEPS_EACH;
    if (tuner->step == trial_steps + tuner->interval) tuner->step = 0;
    int64_t step = tuner->step++;
    if (step == 0)
        for (int i = 0; i < tuner->candidate_count; i++) tuner->cost[i] = INFINITY;
    else if (step <= trial_steps && tuner->step_bytes) {
        double *cost = &tuner->cost[(step - 1) / STEPS_EACH];
        *cost = fmin(*cost, (double)tuner->step_ns / (double)tuner->step_bytes);
    }
    tuner->step_ns = 0;
    tuner->step_bytes = 0;
    if (step < trial_steps) return group_set_algorithm(group, tuner->candidates[step / STEPS_EACH]);
    return step == trial_steps ? choose(tuner, group) : GSYNC_OK;
}
