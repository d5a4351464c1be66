#include "transport/mpi/route.h"

#include <stdlib.h>

#include "base/deadline.h"
#include "base/hash.h"
#include "transport/mpi/link.h"

struct mpi_route {
    struct watch *watch;
    struct mpi_user user;
    struct mpi_port *port;
    int ranks[]; /* in the port */
};

struct opening {
    struct watch *watch;
    struct deadline deadline;
    struct stall stall;
};

static gsync_status go_on_opening(void *context) {
    struct opening *opening = context;
    if (watch_error(opening->watch) != GSYNC_OK)
        TRY(watch_stalled(opening->watch, &(struct call_id){.kind = CALL_OPEN}, NO_RANK, &opening->stall));
    gsync_status status = deadline_poll(&opening->deadline, NULL, 0, 0);
    if (status == GSYNC_OK) return GSYNC_OK;
    return FAIL(status, "waiting for all of MPI's ranks to open the transport: %s", gsync_last_error());
}

static gsync_status fail_other_world(const struct watch *watch, int world_size) {
    char name[MPI_NAME_MAX];
    TRY(mpi_describe(name));
    return FAIL(GSYNC_ERR_UNSUPPORTED,
                "the transport is mpi, but the group's %d ranks are not the %d of MPI_COMM_WORLD (%s): start "
                "them with that MPI's mpirun or srun, name another in GRADSYNC_MPI_LIBRARY, or use "
                "gsync_group_from_mpi",
                watch->size, world_size, name);
}

static gsync_status find_port(struct mpi_route *route, const uint64_t *processes) {
    struct watch *watch = route->watch;
    if ((route->port = mpi_port_find(processes, watch->size, route->ranks))) return GSYNC_OK;
    int world_size = 0;
    TRY(mpi_lock());
    mpi_api()->Comm_size(mpi_api()->world, &world_size);
    mpi_unlock();
    if (world_size != watch->size) return fail_other_world(watch, world_size);
    struct opening opening = {.watch = watch, .deadline = deadline_in(watch->timeout_ns)};
    TRY(mpi_port_open(mpi_api()->world, (struct mpi_patience){go_on_opening, &opening}));
    route->port = mpi_port_find(processes, watch->size, route->ranks);
    return route->port ? GSYNC_OK : fail_other_world(watch, world_size);
}

gsync_status mpi_route_create(struct watch *watch, struct mpi_route **route) {
    TRY(mpi_start());
    struct mpi_route *made = malloc(sizeof *made + watch->size * sizeof *made->ranks);
    uint64_t *processes = malloc(watch->size * sizeof *processes);
    gsync_status status = made && processes ? GSYNC_OK : FAIL_MEMORY("MPI's ranks");
    if (status == GSYNC_OK) {
        *made = (struct mpi_route){watch, .user.status = &watch->status};
        for (int rank = 0; rank < watch->size; rank++)
            processes[rank] = job_member(watch->job, watch->members[rank])->process;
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

static uint64_t stream_of(const struct watch *watch, uint32_t lane, int from, int to) {
    return hash_add(hash_add(hash_add(hash_add(job_nonce(watch->job), watch->id), lane), from), to);
}

gsync_status mpi_route_link(const struct mpi_route *route, int peer, uint32_t lane, struct link **link) {
    const struct watch *watch = route->watch;
    const uint64_t streams[2] = {[OUTGOING] = stream_of(watch, lane, watch->rank, peer),
                                 [INCOMING] = stream_of(watch, lane, peer, watch->rank)};
    return mpi_link_create(route->port, route->ranks[peer], streams, link);
}
