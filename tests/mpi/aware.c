/* Ranks of a program that is linked with MPI and starts it itself. */
#include <mpi.h>

#include "mpi/scenarios.h"

static int rank, size;
static const gsync_group_config OVER_MPI = {sizeof OVER_MPI, .transport = GSYNC_TRANSPORT_MPI};

static gsync_status from(MPI_Comm comm, const gsync_group_config *config, gsync_group **group) {
    return gsync_group_from_mpi(MPI_Comm_c2f(comm), config, group);
}

static void init_at(int wanted) {
    gsync_group *group;
    CHECK_ERROR(gsync_group_from_mpi(0, NULL, &group), GSYNC_ERR_STATE, "MPI_Init");
    MPI_Init_thread(NULL, NULL, wanted, &(int){0});
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
}

static void init(void) { init_at(MPI_THREAD_SINGLE); }
static void init_for_threads(void) { init_at(MPI_THREAD_MULTIPLE); }
static void finalize(void) { MPI_Finalize(); }

static void compare_with_mpi(gsync_group *group, MPI_Comm comm) {
    enum { COUNT = 100003 };
    static int64_t own[COUNT], ours[COUNT], theirs[COUNT];
    uint64_t seed = rank;
    for (int i = 0; i < COUNT; i++) own[i] = (int64_t)(random_next(&seed) >> 8);
    CHECK_OK(gsync_allreduce(group, own, ours, COUNT, GSYNC_I64, GSYNC_SUM));
    MPI_Allreduce(own, theirs, COUNT, MPI_INT64_T, MPI_SUM, comm);
    CHECK(memcmp(ours, theirs, sizeof ours) == 0);
}

/* A receive that matches anything stays open on the program's communicator throughout. */
static void beside_own_messages(void) {
    gsync_group *group;
    MPI_Request request;
    int sender = -1;
    MPI_Irecv(&sender, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    CHECK_OK(gsync_group_create(&OVER_MPI, &group));
    compare_with_mpi(group, MPI_COMM_WORLD);
    make_random_calls(group, 1, 30, 50000);
    gsync_group_destroy(group);
    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % size, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK((sender + 1) % size == rank);
}

static void at_once_with_own_calls(void) {
    gsync_group *group;
    CHECK_OK(from(MPI_COMM_WORLD, &OVER_MPI, &group));
    static int32_t data[1 << 18];
    for (int round = 0; round < 10; round++) {
        gsync_request *request;
        int total;
        data[COUNT_OF(data) - 1] = round;
        CHECK_OK(gsync_iallreduce(group, data, data, COUNT_OF(data), GSYNC_I32, GSYNC_SUM, &request));
        MPI_Allreduce(&round, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        CHECK_OK(gsync_request_wait(request));
        CHECK(data[COUNT_OF(data) - 1] == total);
    }
    gsync_group_destroy(group);
}

/* The odd and the even ranks, each in reverse. One half may hold a single rank. */
static void parts_of_the_world(void) {
    for (gsync_transport transport = GSYNC_TRANSPORT_AUTO; transport <= GSYNC_TRANSPORT_MPI; transport++) {
        MPI_Comm half;
        gsync_group *group, *over_mpi;
        int half_rank;
        MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
        MPI_Comm_rank(half, &half_rank);
        CHECK_OK(
            from(half, &(gsync_group_config){sizeof(gsync_group_config), .transport = transport}, &group));
        CHECK(gsync_rank(group) == half_rank &&
              transport_of(group) == (transport ? transport : GSYNC_TRANSPORT_SHM));
        compare_with_mpi(group, half);
        MPI_Comm_free(&half);
        CHECK_OK(gsync_group_duplicate(group, &OVER_MPI, &over_mpi));
        make_random_calls(over_mpi, transport, 5, 1000);
        gsync_group_destroy(over_mpi);
        gsync_group_destroy(group);
    }
}

static void bad_communicators(void) {
    gsync_group *group = NULL;
    MPI_Comm half, inter;
    CHECK_ERROR(from(MPI_COMM_NULL, NULL, &group), GSYNC_ERR_ARGUMENT, "no communicator");
    CHECK_ERROR(gsync_group_from_mpi(12345, NULL, &group), GSYNC_ERR_ARGUMENT, "MPI_Comm_c2f");
    CHECK_ERROR(gsync_group_from_mpi(-1, NULL, &group), GSYNC_ERR_ARGUMENT, "MPI_Comm_c2f");
    CHECK_ERROR(from(MPI_COMM_WORLD, NULL, NULL), GSYNC_ERR_ARGUMENT, "group is NULL");
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 0, &inter);
    CHECK_ERROR(from(inter, NULL, &group), GSYNC_ERR_ARGUMENT, "intercommunicator");
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);

    gsync_group_config config = {sizeof config, .interface_name = rank == 0 ? "absent0" : NULL};
    CHECK_ERROR(from(MPI_COMM_WORLD, &config, &group), GSYNC_ERR_ARGUMENT, "absent0");
    CHECK(!group);
}

static void finalize_too_soon(void) {
    gsync_group *group, *another;
    CHECK_OK(from(MPI_COMM_WORLD, &OVER_MPI, &group));
    CHECK_OK(gsync_barrier(group));
    MPI_Finalize();
    CHECK_ERROR(gsync_barrier(group), GSYNC_ERR_PEER, "MPI_Finalize");
    CHECK_ERROR(gsync_group_from_mpi(0, NULL, &another), GSYNC_ERR_STATE, "MPI_Finalize");
    gsync_group_destroy(group);
}

/* The last rank stays away, but alive, until the others have given up. */
static void absent_rank(void) {
    gsync_group *group;
    if (rank < size - 1)
        CHECK_ERROR(from(MPI_COMM_WORLD, &(gsync_group_config){sizeof(gsync_group_config), .timeout_ms = 200},
                         &group),
                    GSYNC_ERR_TIMEOUT, "other ranks");
    int token = 0;
    if (rank < size - 1) MPI_Send(&token, 1, MPI_INT, size - 1, 0, MPI_COMM_WORLD);
    for (int i = 0; rank == size - 1 && i < rank; i++)
        MPI_Recv(&token, 1, MPI_INT, i, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == size - 1) MPI_Abort(MPI_COMM_WORLD, 42);
    MPI_Recv(&token, 1, MPI_INT, size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int main(__attribute__((unused)) int argc, char **argv) {
    static const struct scenario SCENARIOS[] = {SCENARIO(init),
                                                SCENARIO(init_for_threads),
                                                SCENARIO(finalize),
                                                SCENARIO(beside_own_messages),
                                                SCENARIO(at_once_with_own_calls),
                                                SCENARIO(parts_of_the_world),
                                                SCENARIO(bad_communicators),
                                                SCENARIO(finalize_too_soon),
                                                SCENARIO(absent_rank),
                                                {0}};
    run_scenarios(SCENARIOS, argv + 1);
    return 0;
}
