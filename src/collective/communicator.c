#include "collective/communicator.h"

#include "collective/mean.h"
#include "collective/schedule/select.h"

/* Loopback TCP has no wire to keep busy, and is fastest with fewer calls. */
enum { MESSAGE_BYTES = 256 << 10, LOOPBACK_MESSAGE_BYTES = 512 << 10 };

gsync_status communicator_check_algorithm(const struct communicator *communicator,
                                          gsync_algorithm algorithm) {
    const struct team *team = &communicator->team;
    if (algorithm != GSYNC_ALGORITHM_DIRECT || team->size == 1 || team_is_in_shared_memory(team))
        return GSYNC_OK;
    return FAIL(GSYNC_ERR_UNSUPPORTED,
                "the algorithm is direct, which needs all ranks in shared memory: use auto");
}

gsync_status communicator_create(struct health *health, const gsync_group_config *config,
                                 struct communicator *communicator) {
    struct team *team = &communicator->team;
    TRY(team_create(health, config, team));
    TRY(communicator_check_algorithm(communicator, config->algorithm));
    if (team->size == 1) return GSYNC_OK;
    if (team_is_in_shared_memory(team)) TRY(direct_create(team, &communicator->direct));
    if (communicator->direct) communicator->small_below = direct_small_bytes(communicator->direct) + 1;
    for (int kind = 0; kind < LADDER_KINDS; kind++)
        TRY(ladder_create(&team->topology, team->rank, kind, &communicator->ladders[kind]));
    if (config->local_group_size)
        TRY(topology_create(team->topology.host, team->size, config->local_group_size,
                            &communicator->local_groups));
    return executor_create(team, &communicator->executor);
}

void communicator_destroy(struct communicator *communicator) {
    executor_destroy(communicator->executor);
    topology_destroy(&communicator->local_groups);
    for (int kind = 0; kind < LADDER_KINDS; kind++) ladder_destroy(&communicator->ladders[kind]);
    direct_destroy(communicator->direct);
    team_destroy(&communicator->team);
}

static void note_algorithm(struct communicator *communicator, const struct task *task,
                           gsync_algorithm algorithm) {
    if (task->kind != CALL_BARRIER)
        atomic_store_explicit(&communicator->last_algorithm, algorithm, memory_order_relaxed);
}

/* `schedule` is the one that was named, or NULL. */
static gsync_status run_schedule(struct communicator *communicator, const struct task *task,
                                 const struct schedule *schedule) {
    const struct team *team = &communicator->team;
    size_t usual = team_is_on_loopback(team) ? LOOPBACK_MESSAGE_BYTES : MESSAGE_BYTES;
    size_t chunk = team->config.chunk_bytes ? team->config.chunk_bytes : usual;
    struct problem problem = {task, team->rank, &team->topology, communicator->ladders, chunk};
    if (schedule == &HIERARCHICAL && team->config.local_group_size)
        problem.topology = &communicator->local_groups;
    if (!schedule) schedule = schedule_cheapest(&problem);
    note_algorithm(communicator, task, schedule->algorithm);
    /* So that a rank in a schedule and one in a direct collective still meet. */
    if (communicator->direct) TRY(direct_check(communicator->direct, &task->id));
    gsync_status status =
        executor_run(communicator->executor, schedule, &problem, communicator->direct != NULL);
    return status == GSYNC_OK ? status : health_fail(team->health, status);
}

gsync_status communicator_run(struct communicator *communicator, const struct task *task) {
    if (communicator->team.size == 1) {
        if (task->count > 0 && task->send != task->recv)
            memcpy(task->recv, task->send, task->count * dtype_size(task->dtype));
        return GSYNC_OK;
    }
    if (is_narrow_mean(task->dtype, task->op) && task->count > 0) return mean_run(communicator, task);
    const struct schedule *named = task->id.algorithm ? schedule_named(task->id.algorithm, task->kind) : NULL;
    if (named || !communicator->direct || task->kind == CALL_ALLTOALLV)
        return run_schedule(communicator, task, named);
    note_algorithm(communicator, task, GSYNC_ALGORITHM_DIRECT);
    return direct_run(communicator->direct, task);
}
