/* Partitions, and hosts that go silent and come back. */
#include "support/hosts.h"
#include "trainer.h"

enum { SILENCE_MS = 1000 };

static struct hosts *hosts;
static struct trainer trainer;

static int make_hosts(__attribute__((unused)) void **state) { return (hosts = hosts_create(3)) == NULL; }

static int destroy_hosts(__attribute__((unused)) void **state) { return hosts_destroy(hosts), 0; }

static void run_on(const int *ranks_on, void *context, void (*body)(struct rank *self)) {
    run_ranks_on_hosts(hosts, ranks_on,
                       (struct ranks){.no_group = true, .config.silence_ms = SILENCE_MS, .context = context},
                       body);
}

struct split {
    uint32_t side;        /* of hosts */
    int first, survivors; /* the ranks that go on */
};

static void live_through_split(struct rank *self) {
    const struct split *split = self->context;
    start_trainer(&trainer, &self->config);
    meet_outside(self);
    if (self->rank == 0) hosts_partition(hosts, split->side);
    int64_t start = clock_ns();
    gsync_status status = GSYNC_OK;
    while (status == GSYNC_OK && gsync_world_size(trainer.group) == self->size) status = train_once(&trainer);
    if (self->rank >= split->first && self->rank < split->first + split->survivors) {
        CHECK(status == GSYNC_OK && gsync_world_size(trainer.group) == split->survivors);
        CHECK(clock_ns() - start < 5 * NS_PER_S);
        finish_trainer(&trainer, self->rank - split->first);
    } else {
        CHECK_ERROR(status, GSYNC_ERR_PEER, "no majority");
        CHECK_ERROR(gsync_group_shrink(trainer.group, &(gsync_group *){NULL}), GSYNC_ERR_PEER, "no majority");
        gsync_group_destroy(trainer.group);
    }
}

TEST(after_a_partition_only_the_majority_goes_on) {
    run_on((int[]){5, 3, 4}, &(struct split){1 << 0, 5, 7}, live_through_split);
}

TEST(a_tie_goes_to_the_side_with_the_lowest_rank) {
    run_on((int[]){2, 1, 1}, &(struct split){1 << 1 | 1 << 2, 0, 2}, live_through_split);
}

/* The host wakes as a laptop does: its network returns a while later, when the others have finished and
 * gone. */
static void sleep_through_the_end(struct rank *self) {
    atomic_int *finished = self->shared;
    start_trainer(&trainer, &self->config);
    meet_outside(self);
    if (self->rank > 0) {
        train_until_size(&trainer, 2);
        finish_trainer(&trainer, self->rank - 1);
        atomic_fetch_add(finished, 1);
        return;
    }
    hosts_cut(hosts, 0);
    pid_t sleeper = getpid();
    if (fork() == 0) {
        kill(sleeper, SIGSTOP);
        await_count(finished, 2);
        kill(sleeper, SIGCONT);
        clock_sleep(SILENCE_MS * NS_PER_MS * 3 / 10);
        hosts_mend(hosts, 0);
        _exit(0);
    }
    CHECK(wait(NULL) > 0);
    CHECK(train_once(&trainer) == GSYNC_ERR_PEER);
    gsync_group_destroy(trainer.group);
}

TEST(a_host_that_slept_does_not_go_on_alone) { run_on((int[]){1, 2, 0}, NULL, sleep_through_the_end); }

struct outage {
    uint32_t lost; /* hosts, which go one after another and come back in the opposite order */
    bool new_address;
};

struct shared_counters {
    atomic_int shrunk;
};

static void train_until_cut_off(struct rank *self) {
    const struct outage *outage = self->context;
    start_trainer(&trainer, &self->config);
    train_until_size(&trainer, self->size - __builtin_popcount(outage->lost >> (self->rank + 1)));
    for (int i = 0; i < 3; i++) CHECK_OK(train_once(&trainer));
    if (self->rank > 0 || outage->lost == 1) hosts_cut(hosts, self->rank);
    raise(SIGKILL);
}

static void reboot_and_rejoin(struct rank *self) {
    const struct outage *outage = self->context;
    struct shared_counters *counters = self->shared;
    int lost = __builtin_popcount(outage->lost), later = __builtin_popcount(outage->lost >> (self->rank + 1));
    if (outage->lost >> self->rank & 1) {
        live_once(self, train_until_cut_off);
        await_count(&counters->shrunk, self->size - lost + later);
        if (outage->new_address)
            hosts_shell(hosts, self->rank,
                        "ip address flush dev eth0; ip address add 10.77.0.99/24 dev eth0");
        hosts_mend(hosts, self->rank);
    }
    start_trainer(&trainer, &self->config);
    CHECK(trainer.rejoined == (outage->lost >> self->rank & 1));
    if (!trainer.rejoined) train_until_size(&trainer, self->size - lost);
    atomic_fetch_add(&counters->shrunk, 1);
    train_until_size(&trainer, self->size);
    finish_trainer(&trainer, self->rank);
}

static const int ONE_EACH[] = {1, 1, 1};

TEST(the_host_of_rank_0_goes_silent_and_rejoins) {
    run_on(ONE_EACH, &(struct outage){1 << 0, false}, reboot_and_rejoin);
}

TEST(a_host_rejoins_while_rank_0_is_away_too) {
    run_on(ONE_EACH, &(struct outage){1 << 0 | 1 << 2, false}, reboot_and_rejoin);
}

TEST(a_host_rejoins_from_a_new_address) {
    run_on(ONE_EACH, &(struct outage){1 << 1, true}, reboot_and_rejoin);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(after_a_partition_only_the_majority_goes_on, make_hosts,
                                        destroy_hosts),
        cmocka_unit_test_setup_teardown(a_tie_goes_to_the_side_with_the_lowest_rank, make_hosts,
                                        destroy_hosts),
        cmocka_unit_test_setup_teardown(a_host_that_slept_does_not_go_on_alone, make_hosts, destroy_hosts),
        cmocka_unit_test_setup_teardown(the_host_of_rank_0_goes_silent_and_rejoins, make_hosts,
                                        destroy_hosts),
        cmocka_unit_test_setup_teardown(a_host_rejoins_while_rank_0_is_away_too, make_hosts, destroy_hosts),
        cmocka_unit_test_setup_teardown(a_host_rejoins_from_a_new_address, make_hosts, destroy_hosts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
