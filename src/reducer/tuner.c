#include "reducer/tuner.h"

#include "base/log.h"
#include "group/group.h"

static void add_candidate(struct algorithm_tuner *tuner, gsync_algorithm algorithm) {
    tuner->candidates[tuner->trials.candidate_count++] = algorithm;
}

gsync_status algorithm_tuner_init(struct algorithm_tuner *tuner, const gsync_group *group, int interval) {
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    TRY(gsync_group_get_stats(group, &stats));
    /* A rank's time includes its wait for slower ranks, so the least time of any rank measures best. */
    *tuner = (struct algorithm_tuner){.trials = {.interval = interval, .pooling = GSYNC_MIN, .margin = 1}};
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

static void log_trials(const struct algorithm_tuner *tuner, gsync_algorithm fastest) {
    for (int i = 0; i < tuner->trials.candidate_count; i++)
        log_line(LOG_DEBUG, "reducer: %s takes %.3g ns a byte", gsync_algorithm_name(tuner->candidates[i]),
                 tuner->trials.costs[i]);
    log_line(LOG_INFO, "reducer: the fastest algorithm is %s", gsync_algorithm_name(fastest));
}

gsync_status algorithm_tuner_begin_step(struct algorithm_tuner *tuner, gsync_group *group) {
    struct autotuner *trials = &tuner->trials;
    bool was_trial = trials->trial != NULL;
    if (tuner->step_bytes) autotuner_record(trials, (double)tuner->step_ns / (double)tuner->step_bytes);
    tuner->step_ns = 0;
    tuner->step_bytes = 0;
    int candidate;
    TRY(autotuner_next(trials, group, &candidate));
    if (was_trial && !trials->trial) log_trials(tuner, tuner->candidates[candidate]);
    return was_trial || trials->trial ? group_set_algorithm(group, tuner->candidates[candidate]) : GSYNC_OK;
}
