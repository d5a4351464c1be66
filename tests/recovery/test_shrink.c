#include <pthread.h>
#include <signal.h>

#include "base/clock.h"
#include "support/calls.h"

static void shrink(struct rank *self) {
    gsync_group *survivors;
    CHECK_OK(gsync_group_shrink(self->group, &survivors));
    gsync_group_destroy(self->group);
    self->group = survivors;
}

/* The group holds just the launch ranks that are not `lost`, in order, and works. */
static void check_survivors(struct rank *self, uint64_t lost) {
    int size = 0;
    for (int launched = 0; launched < self->size; launched++) {
        if (lost >> launched & 1) continue;
        CHECK(launched != self->rank || gsync_rank(self->group) == size);
        CHECK(gsync_launch_rank(self->group, size++) == launched);
    }
    CHECK(gsync_world_size(self->group) == size && gsync_launch_rank(self->group, size) == -1);
    struct calls calls = {.seed = lost, .largest_count = 3000};
    for (int i = 0; i < 5; i++) CHECK_OK(random_call(self->group, &calls));
}

static void lose_ranks(struct rank *self) {
    uint64_t lost = *(uint64_t *)self->context;
    float *kept;
    CHECK_OK(gsync_alloc(self->group, 1 << 20, (void **)&kept));
    meet_outside(self);
    if (lost >> self->rank & 1) raise(SIGKILL);
    CHECK(gsync_barrier(self->group) == GSYNC_ERR_PEER);
    shrink(self);
    check_survivors(self, lost);
    kept[1000] = 1;
    CHECK_OK(gsync_allreduce(self->group, kept, kept, 1 << 18, GSYNC_F32, GSYNC_SUM));
    CHECK(kept[1000] == (float)gsync_world_size(self->group));
    gsync_free(self->group, kept);
}

static void run_losing(int size, uint64_t lost, gsync_transport transport) {
    run_ranks((struct ranks){size, .killed = lost, .config.transport = transport, .context = &lost},
              lose_ranks);
}

TEST(survivors_keep_their_order_and_their_buffers) {
    run_losing(4, 1 << 2, GSYNC_TRANSPORT_AUTO);
    run_losing(4, 1 << 0, GSYNC_TRANSPORT_TCP);
}

TEST(the_proven_dead_do_not_count_against_the_survivors) {
    run_losing(2, 1 << 0, GSYNC_TRANSPORT_AUTO);
    run_losing(20, 0xfffff & ~(1 << 9 | 1 << 19), GSYNC_TRANSPORT_AUTO);
}

static void *kill_later(void *delay_ns) {
    clock_sleep(*(int64_t *)delay_ns);
    raise(SIGKILL);
    return NULL;
}

/* The later deaths fall at random within the first shrink, or just after it. */
static void lose_more_meanwhile(struct rank *self) {
    uint64_t seed = *(uint64_t *)self->context + (uint64_t)self->rank, lost = 1 << 0 | 1 << 1 | 1 << 4;
    int64_t delay_ns = (int64_t)random_below(&seed, 6000) * NS_PER_US;
    meet_outside(self);
    if (self->rank == 0) raise(SIGKILL);
    while (gsync_group_status(self->group) == GSYNC_OK) clock_sleep(100 * NS_PER_US);
    if (lost >> self->rank & 1) pthread_create(&(pthread_t){0}, NULL, kill_later, &delay_ns);
    do {
        shrink(self);
        while (gsync_world_size(self->group) > 3 && gsync_group_status(self->group) == GSYNC_OK)
            clock_sleep(NS_PER_MS);
    } while (gsync_world_size(self->group) > 3);
    check_survivors(self, lost);
}

TEST(more_ranks_may_die_during_the_shrink) {
    for (uint64_t seed = 0; seed < 120; seed += 10)
        run_ranks((struct ranks){6, .killed = 1 << 0 | 1 << 1 | 1 << 4, .context = &seed},
                  lose_more_meanwhile);
}

static void leave_or_go_on(struct rank *self) {
    if (self->rank == 1) gsync_group_abort(self->group, "one is leaving");
    CHECK(gsync_barrier(self->group) == GSYNC_ERR_ABORTED);
    if (self->rank == 1) return;
    gsync_group *failed = self->group, *again;
    CHECK_OK(gsync_group_shrink(failed, &self->group));
    CHECK_ERROR(gsync_group_shrink(failed, &again), GSYNC_ERR_STATE, "already");
    CHECK_ERROR(gsync_barrier(failed), GSYNC_ERR_ABORTED, "one is leaving");
    gsync_group_destroy(failed);
    check_survivors(self, 1 << 1);
    meet_outside(&(struct rank){.size = self->size - 1, .shared = self->shared});
    shrink(self);
    check_survivors(self, 1 << 1);
}

TEST(a_rank_that_destroys_the_group_is_left_out_and_a_healthy_group_stays_whole) {
    run_ranks((struct ranks){4, .threads = true}, leave_or_go_on);
}

static void shrink_a_part(struct rank *self) {
    gsync_group *part, *survivors, *grown;
    CHECK_OK(gsync_group_split(self->group, self->rank % 2, -self->rank, &part));
    CHECK_ERROR(gsync_group_admit(part, 0, &grown), GSYNC_ERR_ARGUMENT, "only a part");
    meet_outside(self);
    if (self->rank == 2) raise(SIGKILL);
    CHECK(gsync_barrier(part) == (self->rank % 2 ? GSYNC_OK : GSYNC_ERR_PEER));
    if (self->rank % 2 == 0) {
        CHECK_OK(gsync_group_shrink(part, &survivors));
        CHECK(gsync_world_size(survivors) == 2 && gsync_launch_rank(survivors, 0) == 4 &&
              gsync_launch_rank(survivors, 1) == 0);
        gsync_group_destroy(survivors);
    }
    gsync_group_destroy(part);
    shrink(self);
    check_survivors(self, 1 << 2);
}

TEST(a_part_shrinks_apart_from_its_parent) { run_ranks((struct ranks){6, .killed = 1 << 2}, shrink_a_part); }

static void wait_for_a_rank_that_never_shrinks(struct rank *self) {
    gsync_group *survivors;
    CHECK_ERROR(gsync_group_shrink(NULL, &survivors), GSYNC_ERR_ARGUMENT, "NULL");
    CHECK_ERROR(gsync_group_shrink(self->group, NULL), GSYNC_ERR_ARGUMENT, "NULL");
    meet_outside(self);
    CHECK_OK(gsync_group_set_timeout(self->group, 200));
    if (self->rank == 0)
        CHECK_ERROR(gsync_group_shrink(self->group, &survivors), GSYNC_ERR_TIMEOUT, "waiting for rank 1 (");
    meet_outside(self);
}

TEST(a_rank_that_never_shrinks_is_named) {
    run_ranks((struct ranks){2, .threads = true}, wait_for_a_rank_that_never_shrinks);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(survivors_keep_their_order_and_their_buffers),
        cmocka_unit_test(the_proven_dead_do_not_count_against_the_survivors),
        cmocka_unit_test(more_ranks_may_die_during_the_shrink),
        cmocka_unit_test(a_rank_that_destroys_the_group_is_left_out_and_a_healthy_group_stays_whole),
        cmocka_unit_test(a_part_shrinks_apart_from_its_parent),
        cmocka_unit_test(a_rank_that_never_shrinks_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
