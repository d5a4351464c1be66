#include "collective/team.h"

#include <stdlib.h>

#include "os/cpu.h"

/* Counts the whole job's ranks on this host: those outside the group compete for the cores too. */
static enum wait_policy choose_pace(const struct job *job) {
    const struct job_member *self = job_member(job, job_self(job));
    int neighbours = 0;
    for (int member = 0; member < job_size(job); member++)
        neighbours += job_member(job, member)->host == self->host;
    double quota = cpu_quota();
    if (quota < neighbours && quota < self->cores + 1) return WAIT_THROTTLED;
    return neighbours > self->cores ? WAIT_OVERSUBSCRIBED : WAIT_DEDICATED;
}

static gsync_status find_hosts(struct team *team) {
    int *labels = malloc(team->size * sizeof *labels);
    if (!labels) return FAIL_MEMORY("the list of hosts");
    for (int rank = 0; rank < team->size; rank++)
        labels[rank] = job_member(team->health->job, team->health->members[rank])->host;
    gsync_status status = topology_create(labels, team->size, 0, &team->topology);
    free(labels);
    return status;
}

static gsync_status check_one_host(const struct team *team) {
    if (team->config.transport != GSYNC_TRANSPORT_SHM || team->topology.hosts == 1) return GSYNC_OK;
    int stranger = team->topology.order[team->topology.starts[1]];
    char first[RANK_TEXT_MAX], second[RANK_TEXT_MAX];
    return FAIL_RANK(GSYNC_ERR_UNSUPPORTED, stranger,
                     "the transport is shm, but %s shares no memory with %s: use auto or tcp",
                     health_describe(team->health, stranger, first),
                     health_describe(team->health, 0, second));
}

gsync_status team_create(struct health *health, const gsync_group_config *config, struct team *team) {
    *team = (struct team){.health = health, .rank = health->rank, .size = health->size, .config = *config};
    team->wait_policy = choose_pace(health->job);
    team->waited_ns = calloc(team->size, sizeof *team->waited_ns);
    if (!team->waited_ns) return FAIL_MEMORY("a group");
    TRY(find_hosts(team));
    TRY(check_one_host(team));
    if (config->transport == GSYNC_TRANSPORT_MPI)
        return team->size == 1 ? GSYNC_OK : mpi_route_create(health, &team->mpi);
    if (config->transport == GSYNC_TRANSPORT_TCP) return GSYNC_OK;
    return segment_open(health, &team->topology, &team->segment);
}

void team_destroy(struct team *team) {
    mpi_route_destroy(team->mpi);
    segment_close(&team->segment);
    topology_destroy(&team->topology);
    free(team->waited_ns);
}
