#include "transport/mpi/route.h"

#include <stdlib.h>

#include "base/deadline.h"
#include "base/hash.h"
#include "transport/mpi/link.h"

struct mpi_route {
    struct health *health;
    struct mpi_user user;
    struct mpi_port *port;
    int ranks[]; /* in the port */
};

struct opening {
    struct health *health;
    struct deadline deadline;
    struct watchdog watchdog;
};

static gsync_status go_on_opening(void *context) {
    struct opening *opening = context;
    if (health_error(opening->health) != GSYNC_OK)
        TRY(watchdog_check(opening->health, &(struct call_signature){.kind = CALL_OPEN}, NO_RANK,
                           &opening->watchdog));
    gsync_status status = deadline_poll(&opening->deadline, NULL, 0, 0);
    if (status == GSYNC_OK) return GSYNC_OK;
    return FAIL(status, "waiting for all of MPI's ranks to open the transport: %s", gsync_last_error());
}

static gsync_status fail_other_world(const struct health *health, int world_size) {
    char name[MPI_NAME_MAX];
    TRY(mpi_describe(name));
    return FAIL(GSYNC_ERR_UNSUPPORTED,
                "the transport is mpi, but the group's %d ranks are not the %d of MPI_COMM_WORLD (%s): start "
                "them with that MPI's mpirun or srun, name another in GRADSYNC_MPI_LIBRARY, or use "
                "gsync_group_from_mpi",
                health->size, world_size, name);
}

static gsync_status find_port(struct mpi_route *route, const uint64_t *processes) {
    struct health *health = route->health;
    if ((route->port = mpi_port_find(processes, health->size, route->ranks))) return GSYNC_OK;
    int world_size = 0;
    TRY(mpi_lock());
    mpi_api()->Comm_size(mpi_api()->world, &world_size);
    mpi_unlock();
    if (world_size != health->size) return fail_other_world(health, world_size);
    struct opening opening = {.health = health, .deadline = deadline_in(health->timeout_ns)};
    TRY(mpi_port_open(mpi_api()->world, (struct mpi_patience){go_on_opening, &opening}));
    route->port = mpi_port_find(processes, health->size, route->ranks);
    return route->port ? GSYNC_OK : fail_other_world(health, world_size);
}

gsync_status mpi_route_create(struct health *health, struct mpi_route **route) {
    TRY(mpi_start());
    struct mpi_route *made = malloc(sizeof *made + health->size * sizeof *made->ranks);
    uint64_t *processes = malloc(health->size * sizeof *processes);
    gsync_status status = made && processes ? GSYNC_OK : FAIL_MEMORY("MPI's ranks");
    if (status == GSYNC_OK) {
        *made = (struct mpi_route){health, .user.status = &health->status};
        for (int rank = 0; rank < health->size; rank++)
            processes[rank] = job_member(health->job, health->members[rank])->process;
        status = find_port(made, processes);
    }
    free(processes);
    if (status != GSYNC_OK) {
        free(made);
        return status;
    }
    mpi_add_user(&made->user);
    *route = made;
    return GSYNC_OK;
}

void mpi_route_destroy(struct mpi_route *route) {
    if (route) mpi_remove_user(&route->user);
    free(route);
}

static uint64_t stream_of(const struct health *health, uint32_t lane, int from, int to) {
    return hash_add(hash_add(hash_add(hash_add(job_nonce(health->job), health->id), lane), from), to);
}

gsync_status mpi_route_link(const struct mpi_route *route, int peer, uint32_t lane, struct link **link) {
    const struct health *health = route->health;
    const uint64_t streams[2] = {[OUTGOING] = stream_of(health, lane, health->rank, peer),
                                 [INCOMING] = stream_of(health, lane, peer, health->rank)};
    return mpi_link_create(route->port, route->ranks[peer], streams, link);
}
