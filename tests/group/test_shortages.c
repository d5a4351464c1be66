/* One rank runs short of something at every point of a group's life. It must say what it lacked, the others
 * must hear of it long before their timeout, and nobody may leak. */
#include <signal.h>
#include <sys/prctl.h>

#include "group/group.h"
#include "membership/state.h"
#include "support/shortages.h"

enum { RANKS = 3, GROUPS = 4, NOBODY = 65534 };

struct trial {
    void (*impose)(int level); /* the higher the level, the later it tells */
    const char *words;         /* of the error, unless that is for memory */
    int victim, level;
};

struct board {
    atomic_bool stayed_away, sufficed;
};

static gsync_status use(gsync_group *group) {
    int ones = 1, received = -1, rank = gsync_rank(group), size = gsync_world_size(group);
    gsync_request *request;
    TRY(gsync_iallreduce(group, &ones, &ones, 1, GSYNC_I32, GSYNC_SUM, &request));
    TRY(gsync_request_wait(request));
    TRY(gsync_irecv(group, &received, 1, GSYNC_I32, (rank + 1) % size, 0, NULL, &request));
    gsync_status status = gsync_send(group, &rank, 1, GSYNC_I32, (rank + size - 1) % size, 0);
    TRY(gsync_request_wait(request));
    TRY(status);
    CHECK(ones == size && received == (rank + 1) % size);
    return gsync_barrier(group);
}

static gsync_status live(const struct rank *self, gsync_group *groups[GROUPS]) {
    TRY(gsync_group_create(&self->config, &groups[0]));
    TRY(use(groups[0]));
    TRY(gsync_group_split(groups[0], 0, -self->rank, &groups[1]));
    TRY(gsync_group_duplicate(groups[1], NULL, &groups[2]));
    TRY(gsync_barrier(groups[2]));
    TRY(gsync_group_shrink(groups[2], &groups[3]));
    return gsync_barrier(groups[3]);
}

static bool has_stayed_away(void *board) { return atomic_load(&((struct board *)board)->stayed_away); }

/* The victim keeps its groups until the others are through, so that its leaving is not what tells them. */
static void run_short(struct rank *self) {
    const struct trial *trial = self->context;
    struct board *board = self->shared;
    struct holdings before = holdings_now();
    gsync_group *groups[GROUPS] = {0};
    if (self->rank == trial->victim) trial->impose(trial->level);
    else gsync_set_interrupt_check(has_stayed_away, board);
    int64_t start = clock_ns();
    gsync_status status = live(self, groups);
    CHECK(status != GSYNC_ERR_TIMEOUT && clock_ns() - start < 10 * NS_PER_S);
    if (self->rank == trial->victim) {
        CHECK(status == GSYNC_OK || status == GSYNC_ERR_MEMORY || strstr(gsync_last_error(), trial->words));
        atomic_store(&board->sufficed, status == GSYNC_OK);
        atomic_store(&board->stayed_away, !groups[0]);
    }
    meet_outside(self);
    for (int i = 0; i < GROUPS; i++) gsync_group_destroy(groups[i]);
    end_shortages();
    CHECK(holdings_return_to(before));
}

/* Rank 0 does more than the others. Each way takes other levels, so that few runs cover most of them. */
static void raise_until_it_suffices(void (*impose)(int level), const char *words, int stride) {
    for (int way = 0; way < 4; way++) {
        struct trial trial = {impose, words, .victim = way % 2, .level = way * stride / 4};
        struct ranks ranks = {RANKS, .no_group = true, .context = &trial,
                              .config = {.transport = way / 2 ? GSYNC_TRANSPORT_TCP : GSYNC_TRANSPORT_SHM}};
        int failures = 0;
        for (; !((struct board *)run_ranks(ranks, run_short))->sufficed; failures++) trial.level += stride;
        assert_true(failures > 0);
    }
}

TEST(any_allocation_may_fail) { raise_until_it_suffices(ration_allocations, "memory", 19); }

TEST(descriptors_may_run_out_at_any_point) { raise_until_it_suffices(cap_descriptors, "ulimit -n", 5); }

__attribute__((unused)) TEST(address_space_may_run_out_at_any_point) {
    raise_until_it_suffices(cap_address_space, "cannot start the thread", 9);
}

/* The limit does not bind root. */
static void lack_threads(struct rank *self) {
    CHECK(geteuid() != 0 || setuid(NOBODY) == 0);
    prctl(PR_SET_DUMPABLE, 1), prctl(PR_SET_PDEATHSIG, SIGKILL);
    gsync_group *second;
    gsync_request *request;
    CHECK_OK(gsync_group_create(&self->config, &self->group));
    if (self->rank == 1) cap(RLIMIT_NPROC, 0);
    CHECK_ERROR(gsync_group_create(&self->config, &second), GSYNC_ERR_SYSTEM, "cannot start the thread");
    CHECK_OK(gsync_barrier(self->group));
    CHECK_ERROR(self->rank == 1 ? gsync_ibarrier(self->group, &request) : gsync_barrier(self->group),
                GSYNC_ERR_SYSTEM, "cannot start the thread");
    CHECK(self->rank == 1 || gsync_last_error_rank() == 1);
    cap(RLIMIT_NPROC, RLIM_INFINITY);
}

TEST(all_hear_of_a_thread_that_cannot_start) {
    run_ranks((struct ranks){RANKS, .no_group = true}, lack_threads);
}

/* The count is checked before any rank is needed, so the job can be one that never met. */
TEST(more_ranks_than_can_share_memory_are_refused) {
    struct job *job;
    gsync_group_config config;
    assert_ok(group_resolve_config(NULL, &config));
    assert_ok(job_allocate(&(struct bootstrap_config){.size = 1025, .launch_size = 1025}, &job));
    assert_error(group_open_world(job, &config, &(gsync_group *){NULL}), GSYNC_ERR_UNSUPPORTED,
                 "past the limit of 1024");
}

/* Each takes a descriptor, for its shared memory. */
static void hold_many_groups(struct rank *self) {
    enum { MOST = 300 };
    gsync_group *parts[MOST];
    int count = 0;
    cap(RLIMIT_NOFILE, MOST);
    while (count < MOST && gsync_group_split(self->group, 0, 0, &parts[count]) == GSYNC_OK) count++;
    CHECK(count > MOST - 50 && count < MOST && strstr(gsync_last_error(), "ulimit -n"));
    meet_outside(self);
    CHECK_OK(gsync_barrier(parts[0]));
    while (count > 0) gsync_group_destroy(parts[--count]);
}

TEST(groups_can_be_made_until_descriptors_run_out) { run_ranks((struct ranks){.size = 2}, hold_many_groups); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(descriptors_may_run_out_at_any_point),
#ifndef __SANITIZE_ADDRESS__ /* which reserves terabytes of address space */
        cmocka_unit_test(address_space_may_run_out_at_any_point),
#endif
        cmocka_unit_test(all_hear_of_a_thread_that_cannot_start),
        cmocka_unit_test(more_ranks_than_can_share_memory_are_refused),
        cmocka_unit_test(groups_can_be_made_until_descriptors_run_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
