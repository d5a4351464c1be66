/* Ranks of a program that knows nothing of MPI, and is not linked with it. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "mpi/scenarios.h"

enum { LARGE = 3 << 20 };

static gsync_group *create(void) {
    gsync_group *group;
    CHECK_OK(gsync_group_create(NULL, &group));
    CHECK(transport_of(group) == GSYNC_TRANSPORT_MPI && gsync_world_size(group) > 1);
    return group;
}

static void collectives(void) {
    gsync_group *group = create();
    make_random_calls(group, 1, 60, 20000);
    make_random_calls(group, 2, 12, 700000);
    for (gsync_algorithm algorithm = GSYNC_ALGORITHM_DOUBLING; algorithm <= GSYNC_ALGORITHM_HIERARCHICAL;
         algorithm++) {
        gsync_group_config config = {sizeof config, .algorithm = algorithm, .chunk_bytes = 1024,
                                     .checksum = true};
        gsync_group *named;
        CHECK_OK(gsync_group_duplicate(group, &config, &named));
        struct calls calls = {algorithm, 5000, .any_order = algorithm == GSYNC_ALGORITHM_RING};
        for (int i = 0; i < 12; i++) CHECK_OK(random_call(named, &calls));
        gsync_group_destroy(named);
    }
    gsync_group_destroy(group);
}

static void messages(void) {
    gsync_group *group = create();
    int rank = gsync_rank(group), size = gsync_world_size(group), sender;
    static int32_t sent[LARGE / 4], received[LARGE / 4];
    for (size_t count = 0; count <= COUNT_OF(sent); count = count * 31 + 23) {
        gsync_request *request;
        for (size_t i = 0; i < count; i++) sent[i] = (int32_t)(i * size + rank);
        CHECK_OK(gsync_isend(group, sent, count, GSYNC_I32, (rank + 1) % size, 7, &request));
        CHECK_OK(gsync_barrier(group));
        CHECK_OK(gsync_recv(group, received, count, GSYNC_I32, GSYNC_ANY_SOURCE, 7, &sender));
        CHECK_OK(gsync_request_wait(request));
        CHECK((sender + 1) % size == rank);
        for (size_t i = 0; i < count; i++) CHECK(received[i] == (int32_t)(i * size + sender));
    }
    gsync_group_destroy(group);
}

/* Ranks start the same calls on several groups in different orders, so their streams open so too. */
static void several_groups(void) {
    gsync_group *groups[3] = {create(), create()};
    gsync_request *requests[3];
    int rank = gsync_rank(groups[0]), size = gsync_world_size(groups[0]);
    CHECK_OK(gsync_group_split(groups[0], 0, -rank, &groups[2]));
    int32_t values[3] = {1, 10, 100};
    for (int turn = 0; turn < 3; turn++) {
        int i = (rank + turn) % 3;
        CHECK_OK(gsync_iallreduce(groups[i], &values[i], &values[i], 1, GSYNC_I32, GSYNC_SUM, &requests[i]));
        clock_sleep(5 * NS_PER_MS);
    }
    for (int i = 0; i < 3; i++) CHECK_OK(gsync_request_wait(requests[i]));
    CHECK(values[0] == size && values[1] == 10 * size && values[2] == 100 * size);
    for (int i = 0; i < 3; i++) gsync_group_destroy(groups[i]);
}

/* MPI moves data only while it is called, so a call must not return with a send unfinished. */
static void root_stops_calling(void) {
    gsync_group *group = create(), *apart;
    gsync_group_config config = {sizeof config, .transport = GSYNC_TRANSPORT_TCP};
    CHECK_OK(gsync_group_duplicate(group, &config, &apart));
    static char data[LARGE];
    data[LARGE - 1] = (char)(gsync_rank(group) + 1);
    CHECK_OK(gsync_broadcast(group, data, LARGE, GSYNC_U8, 0));
    CHECK_OK(gsync_barrier(apart));
    CHECK(data[LARGE - 1] == 1);
    gsync_group_destroy(apart);
    gsync_group_destroy(group);
}

static void mismatch(void) {
    gsync_group *group = create();
    static float data[LARGE / 4];
    size_t count = COUNT_OF(data) - (gsync_rank(group) == 1);
    CHECK_ERROR(gsync_allreduce(group, data, data, count, GSYNC_F32, GSYNC_SUM), GSYNC_ERR_MISMATCH,
                "786431 x f32");
    gsync_group_destroy(group);
}

/* The buffers of aborted calls are unmapped, and another group then keeps MPI running. */
static void buffers_after_failure(void) {
    gsync_group *witness = create();
    for (int round = 0; round < 6; round++) {
        gsync_group *group;
        gsync_request *request;
        CHECK_OK(gsync_group_split(witness, 0, 0, &group));
        char *data = mmap(NULL, 16 * LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        bool aborts = round % gsync_world_size(group) == gsync_rank(group);
        gsync_status status = GSYNC_OK;
        while (status == GSYNC_OK && (status = gsync_iallreduce(group, data, data, 16 * LARGE, GSYNC_U8,
                                                                GSYNC_SUM, &request)) == GSYNC_OK) {
            if (aborts) clock_sleep((round + 1) * 3 * NS_PER_MS), gsync_group_abort(group, "on purpose");
            status = gsync_request_wait(request);
        }
        CHECK_ERROR(status, GSYNC_ERR_ABORTED, "on purpose");
        CHECK(mprotect(data, 16 * LARGE, PROT_NONE) == 0);
        make_random_calls(witness, round, 4, 20000);
        gsync_group_destroy(group);
        munmap(data, 16 * LARGE);
    }
    gsync_group_destroy(witness);
}

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void late_rank(void) {
    gsync_group *group = create();
    CHECK_OK(gsync_barrier(group));
    double before = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    if (gsync_rank(group) == 1) clock_sleep(NS_PER_S);
    CHECK_OK(gsync_barrier(group));
    CHECK(seconds_on(CLOCK_PROCESS_CPUTIME_ID) - before < 0.05);
    gsync_group_destroy(group);
}

/* The others neither destroy the group nor report a failure when they exit. */
static void stopped_rank(void) {
    gsync_group *group = create();
    CHECK_OK(gsync_barrier(group));
    if (gsync_rank(group) == 1) raise(SIGSTOP);
    CHECK_OK(gsync_group_set_timeout(group, 300));
    CHECK_ERROR(gsync_barrier(group), GSYNC_ERR_TIMEOUT, "rank 1");
    printf("%s\n", gsync_last_error());
    fflush(stdout);
}

static void group_left_open(void) { CHECK_OK(gsync_barrier(create())); }

/* MPICH 4.0 over UCX's TCP hangs in MPI_Finalize if a rank enters it while another is still in MPI. */
static void leave_mpi_together(void) {
    gsync_group *group = create(), *apart;
    gsync_group_config config = {sizeof config, .transport = GSYNC_TRANSPORT_TCP};
    CHECK_OK(gsync_group_duplicate(group, &config, &apart));
    gsync_group_destroy(group);
    CHECK_OK(gsync_barrier(apart));
    gsync_group_destroy(apart);
}

int main(__attribute__((unused)) int argc, char **argv) {
    static const struct scenario SCENARIOS[] = {SCENARIO(collectives),
                                                SCENARIO(messages),
                                                SCENARIO(several_groups),
                                                SCENARIO(root_stops_calling),
                                                SCENARIO(mismatch),
                                                SCENARIO(buffers_after_failure),
                                                SCENARIO(late_rank),
                                                SCENARIO(stopped_rank),
                                                SCENARIO(group_left_open),
                                                SCENARIO(leave_mpi_together),
                                                {0}};
    run_scenarios(SCENARIOS, argv + 1);
    return 0;
}
