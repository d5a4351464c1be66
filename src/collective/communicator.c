#include "collective/communicator.h"

#include "collective/mean.h"
#include "collective/schedule/select.h"

/* Loopback TCP has no wire to keep busy, and is fastest with fewer calls. */
enum { MESSAGE_BYTES = 256 << 10, LOOPBACK_MESSAGE_BYTES = 512 << 10 };

gsync_status communicator_check_algorithm(const struct communicator *comm, gsync_algorithm algorithm) {
    const struct team *team = &comm->team;
    if (algorithm != GSYNC_ALGORITHM_DIRECT || team->size == 1 || team_is_in_shared_memory(team))
        return GSYNC_OK;
    return FAIL(GSYNC_ERR_UNSUPPORTED,
                "the algorithm is direct, which needs all ranks in shared memory: use auto");
}

gsync_status communicator_create(struct health *health, const gsync_group_config *config,
                                 struct communicator *comm) {
    struct team *team = &comm->team;
    TRY(team_create(health, config, team));
    TRY(communicator_check_algorithm(comm, config->algorithm));
    if (team->size == 1) return GSYNC_OK;
    if (team_is_in_shared_memory(team)) TRY(shm_collectives_create(team, &comm->direct));
    if (comm->direct) comm->small_below = shm_small_bytes(comm->direct) + 1;
    for (int kind = 0; kind < TREE_KINDS; kind++)
        TRY(reduction_tree_create(&team->topology, team->rank, kind, &comm->trees[kind]));
    if (config->local_group_size)
        TRY(topology_create(team->topology.host, team->size, config->local_group_size, &comm->local_groups));
    return executor_create(team, &comm->executor);
}

void communicator_destroy(struct communicator *comm) {
    executor_destroy(comm->executor);
    topology_destroy(&comm->local_groups);
    for (int kind = 0; kind < TREE_KINDS; kind++) reduction_tree_destroy(&comm->trees[kind]);
    shm_collectives_destroy(comm->direct);
    team_destroy(&comm->team);
}

static void note_algorithm(struct communicator *comm, const struct collective_args *args,
                           gsync_algorithm algorithm) {
    if (args->kind != CALL_BARRIER)
        atomic_store_explicit(&comm->last_algorithm, algorithm, memory_order_relaxed);
}

/* `schedule` is the one that was named, or NULL. */
static gsync_status run_schedule(struct communicator *comm, const struct collective_args *args,
                                 const struct schedule *schedule) {
    const struct team *team = &comm->team;
    size_t usual = team_is_on_loopback(team) ? LOOPBACK_MESSAGE_BYTES : MESSAGE_BYTES;
    size_t chunk = team->config.chunk_bytes ? team->config.chunk_bytes : usual;
    struct schedule_args params = {args, team->rank, &team->topology, comm->trees, chunk};
    if (schedule == &HIERARCHICAL && team->config.local_group_size) params.topology = &comm->local_groups;
    if (!schedule) schedule = schedule_cheapest(&params);
    note_algorithm(comm, args, schedule->algorithm);
    /* So that a rank in a schedule and one in a direct collective still meet. */
    if (comm->direct) TRY(shm_barrier(comm->direct, &args->signature));
    gsync_status status = executor_run(comm->executor, schedule, &params, comm->direct != NULL);
    return status == GSYNC_OK ? status : health_fail(team->health, status);
}

gsync_status communicator_run(struct communicator *comm, const struct collective_args *args) {
    if (comm->team.size == 1) {
        if (args->count > 0 && args->send != args->recv)
            memcpy(args->recv, args->send, args->count * dtype_size(args->dtype));
        return GSYNC_OK;
    }
    if (is_narrow_mean(args->dtype, args->op) && args->count > 0) return mean_run(comm, args);
    const struct schedule *named =
        args->signature.algorithm ? schedule_named(args->signature.algorithm, args->kind) : NULL;
    if (named || !comm->direct || args->kind == CALL_ALLTOALLV) return run_schedule(comm, args, named);
    note_algorithm(comm, args, GSYNC_ALGORITHM_DIRECT);
    return shm_run(comm->direct, args);
}
