#include "transport/mpi/route.h"

#include <stdlib.h>

static gsync_status fail_other_world(const struct health *health, int world_size) {
    char name[MPI_NAME_MAX];
    TRY(mpi_describe(name));
    return FAIL(GSYNC_ERR_UNSUPPORTED,
                "the transport is mpi, but the group's %d ranks are not the %d of MPI_COMM_WORLD (%s): start "
                "them with that MPI's mpirun or srun, name another in GRADSYNC_MPI_LIBRARY, or use "
                "gsync_group_from_mpi",
                health->size, world_size, name);
}

static gsync_status find_port(struct health *health, struct mpi_route *route, const uint64_t *processes) {
    if ((route->port = mpi_port_find(processes, health->size, route->ranks))) return GSYNC_OK;
    int world_size = 0;
    TRY(mpi_lock());
    mpi_api()->Comm_size(mpi_api()->world, &world_size);
    mpi_unlock(GSYNC_OK);
    if (world_size != health->size) return fail_other_world(health, world_size);
    struct mpi_wait wait = {deadline_in(health->timeout_ns),
                            "waiting for all of MPI's ranks to open the transport", .health = health};
    TRY(mpi_port_open(mpi_api()->world, &wait));
    route->port = mpi_port_find(processes, health->size, route->ranks);
    return route->port ? GSYNC_OK : fail_other_world(health, world_size);
}

gsync_status mpi_route_create(struct transport_context *context) {
    if (context->config.transport != GSYNC_TRANSPORT_MPI || context->size == 1) return GSYNC_OK;
    struct health *health = context->health;
    TRY(mpi_start());
    struct mpi_route *made = malloc(sizeof *made + health->size * sizeof *made->ranks);
    uint64_t *processes = malloc(health->size * sizeof *processes);
    gsync_status status = made && processes ? GSYNC_OK : FAIL_MEMORY("MPI's ranks");
    if (status == GSYNC_OK) {
        *made = (struct mpi_route){.user.status = &health->status};
        for (int rank = 0; rank < health->size; rank++)
            processes[rank] = job_member(health->job, health->members[rank])->process;
        status = find_port(health, made, processes);
    }
    free(processes);
    if (status != GSYNC_OK) {
        free(made);
        return status;
    }
    mpi_add_user(&made->user);
    context->states[GSYNC_TRANSPORT_MPI] = made;
    return GSYNC_OK;
}

void mpi_route_destroy(void *route) {
    mpi_remove_user(&((struct mpi_route *)route)->user);
    free(route);
}
