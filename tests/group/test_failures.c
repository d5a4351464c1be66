/* Ranks that die, stop, leave or never come, in the middle of real collectives. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "support/calls.h"
#include "support/ways.h"

static void *die_soon(void *when) {
    clock_sleep(30 * NS_PER_MS);
    atomic_store((_Atomic int64_t *)when, clock_ns());
    kill(getpid(), SIGKILL);
    return NULL;
}

static void work_until_one_dies(struct rank *self) {
    int victim = *(const int *)self->context;
    pthread_t thread;
    meet_outside(self);
    if (self->rank == victim) pthread_create(&thread, NULL, die_soon, self->shared);
    struct calls calls = {.seed = 3, .largest_count = 20000};
    gsync_status status;
    while ((status = random_call(self->group, &calls)) == GSYNC_OK) continue;
    CHECK(status == GSYNC_ERR_PEER && gsync_last_error_rank() == victim);
    CHECK(clock_ns() - atomic_load((_Atomic int64_t *)self->shared) < NS_PER_S);
    CHECK(gsync_barrier(self->group) == GSYNC_ERR_PEER && gsync_last_error_rank() == victim);
}

TEST(a_rank_killed_during_calls_is_named_by_all_within_a_second) {
    for (int victim = 0; victim < 4; victim += 3)
        run_each_way((struct ranks){.size = 4, .killed = 1U << victim, .context = &victim},
                     work_until_one_dies);
}

static void leave_one_behind(struct rank *self) {
    CHECK_OK(gsync_barrier(self->group));
    meet_outside(self);
    CHECK_OK(gsync_group_set_timeout(self->group, 200));
    float value = 0;
    if (self->rank != 2) {
        CHECK_ERROR(gsync_allreduce(self->group, &value, &value, 1, GSYNC_F32, GSYNC_SUM), GSYNC_ERR_TIMEOUT,
                    "rank 2");
        CHECK(gsync_last_error_rank() == 2 && strstr(gsync_last_error(), "#1"));
    }
    meet_outside(self);
}

TEST(the_timeout_names_the_rank_that_never_calls_and_its_last_call) {
    run_each_way((struct ranks){.size = 4}, leave_one_behind);
}

static void leave_early(struct rank *self) {
    meet_outside(self);
    if (self->rank == 1) return;
    CHECK_ERROR(gsync_barrier(self->group), GSYNC_ERR_PEER, "rank 1");
}

TEST(a_rank_that_left_is_named) { run_each_way((struct ranks){.size = 3}, leave_early); }

static void exit_after_the_last_call(struct rank *self) {
    static float values[1 << 18];
    CHECK_OK(gsync_broadcast(self->group, values, 1 << 18, GSYNC_F32, 0));
    _exit(0);
}

TEST(ranks_may_exit_straight_after_their_last_call) {
    for (int i = 0; i < 3; i++) run_each_way((struct ranks){.size = 4}, exit_after_the_last_call);
}

static void *abort_soon(void *group) {
    clock_sleep(50 * NS_PER_MS);
    gsync_group_abort(group, "enough");
    return NULL;
}

static void abort_from_a_thread(struct rank *self) {
    meet_outside(self);
    pthread_t thread;
    bool aborts = self->rank == 1;
    if (aborts) pthread_create(&thread, NULL, abort_soon, self->group);
    if (self->rank != 2) {
        CHECK_ERROR(gsync_barrier(self->group), GSYNC_ERR_ABORTED, "enough");
        CHECK(gsync_last_error_rank() == 1);
    }
    meet_outside(self);
    if (aborts) pthread_join(thread, NULL);
}

TEST(abort_from_another_thread_ends_every_ranks_wait) {
    run_each_way((struct ranks){.size = 3}, abort_from_a_thread);
}

static void abort_after_a_call(struct rank *self) {
    static float values[1 << 17];
    CHECK_OK(gsync_allreduce(self->group, values, values, 1 << 17, GSYNC_F32, GSYNC_SUM));
    gsync_group_abort(self->group, NULL);
}

TEST(a_call_that_one_rank_finished_survives_its_abort_on_the_others) {
    for (int i = 0; i < 10; i++) run_each_way((struct ranks){.size = 6}, abort_after_a_call);
}

static void abort_at_once(struct rank *self) { gsync_group_abort(self->group, NULL); }

static void exit_at_once(struct rank *self) {
    (void)self;
    _exit(0);
}

TEST(every_rank_gets_a_group_that_the_quickest_has_already_failed) {
    for (int i = 0; i < 20; i++)
        run_each_way((struct ranks){.size = 7}, i % 2 ? abort_at_once : exit_at_once);
}

static bool on_third_look(void *looks) { return ++*(int *)looks >= 3; }

static void interrupt_a_wait(struct rank *self) {
    int looks = 0;
    meet_outside(self);
    gsync_set_interrupt_check(on_third_look, &looks);
    if (self->rank == 0) CHECK_ERROR(gsync_barrier(self->group), GSYNC_ERR_ABORTED, "interrupt");
    gsync_set_interrupt_check(NULL, NULL);
    meet_outside(self);
}

TEST(the_interrupt_check_ends_a_wait) { run_each_way((struct ranks){.size = 2}, interrupt_a_wait); }

enum { SHARED_COUNT = 1 << 22 };

struct stopper {
    pid_t peer;
    gsync_group *group;
    _Atomic int calls;
};

static void *stop_the_peer(void *argument) {
    struct stopper *stopper = argument;
    while (atomic_load(&stopper->calls) < 2) clock_sleep(NS_PER_MS / 3);
    kill(stopper->peer, SIGSTOP);
    return abort_soon(stopper->group);
}

/* Rank 1 spends nearly all its time writing to rank 0's buffer, so that is where it stops. */
static void resume_a_stopped_writer(struct rank *self) {
    pid_t pids[2], pid = getpid();
    void *memory;
    CHECK_OK(gsync_allgather(self->group, &pid, pids, 1, GSYNC_I32));
    CHECK_OK(gsync_alloc(self->group, SHARED_COUNT * sizeof(int32_t), &memory));
    int32_t *values = memory;
    struct stopper stopper = {pids[1], self->group, 0};
    pthread_t thread;
    if (self->rank == 0) pthread_create(&thread, NULL, stop_the_peer, &stopper);
    else memset(values, 1, SHARED_COUNT * sizeof *values);
    while (gsync_allreduce(self->group, values, values, SHARED_COUNT, GSYNC_I32, GSYNC_SUM) == GSYNC_OK)
        stopper.calls++;
    if (self->rank == 0) {
        pthread_join(thread, NULL);
        for (int i = 0; i < SHARED_COUNT; i++) values[i] = i;
        kill(pids[1], SIGCONT);
    }
    meet_outside(self);
    for (int i = 0; self->rank == 0 && i < SHARED_COUNT; i++) CHECK(values[i] == i);
    gsync_free(self->group, memory);
}

TEST(no_peer_writes_to_a_shared_buffer_once_a_failed_call_has_returned) {
    for (int i = 0; i < 4; i++)
        run_ranks((struct ranks){.size = 2, .config.chunk_bytes = 1 << 19}, resume_a_stopped_writer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_killed_during_calls_is_named_by_all_within_a_second),
        cmocka_unit_test(the_timeout_names_the_rank_that_never_calls_and_its_last_call),
        cmocka_unit_test(a_rank_that_left_is_named),
        cmocka_unit_test(ranks_may_exit_straight_after_their_last_call),
        cmocka_unit_test(abort_from_another_thread_ends_every_ranks_wait),
        cmocka_unit_test(a_call_that_one_rank_finished_survives_its_abort_on_the_others),
        cmocka_unit_test(every_rank_gets_a_group_that_the_quickest_has_already_failed),
        cmocka_unit_test(the_interrupt_check_ends_a_wait),
        cmocka_unit_test(no_peer_writes_to_a_shared_buffer_once_a_failed_call_has_returned),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
