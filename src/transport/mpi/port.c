#include "transport/mpi/port.h"

#include <stdlib.h>

#include "base/error.h"
#include "os/fd.h"

enum { SETUP_TAG = 0, LEAST_TAG_LIMIT = 32767 };

struct pending_tag {
    struct pending_tag *next;
    struct mpi_stream_tag setup;
};

struct mpi_process {
    uint64_t process;
    int rank;
};

struct mpi_peer {
    int last_tag;
    struct pending_tag *pending_tags;
};

struct mpi_port {
    struct mpi_port *next;
    mpi_handle comm;
    int size, tag_limit;
    struct mpi_process own;
    struct mpi_peer *peers;         /* by rank */
    struct mpi_process processes[]; /* sorted by process */
};

static struct mpi_port *ports; /* oldest first */

static int by_process(const void *a, const void *b) {
    uint64_t x = ((const struct mpi_process *)a)->process, y = ((const struct mpi_process *)b)->process;
    return (x > y) - (x < y);
}

static int rank_of(const struct mpi_port *port, uint64_t process) {
    struct mpi_process key = {.process = process};
    const struct mpi_process *found = bsearch(&key, port->processes, port->size, sizeof key, by_process);
    return found ? found->rank : NO_RANK;
}

static bool is_redundant(const struct mpi_port *port) {
    for (const struct mpi_port *older = ports; older; older = older->next) {
        int reached = 0;
        while (reached < port->size && rank_of(older, port->processes[reached].process) != NO_RANK) reached++;
        if (reached == port->size) return true;
    }
    return false;
}

static gsync_status gather_processes(mpi_handle comm, struct mpi_wait *wait, struct mpi_port *port) {
    mpi_handle request = 0, byte = mpi_api()->byte;
    port->own.process = process_token();
    TRY(MPI_CALL(Comm_rank, comm, &port->own.rank));
    TRY(MPI_CALL(Iallgather, &port->own, sizeof port->own, byte, port->processes, sizeof port->own, byte,
                 comm, &request));
    TRY(mpi_await(&request, wait));
    qsort(port->processes, port->size, sizeof *port->processes, by_process);
    return GSYNC_OK;
}

static gsync_status establish(mpi_handle comm, struct mpi_wait *wait, struct mpi_port *port) {
    mpi_handle request = 0;
    TRY(MPI_CALL(Comm_idup, comm, &port->comm, &request));
    TRY(mpi_await(&request, wait));
    TRY(MPI_CALL(Comm_set_errhandler, port->comm, mpi_api()->errors_return));
    int *limit, found = 0;
    TRY(MPI_CALL(Comm_get_attr, mpi_api()->world, mpi_api()->tag_limit_key, &limit, &found));
    port->tag_limit = found ? *limit : LEAST_TAG_LIMIT;
    if (!(port->peers = calloc(port->size, sizeof *port->peers))) return FAIL_MEMORY("MPI's ranks");
    struct mpi_port **end = &ports;
    while (*end) end = &(*end)->next;
    *end = port;
    return GSYNC_OK;
}

static gsync_status open_port(mpi_handle comm, struct mpi_wait *wait) {
    int size;
    TRY(MPI_CALL(Comm_size, comm, &size));
    struct mpi_port *port = calloc(1, sizeof *port + size * sizeof *port->processes);
    if (!port) return FAIL_MEMORY("MPI's ranks");
    port->size = size;
    gsync_status status = gather_processes(comm, wait, port);
    if (status == GSYNC_OK && is_redundant(port)) free(port);
    else if (status != GSYNC_OK || (status = establish(comm, wait, port)) != GSYNC_OK) mpi_abandon(port);
    return status;
}

gsync_status mpi_port_open(mpi_handle comm, struct mpi_wait *wait) {
    TRY(mpi_lock());
    return mpi_unlock(open_port(comm, wait));
}

struct mpi_port *mpi_port_find(const uint64_t *processes, int count, int *ranks) {
    if (mpi_lock() != GSYNC_OK) return NULL;
    struct mpi_port *port = ports;
    for (; port; port = port->next) {
        int reached = 0;
        while (reached < count && (ranks[reached] = rank_of(port, processes[reached])) != NO_RANK) reached++;
        if (reached == count) break;
    }
    mpi_unlock(GSYNC_OK);
    return port;
}

mpi_handle mpi_port_comm(const struct mpi_port *port) { return port->comm; }

gsync_status mpi_port_send_tag(struct mpi_port *port, int peer, struct mpi_stream_tag *setup,
                               mpi_handle *request) {
    if (port->peers[peer].last_tag == port->tag_limit)
        return FAIL(GSYNC_ERR_UNSUPPORTED, "all %d of MPI's tags have been used; each group takes one or two",
                    port->tag_limit);
    setup->tag = ++port->peers[peer].last_tag;
    return MPI_CALL(Isend, setup, sizeof *setup, mpi_api()->byte, peer, SETUP_TAG, port->comm, request);
}

static gsync_status receive_tags(struct mpi_port *port, int peer) {
    for (struct mpi_status status;;) {
        int found = 0;
        struct mpi_stream_tag setup;
        TRY(MPI_CALL(Iprobe, peer, SETUP_TAG, port->comm, &found, &status));
        if (!found) return GSYNC_OK;
        TRY(MPI_CALL(Recv, &setup, sizeof setup, mpi_api()->byte, peer, SETUP_TAG, port->comm, &status));
        struct pending_tag *pending = malloc(sizeof *pending);
        if (!pending) return FAIL_MEMORY("an MPI link");
        *pending = (struct pending_tag){port->peers[peer].pending_tags, setup};
        port->peers[peer].pending_tags = pending;
    }
}

gsync_status mpi_port_receive_tag(struct mpi_port *port, int peer, struct mpi_stream_tag *setup) {
    TRY(receive_tags(port, peer));
    for (struct pending_tag **at = &port->peers[peer].pending_tags, *found; (found = *at);
         at = &found->next) {
        if (found->setup.stream != setup->stream) continue;
        *setup = found->setup;
        *at = found->next;
        free(found);
        break;
    }
    return GSYNC_OK;
}
