/* Newcomers on other hosts, and over slow links. */
#include <stdlib.h>

#include "trainer.h"

static struct hosts *hosts;
static struct trainer trainer;

static int make_hosts(__attribute__((unused)) void **state) { return (hosts = hosts_create(4)) == NULL; }

static int destroy_hosts(__attribute__((unused)) void **state) { return hosts_destroy(hosts), 0; }

/* The last of four processes is a newcomer, which comes after rank 0 has died, and names the host `named`. */
static void join_after_rank_0(struct rank *self) {
    atomic_int *shrunk = self->shared;
    cast_rank(self, 3);
    if (self->config.newcomer) {
        await_count(shrunk, 2);
        self->config.master_addr = hosts_address(hosts, *(int *)self->context);
    }
    start_trainer(&trainer, &self->config);
    if (self->rank == 0) CHECK_OK(train_once(&trainer)), raise(SIGKILL);
    if (!self->config.newcomer) train_until_size(&trainer, 2), atomic_fetch_add(shrunk, 1);
    train_until_size(&trainer, 3);
    CHECK(own_launch_rank(&trainer) == self->rank);
    finish_trainer(&trainer, self->rank - 1);
}

static void run_without_rank_0(const int *host_of, int named) {
    run_ranks_placed(
        hosts, host_of,
        (struct ranks){4, .no_group = true, .killed = 1, .context = &named, .config.max_world_size = 4},
        join_after_rank_0);
}

TEST(another_rank_on_the_masters_host_takes_over_from_rank_0) { run_without_rank_0((int[]){0, 1, 0, 3}, 0); }

TEST(a_newcomer_may_name_the_host_of_any_live_rank) { run_without_rank_0((int[]){0, 1, 2, 3}, 2); }

TEST(the_job_finds_a_newcomer_on_a_masters_host_that_has_no_rank_left) {
    run_without_rank_0((int[]){0, 1, 2, 0}, 0);
}

enum { STATE_BYTES = 6 << 20 };

static uint8_t bytes[STATE_BYTES], expected[STATE_BYTES];
static const gsync_region REGION = {bytes, STATE_BYTES};

/* The last process is a newcomer. Returns once it has been admitted, with the state still to be copied. */
static void admit_the_last(struct rank *self) {
    fill_state(expected, STATE_BYTES, 1);
    cast_rank(self, self->size - 1);
    CHECK_OK(gsync_group_join(&self->config, &self->group));
    if (!self->config.newcomer) memcpy(bytes, expected, STATE_BYTES);
    for (uint64_t step = 0; gsync_world_size(self->group) < self->size; step++)
        admit_into(&self->group, step);
}

static void limit_host(int host, const char *rate) {
    hosts_shell(hosts, host, "tc qdisc add dev eth0 root tbf rate %s burst 16kb latency 200ms", rate);
}

static void fetch_state(struct rank *self) {
    admit_the_last(self);
    CHECK_OK(gsync_group_catch_up(self->group, &REGION, 1));
    CHECK(memcmp(bytes, expected, STATE_BYTES) == 0);
}

TEST(a_holder_on_a_slow_link_sends_a_small_share) {
    limit_host(0, "1mbit");
    limit_host(1, "100mbit");
    limit_host(2, "100mbit");
    run_ranks_on_hosts(hosts, (int[]){1, 1, 1, 1},
                       (struct ranks){.no_group = true, .config.max_world_size = 4}, fetch_state);
    assert_in_range(hosts_sent_bytes(hosts, 0), 0, STATE_BYTES / 6);
    assert_in_range(hosts_sent_bytes(hosts, 1), STATE_BYTES / 8, STATE_BYTES);
    assert_in_range(hosts_sent_bytes(hosts, 2), STATE_BYTES / 8, STATE_BYTES);
}

/* The links are so slow that the copy cannot end before this has killed the holder. */
static void *die_after_sending_some(void *group) {
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    for (; stats.sent_bytes < 60000; clock_sleep(NS_PER_MS)) CHECK_OK(gsync_group_get_stats(group, &stats));
    raise(SIGKILL);
    return NULL;
}

static void lose_holder_0(struct rank *self) {
    admit_the_last(self);
    if (self->rank == 0) pthread_create(&(pthread_t){0}, NULL, die_after_sending_some, self->group);
    CHECK(gsync_group_catch_up(self->group, &REGION, 1) == GSYNC_ERR_PEER);
    CHECK(gsync_group_rejoined(self->group) == self->config.newcomer);
    gsync_group *next;
    if (self->size == 2)
        return CHECK_ERROR(gsync_group_shrink(self->group, &next), GSYNC_ERR_PEER, "the state is lost");
    if (self->rank == 1) hosts_shell(hosts, 1, "tc qdisc delete dev eth0 root");
    CHECK_OK(gsync_group_shrink(self->group, &next));
    gsync_group_destroy(self->group);
    self->group = next;
    /* What the newcomer has received so far is out of date now. */
    fill_state(expected, STATE_BYTES, 2);
    if (self->rank == 1) memcpy(bytes, expected, STATE_BYTES);
    CHECK_OK(gsync_group_catch_up(self->group, &REGION, 1));
    CHECK(memcmp(bytes, expected, STATE_BYTES) == 0);
}

static void run_losing_holder_0(const int *ranks_on) {
    limit_host(0, "2mbit");
    limit_host(1, "2mbit");
    run_ranks_on_hosts(hosts, ranks_on,
                       (struct ranks){.no_group = true, .killed = 1, .config.max_world_size = 3},
                       lose_holder_0);
}

TEST(a_holder_that_dies_while_it_sends_leaves_no_mixture) { run_losing_holder_0((int[]){1, 1, 1, 0}); }

TEST(the_state_is_lost_with_its_only_holder) { run_losing_holder_0((int[]){1, 0, 1, 0}); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(another_rank_on_the_masters_host_takes_over_from_rank_0, make_hosts,
                                        destroy_hosts),
        cmocka_unit_test_setup_teardown(a_newcomer_may_name_the_host_of_any_live_rank, make_hosts,
                                        destroy_hosts),
        cmocka_unit_test_setup_teardown(the_job_finds_a_newcomer_on_a_masters_host_that_has_no_rank_left,
                                        make_hosts, destroy_hosts),
        cmocka_unit_test_setup_teardown(a_holder_on_a_slow_link_sends_a_small_share, make_hosts,
                                        destroy_hosts),
        cmocka_unit_test_setup_teardown(a_holder_that_dies_while_it_sends_leaves_no_mixture, make_hosts,
                                        destroy_hosts),
        cmocka_unit_test_setup_teardown(the_state_is_lost_with_its_only_holder, make_hosts, destroy_hosts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
