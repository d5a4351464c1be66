#include "transport/mpi/port.h"

#include <stdlib.h>

#include "base/error.h"
#include "os/fd.h"

enum { GREETING_TAG = 0, LEAST_TAG_LIMIT = 32767 };

struct unclaimed {
    struct unclaimed *next;
    struct mpi_greeting greeting;
};

struct contact {
    uint64_t process;
    int rank;
};

struct peer {
    int last_tag;
    struct unclaimed *greetings;
};

struct mpi_port {
    struct mpi_port *next;
    mpi_handle comm;
    int size, tag_limit;
    struct contact own;
    struct peer *peers;        /* by rank */
    struct contact contacts[]; /* sorted by process */
};

static struct mpi_port *ports; /* oldest first */

static int by_process(const void *a, const void *b) {
    uint64_t x = ((const struct contact *)a)->process, y = ((const struct contact *)b)->process;
    return (x > y) - (x < y);
}

static int rank_of(const struct mpi_port *port, uint64_t process) {
    const struct contact *found =
        bsearch(&(struct contact){.process = process}, port->contacts, port->size, sizeof *found, by_process);
    return found ? found->rank : NO_RANK;
}

static bool is_needless(const struct mpi_port *port) {
    for (const struct mpi_port *older = ports; older; older = older->next) {
        int reached = 0;
        while (reached < port->size && rank_of(older, port->contacts[reached].process) != NO_RANK) reached++;
        if (reached == port->size) return true;
    }
    return false;
}

static gsync_status gather_contacts(mpi_handle comm, struct mpi_patience patience, struct mpi_port *port) {
    mpi_handle request = 0, byte = mpi_api()->byte;
    port->own.process = process_token();
    TRY(MPI_CALL(Comm_rank, comm, &port->own.rank));
    TRY(MPI_CALL(Iallgather, &port->own, sizeof port->own, byte, port->contacts, sizeof port->own, byte, comm,
                 &request));
    TRY(mpi_await(&request, patience));
    qsort(port->contacts, port->size, sizeof *port->contacts, by_process);
    return GSYNC_OK;
}

static gsync_status establish(mpi_handle comm, struct mpi_patience patience, struct mpi_port *port) {
    mpi_handle request = 0;
    TRY(MPI_CALL(Comm_idup, comm, &port->comm, &request));
    TRY(mpi_await(&request, patience));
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

static gsync_status open_port(mpi_handle comm, struct mpi_patience patience) {
    int size;
    TRY(MPI_CALL(Comm_size, comm, &size));
    struct mpi_port *port = calloc(1, sizeof *port + size * sizeof *port->contacts);
    if (!port) return FAIL_MEMORY("MPI's ranks");
    port->size = size;
    gsync_status status = gather_contacts(comm, patience, port);
    if (status == GSYNC_OK && is_needless(port)) free(port);
    else if (status != GSYNC_OK || (status = establish(comm, patience, port)) != GSYNC_OK) mpi_abandon(port);
    return status;
}

gsync_status mpi_port_open(mpi_handle comm, struct mpi_patience patience) {
    TRY(mpi_lock());
    gsync_status status = open_port(comm, patience);
    mpi_unlock();
    return status;
}

struct mpi_port *mpi_port_find(const uint64_t *processes, int count, int *ranks) {
    if (mpi_lock() != GSYNC_OK) return NULL;
    struct mpi_port *port = ports;
    for (; port; port = port->next) {
        int reached = 0;
        while (reached < count && (ranks[reached] = rank_of(port, processes[reached])) != NO_RANK) reached++;
        if (reached == count) break;
    }
    mpi_unlock();
    return port;
}

mpi_handle mpi_port_comm(const struct mpi_port *port) { return port->comm; }

gsync_status mpi_port_greet(struct mpi_port *port, int peer, struct mpi_greeting *greeting,
                            mpi_handle *request) {
    if (port->peers[peer].last_tag == port->tag_limit)
        return FAIL(GSYNC_ERR_UNSUPPORTED, "all %d of MPI's tags have been used; each group takes one or two",
                    port->tag_limit);
    greeting->tag = ++port->peers[peer].last_tag;
    return MPI_CALL(Isend, greeting, sizeof *greeting, mpi_api()->byte, peer, GREETING_TAG, port->comm,
                    request);
}

static gsync_status collect_greetings(struct mpi_port *port, int peer) {
    for (struct mpi_status status;;) {
        int found = 0;
        struct mpi_greeting greeting;
        TRY(MPI_CALL(Iprobe, peer, GREETING_TAG, port->comm, &found, &status));
        if (!found) return GSYNC_OK;
        TRY(MPI_CALL(Recv, &greeting, sizeof greeting, mpi_api()->byte, peer, GREETING_TAG, port->comm,
                     &status));
        struct unclaimed *unclaimed = malloc(sizeof *unclaimed);
        if (!unclaimed) return FAIL_MEMORY("an MPI link");
        *unclaimed = (struct unclaimed){port->peers[peer].greetings, greeting};
        port->peers[peer].greetings = unclaimed;
    }
}

gsync_status mpi_port_listen(struct mpi_port *port, int peer, struct mpi_greeting *greeting) {
    TRY(collect_greetings(port, peer));
    for (struct unclaimed **at = &port->peers[peer].greetings, *found; (found = *at); at = &found->next) {
        if (found->greeting.stream != greeting->stream) continue;
        *greeting = found->greeting;
        *at = found->next;
        free(found);
        break;
    }
    return GSYNC_OK;
}
