/* The library takes little from its program, and leaves nothing behind. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "support/calls.h"
#include "support/holdings.h"
#include "support/ways.h"

enum { NOBODY = 65534 };

static void use_a_group_once(struct rank *self, struct calls *calls) {
    gsync_group *group, *part;
    CHECK_OK(gsync_group_create(&self->config, &group));
    CHECK_OK(gsync_group_split(group, 0, 0, &part));
    for (int i = 0; i < 6; i++) CHECK_OK(random_call(i % 2 ? group : part, calls));
    gsync_request *request;
    int32_t received;
    CHECK_OK(gsync_isend(group, &self->rank, 1, GSYNC_I32, (self->rank + 1) % self->size, 0, &request));
    CHECK_OK(gsync_recv(group, &received, 1, GSYNC_I32, GSYNC_ANY_SOURCE, 0, NULL));
    CHECK_OK(gsync_request_wait(request));
    gsync_group_destroy(group);
    gsync_group_destroy(part);
}

static void make_many_groups(struct rank *self) {
    struct holdings before = holdings_now();
    struct calls calls = {.seed = 1, .largest_count = 20000};
    for (int i = 0; i < 15; i++) use_a_group_once(self, &calls);
    CHECK(holdings_return_to(before));
}

TEST(groups_leak_no_descriptor_thread_or_mapping) {
    run_each_way((struct ranks){.size = 3, .no_group = true}, make_many_groups);
}

static void allocate_many_buffers(struct rank *self) {
    for (int i = 0; i < 300; i++) {
        void *buffer;
        CHECK_OK(gsync_alloc(self->group, 1 << 16, &buffer));
        CHECK_OK(gsync_allreduce(self->group, buffer, buffer, 1 << 16, GSYNC_U8, GSYNC_SUM));
        gsync_free(self->group, buffer);
    }
    CHECK(holdings_now().shared_mappings < 10);
}

TEST(peers_let_go_of_buffers_that_were_freed) { run_ranks((struct ranks){.size = 2}, allocate_many_buffers); }

static double cpu_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void wait_for_a_late_rank(struct rank *self) {
    float value = 1;
    CHECK_OK(gsync_barrier(self->group));
    double before = cpu_seconds();
    if (self->rank == 1) {
        clock_sleep(NS_PER_S / 2);
        CHECK_OK(gsync_send(self->group, &value, 1, GSYNC_F32, 0, 0));
        clock_sleep(NS_PER_S / 2);
    } else {
        CHECK_OK(gsync_recv(self->group, &value, 1, GSYNC_F32, 1, 0, NULL));
    }
    CHECK_OK(gsync_allreduce(self->group, &value, &value, 1, GSYNC_F32, GSYNC_SUM));
    CHECK(value == 2 && cpu_seconds() - before < 0.05);
}

TEST(waiting_takes_under_five_percent_of_a_core) {
    run_each_way((struct ranks){.size = 2}, wait_for_a_late_rank);
}

static void ignore(int signal) { (void)signal; }

static void fork_and_take_signals(struct rank *self) {
    void *memory;
    CHECK_OK(gsync_alloc(self->group, 4096, &memory));
    *(char *)memory = 7;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
    struct calls calls = {.seed = 2, .largest_count = 30000};
    for (int i = 0; i < 40; i++) {
        CHECK_OK(random_call(self->group, &calls));
        if (i % 10 != self->rank) continue;
        pid_t worker = fork();
        if (worker == 0) {
            CHECK_ERROR(gsync_barrier(self->group), GSYNC_ERR_STATE, "forked child");
            gsync_free(self->group, memory);
            gsync_group_destroy(self->group);
            exit(0);
        }
        int status;
        while (waitpid(worker, &status, 0) != worker) continue;
        CHECK(status == 0 && *(char *)memory == 7);
    }
    gsync_free(self->group, memory);
}

TEST(forked_workers_and_signals_do_not_disturb_a_group) {
    run_each_way((struct ranks){.size = 3}, fork_and_take_signals);
}

/* A user who is not root cannot trace a process that may not dump core. */
static void work_when_confined(struct rank *self) {
    if (unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0)
        mount("none", "/dev/shm", "tmpfs", MS_RDONLY, "size=4k");
    if (getuid() == 0) CHECK(setuid(NOBODY) == 0 || errno == EINVAL);
    CHECK(prctl(PR_SET_DUMPABLE, 0) == 0);
    CHECK_OK(gsync_group_create(&self->config, &self->group));
    struct calls calls = {.seed = 4, .largest_count = 30000};
    for (int i = 0; i < 30; i++) CHECK_OK(random_call(self->group, &calls));
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    CHECK_OK(gsync_group_get_stats(self->group, &stats));
    CHECK(stats.transport == GSYNC_TRANSPORT_SHM);
}

TEST(shared_memory_needs_neither_dev_shm_nor_ptrace) {
    run_ranks((struct ranks){.size = 3, .no_group = true}, work_when_confined);
}

static void allocate_under_a_cap(struct rank *self) {
    void *buffer;
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){1 << 30, 1 << 30}) == 0);
    CHECK_ERROR(gsync_alloc(self->group, 1 << 30, &buffer), GSYNC_ERR_MEMORY, "cannot map");
    CHECK_OK(gsync_alloc(self->group, 1 << 20, &buffer));
    CHECK_OK(gsync_allreduce(self->group, buffer, buffer, 1 << 20, GSYNC_U8, GSYNC_SUM));
    gsync_free(self->group, buffer);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 24, 1 << 24}) == 0);
    CHECK_ERROR(gsync_alloc(self->group, 1 << 25, &buffer), GSYNC_ERR_MEMORY, "ulimit -f");
}

TEST(a_cap_on_memory_or_file_size_is_an_error_and_not_a_signal) {
    run_ranks((struct ranks){.size = 2}, allocate_under_a_cap);
}

static void open_too_many_requests(struct rank *self) {
    enum { LIMIT = 1 << 20 };
    gsync_request **requests = malloc((LIMIT + 1) * sizeof *requests);
    CHECK(requests);
    for (int i = 0; i < LIMIT; i++) CHECK_OK(gsync_ibarrier(self->group, &requests[i]));
    CHECK_ERROR(gsync_ibarrier(self->group, &requests[LIMIT]), GSYNC_ERR_STATE, "which is the limit");
    for (int i = 0; i < LIMIT; i++) CHECK_OK(gsync_request_wait(requests[i]));
    CHECK_OK(gsync_barrier(self->group));
    free(requests);
}

TEST(a_request_past_the_limit_is_refused) { run_ranks((struct ranks){.size = 1}, open_too_many_requests); }

static void start_with_closed_streams(struct rank *self) {
    int kept = dup(STDERR_FILENO);
    for (int fd = 0; fd <= STDERR_FILENO; fd++) close(fd);
    gsync_status status = gsync_group_create(&self->config, &self->group);
    if (status == GSYNC_OK) status = gsync_barrier(self->group);
    meet_outside(self);
    int open_streams = 0;
    for (int fd = 0; fd <= STDERR_FILENO; fd++) open_streams += fcntl(fd, F_GETFD) >= 0;
    meet_outside(self);
    dup2(kept, STDERR_FILENO);
    CHECK(status == GSYNC_OK && open_streams == 0);
}

TEST(closed_standard_streams_stay_closed) {
    run_each_way((struct ranks){.size = 2, .no_group = true}, start_with_closed_streams);
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

static void reduce_much(struct rank *self) {
    enum { BYTES = 48 << 20 };
    char *buffer = malloc(BYTES);
    CHECK(buffer);
    memset(buffer, 1, BYTES);
    long before = peak_kib();
    CHECK_OK(gsync_group_create(&self->config, &self->group));
    CHECK_OK(gsync_allreduce(self->group, buffer, buffer, BYTES / 2, GSYNC_BF16, GSYNC_SUM));
    CHECK_OK(gsync_reduce_scatter(self->group, buffer, buffer, BYTES / 4 / self->size, GSYNC_F32, GSYNC_SUM));
    CHECK_OK(gsync_alltoall(self->group, buffer, buffer, BYTES / self->size, GSYNC_U8));
    CHECK(peak_kib() - before < 32 << 10);
    free(buffer);
}

TEST(a_rank_needs_under_32_mib_beyond_the_users_buffers) {
    run_each_way((struct ranks){.size = 4, .no_group = true}, reduce_much);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(groups_leak_no_descriptor_thread_or_mapping),
        cmocka_unit_test(peers_let_go_of_buffers_that_were_freed),
        cmocka_unit_test(waiting_takes_under_five_percent_of_a_core),
        cmocka_unit_test(forked_workers_and_signals_do_not_disturb_a_group),
        cmocka_unit_test(shared_memory_needs_neither_dev_shm_nor_ptrace),
        cmocka_unit_test(a_cap_on_memory_or_file_size_is_an_error_and_not_a_signal),
        cmocka_unit_test(a_request_past_the_limit_is_refused),
        cmocka_unit_test(closed_standard_streams_stay_closed),
        cmocka_unit_test(a_rank_needs_under_32_mib_beyond_the_users_buffers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
