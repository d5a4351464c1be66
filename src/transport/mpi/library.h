/* The site's MPI library, loaded at run time. Open MPI's handles are pointers, and those of MPICH and its
 * derivatives are ints. On both our platforms either fits a zeroed word, as an argument and as an output. */
#ifndef TRANSPORT_MPI_LIBRARY_H
#define TRANSPORT_MPI_LIBRARY_H

#include "base/deadline.h"
#include "membership/health.h"

typedef uintptr_t mpi_handle;

struct mpi_status {
    uint64_t opaque[8];
};

#define MPI_FUNCTIONS(X)                                                                                  \
    X(Initialized, (int *flag))                                                                           \
    X(Finalized, (int *flag))                                                                             \
    X(Init_thread, (int *argc, char ***argv, int wanted, int *level))                                     \
    X(Finalize, (void))                                                                                   \
    X(Get_library_version, (char *text, int *length))                                                     \
    X(Error_string, (int code, char *text, int *length))                                                  \
    X(Comm_rank, (mpi_handle comm, int *rank))                                                            \
    X(Comm_size, (mpi_handle comm, int *size))                                                            \
    X(Comm_test_inter, (mpi_handle comm, int *flag))                                                      \
    X(Comm_get_attr, (mpi_handle comm, int key, void *value, int *found))                                 \
    X(Comm_idup, (mpi_handle comm, mpi_handle * copy, mpi_handle * request))                              \
    X(Comm_set_errhandler, (mpi_handle comm, mpi_handle handler))                                         \
    X(Ibcast, (void *data, int count, mpi_handle type, int root, mpi_handle comm, mpi_handle *request))   \
    X(Iallgather, (const void *own, int count, mpi_handle type, void *all, int each, mpi_handle all_type, \
                   mpi_handle comm, mpi_handle *request))                                                 \
    X(Isend, (const void *data, int count, mpi_handle type, int peer, int tag, mpi_handle comm,           \
              mpi_handle *request))                                                                       \
    X(Irecv,                                                                                              \
      (void *data, int count, mpi_handle type, int peer, int tag, mpi_handle comm, mpi_handle *request))  \
    X(Recv, (void *data, int count, mpi_handle type, int peer, int tag, mpi_handle comm,                  \
             struct mpi_status *status))                                                                  \
    X(Iprobe, (int peer, int tag, mpi_handle comm, int *found, struct mpi_status *status))                \
    X(Test, (mpi_handle * request, int *done, struct mpi_status *status))                                 \
    X(Get_count, (const struct mpi_status *status, mpi_handle type, int *count))                          \
    X(Cancel, (mpi_handle * request))                                                                     \
    X(Request_free, (mpi_handle * request))

/* Each returns 0 or an error code. Call them only between mpi_lock and mpi_unlock. */
struct mpi {
#define DECLARE(name, parameters) int(*name) parameters;
    MPI_FUNCTIONS(DECLARE)
#undef DECLARE
    mpi_handle world, byte, errors_return;
    int tag_limit_key;
};

const struct mpi *mpi_api(void);

enum { MPI_NAME_MAX = 96 };

/* Loads MPI without starting it, and names it. */
gsync_status mpi_describe(char name[MPI_NAME_MAX]);

/* Loads MPI, and initializes it unless the program has. If it is initialized here, it is finalized at
 * exit. */
gsync_status mpi_start(void);

/* Finds the communicator whose Fortran handle is `number`, in an MPI that the program has initialized. */
gsync_status mpi_communicator(int number, mpi_handle *comm);

/* One lock serializes our calls to MPI, as MPI_THREAD_SERIALIZED requires. mpi_lock fails, without the lock,
 * once MPI has been finalized. mpi_unlock returns the status that it is given. */
gsync_status mpi_lock(void);
gsync_status mpi_unlock(gsync_status status);

/* Turns the result of the function `name` into a status. */
gsync_status mpi_check(const char *name, int code);
#define MPI_CALL(name, ...) mpi_check(#name, mpi_api()->name(__VA_ARGS__))

/* What ends a wait for an MPI collective early. */
struct mpi_wait {
    struct deadline deadline;
    const char *what;      /* starts the error message */
    struct health *health; /* a group whose failure ends the wait, or NULL */
    struct watchdog watchdog;
};

/* Waits for a non-blocking collective. The caller holds the lock, which is released during the wait. A
 * collective cannot be cancelled, so after a failure the request stays open. */
gsync_status mpi_await(mpi_handle *request, struct mpi_wait *wait);

/* Takes over memory from malloc that MPI may still use, and never frees it. The caller holds the lock. */
void mpi_abandon(void *memory);

/* A user is a group that runs over MPI. MPI_Finalize waits for every rank, so it is skipped at exit if the
 * status of any user says that a rank has been lost. Call these without the lock. */
struct mpi_user {
    struct mpi_user *next;
    const _Atomic gsync_status *status;
};

void mpi_add_user(struct mpi_user *user);
void mpi_remove_user(struct mpi_user *user);

#endif
