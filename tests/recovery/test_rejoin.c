#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "group/group.h"
#include "membership/recovery.h"
#include "membership/rejoin_listener.h"
#include "trainer.h"

struct shared_counters {
    atomic_int shrunk; /* survivors that have gone on without the lost */
};

static struct trainer trainer;

static void train_and_die(struct rank *self) {
    start_trainer(&trainer, &self->config);
    CHECK(!trainer.rejoined && trainer.model.weights[0] == 0);
    while (trainer.model.step < 3) CHECK_OK(train_once(&trainer));
    raise(SIGKILL);
}

static void die_and_come_back(struct rank *self) {
    uint64_t lost = *(uint64_t *)self->context;
    struct shared_counters *counters = self->shared;
    int survivors = self->size - __builtin_popcountll(lost);
    if (lost >> self->rank & 1) {
        live_once(self, train_and_die);
        await_count(&counters->shrunk, survivors);
    }
    start_trainer(&trainer, &self->config);
    CHECK(trainer.rejoined == (lost >> self->rank & 1));
    if (!trainer.rejoined) train_until_size(&trainer, survivors);
    atomic_fetch_add(&counters->shrunk, 1);
    train_until_size(&trainer, self->size);
    finish_trainer(&trainer, self->rank);
}

static void run_losing(int size, uint64_t lost) {
    run_alone((struct ranks){size, .no_group = true, .context = &lost}, die_and_come_back);
}

TEST(a_restarted_rank_gets_its_place_and_the_state) { run_losing(3, 1 << 1); }

TEST(the_former_rank_0_rejoins) { run_losing(3, 1 << 0); }

TEST(several_rejoin_a_lone_survivor) { run_losing(4, 1 << 0 | 1 << 1 | 1 << 3); }

static void come_back_by_another_spelling(struct rank *self) {
    char folder[PATH_MAX], path[2 * PATH_MAX];
    CHECK(getcwd(folder, sizeof folder));
    snprintf(path, sizeof path, "%s//./rejoin.store", folder);
    self->config.store_file = self->rank == 0 ? path : "rejoin.store";
    self->config.timeout_ms = 5000; /* too short for a second invitation */
    die_and_come_back(self);
}

TEST(ranks_may_spell_the_store_file_differently) {
    run_alone((struct ranks){2, .no_group = true, .context = &(uint64_t){1 << 1}},
              come_back_by_another_spelling);
}

/* Two ranks die over and over: while waiting, being admitted, catching up or training. */
static void die_at_any_time(struct rank *self) {
    uint64_t seed = *(uint64_t *)self->context + (uint64_t)self->rank;
    if (self->rank % 2 == 0) {
        live_once(self, train_and_die);
        for (int life = 0; life < 8; life++) live_briefly(self, &seed, false);
    }
    start_trainer(&trainer, &self->config);
    train_until_steady(&trainer, self->size);
    finish_trainer(&trainer, self->rank);
}

TEST(ranks_may_die_at_any_point_of_rejoining) {
    run_alone((struct ranks){4, .no_group = true, .context = &(uint64_t){2024}}, die_at_any_time);
}

/* Rank 0 dies as soon as its new job has formed, which is while the others open the group. */
static void die_once_the_job_has_formed(struct rank *self) {
    gsync_group_config config;
    struct job *job;
    bool invited;
    CHECK_OK(group_resolve_config(&self->config, &config));
    CHECK(job_join(&config, &invited, &job) == GSYNC_OK && invited && job_size(job) == self->size);
    raise(SIGKILL);
}

static void come_back_beside_one_that_dies(struct rank *self) {
    struct shared_counters *counters = self->shared;
    if (self->rank < 2) {
        live_once(self, train_and_die);
        await_count(&counters->shrunk, 1);
        if (self->rank == 0) return live_once(self, die_once_the_job_has_formed);
    }
    start_trainer(&trainer, &self->config);
    if (self->rank == 2) {
        train_until_size(&trainer, 1);
        atomic_store(&counters->shrunk, 1);
        for (int waiting = 0; waiting < 2; clock_sleep(NS_PER_MS))
            CHECK_OK(job_find_waiting(group_health(trainer.group), &waiting));
    }
    train_until_size(&trainer, 2);
    finish_trainer(&trainer, self->rank - 1);
}

TEST(a_returning_rank_waits_on_when_another_dies) {
    run_alone((struct ranks){3, .no_group = true}, come_back_beside_one_that_dies);
}

/* The rank is killed with its invitation unread, so it never comes to the rendezvous. */
static void die_once_invited(struct rank *self) {
    gsync_group_config resolved;
    struct bootstrap_config config;
    struct rejoin_listener *listener;
    _Atomic gsync_status invited = GSYNC_OK;
    CHECK_OK(group_resolve_config(&self->config, &resolved));
    CHECK_OK(bootstrap_read_elastic(&resolved, &config));
    CHECK_OK(rejoin_listener_open(&config, NULL, &invited, &listener));
    while (atomic_load(&invited) == GSYNC_OK) clock_sleep(NS_PER_MS);
    raise(SIGKILL);
}

static void invite_one_that_dies(struct rank *self) {
    if (self->rank == 1) return live_once(self, train_and_die), live_once(self, die_once_invited);
    start_trainer(&trainer, &self->config);
    train_until_size(&trainer, 1);
    struct health *health = group_health(trainer.group);
    for (int waiting = 0; waiting == 0; clock_sleep(NS_PER_MS)) CHECK_OK(job_find_waiting(health, &waiting));
    struct job_plan *plan = calloc(1, sizeof *plan + 2);
    CHECK_OK(job_invite(health, (uint8_t[]){false}, 0, plan));
    CHECK_ERROR(job_follow_plan(health, (uint8_t[]){false}, 0, plan, &(struct job *){NULL}), GSYNC_ERR_PEER,
                "rank 1 was lost after it had been invited");
    free(plan);
    finish_trainer(&trainer, 0);
}

TEST(the_death_of_an_invited_rank_ends_the_rendezvous_before_its_time_limit) {
    run_alone((struct ranks){2, .no_group = true}, invite_one_that_dies);
}

static void come_back_wrong(struct rank *self) {
    struct shared_counters *counters = self->shared;
    if (self->rank == 0) {
        start_trainer(&trainer, &self->config);
        train_until_size(&trainer, 1);
        train_until_size(&trainer, 2);
        CHECK(atomic_load(&counters->shrunk));
    } else {
        live_once(self, train_and_die);
        gsync_group_config wrong = self->config;
        wrong.checksum = true;
        CHECK_ERROR(gsync_group_join(&wrong, &self->group), GSYNC_ERR_MISMATCH, "GRADSYNC_CHECKSUM=on");
        wrong.secret = "wrong";
        wrong.timeout_ms = 400;
        CHECK_ERROR(gsync_group_join(&wrong, &self->group), GSYNC_ERR_TIMEOUT,
                    "no running job has admitted this rank");
        atomic_store(&counters->shrunk, 1);
        start_trainer(&trainer, &self->config);
    }
    finish_trainer(&trainer, self->rank);
}

TEST(a_rank_with_other_settings_or_secret_stays_out_and_training_goes_on) {
    run_alone((struct ranks){2, .no_group = true, .config.secret = "right"}, come_back_wrong);
}

static void come_back_as_another_user(struct rank *self) {
    if (setuid(65534) != 0) return; /* a user namespace may have no second user */
    self->config.timeout_ms = 600;
    CHECK_ERROR(gsync_group_join(&self->config, &self->group), GSYNC_ERR_TIMEOUT,
                "no running job has admitted");
}

static void come_back_twice(struct rank *self) {
    if (self->rank == 1) live_once(self, train_and_die), live_once(self, come_back_as_another_user);
    start_trainer(&trainer, &self->config);
    if (self->rank == 0) train_until_size(&trainer, 1);
    train_until_size(&trainer, 2);
    finish_trainer(&trainer, self->rank);
}

TEST(with_no_secret_only_the_same_user_rejoins) {
    run_alone((struct ranks){2, .no_group = true}, come_back_twice);
}

/* Rank 1 has passed the admission of step 7 when rank 2 dies; rank 0 comes to it only after the shrink. */
static void survive_a_step_apart(struct rank *self) {
    gsync_group *next = NULL;
    if (self->rank == 1) CHECK_OK(gsync_group_admit(self->group, 7, &next));
    meet_outside(self);
    if (self->rank == 2) raise(SIGKILL);
    CHECK(gsync_barrier(self->group) == GSYNC_ERR_PEER);
    CHECK_OK(gsync_group_shrink(self->group, &next));
    gsync_group_destroy(self->group);
    self->group = next;
    if (self->rank == 0) CHECK_OK(gsync_group_admit(self->group, 7, &next));
    CHECK_OK(gsync_barrier(self->group));
    CHECK_OK(gsync_group_admit(self->group, 8, &next));
    CHECK(next == NULL);
}

TEST(survivors_that_are_a_step_apart_do_not_miss_each_other) {
    run_alone((struct ranks){3, .killed = 1 << 2}, survive_a_step_apart);
}

/* Two jobs of two ranks differ only in MASTER_PORT, and all their rejoin listeners share four ports. Rank 1
 * of the first dies, while rank 1 of the second waits for a rank 0 that never comes. */
static void wait_beside_another_job(struct rank *self) {
    struct shared_counters *counters = self->shared;
    setenv("GRADSYNC_LISTEN_PORTS", "7000-7003", 1);

    if (self->rank == 1) {
        live_once(self, train_and_die);
        await_count(&counters->shrunk, 1);
        self->config.master_port++, self->config.timeout_ms = 700;
        CHECK_ERROR(gsync_group_join(&self->config, &self->group), GSYNC_ERR_TIMEOUT,
                    "no running job has admitted");
        atomic_fetch_add(&counters->shrunk, 1);
        return;
    }
    start_trainer(&trainer, &self->config);
    train_until_size(&trainer, 1);
    atomic_fetch_add(&counters->shrunk, 1);
    while (atomic_load(&counters->shrunk) < 2)
        CHECK(train_once(&trainer) == GSYNC_OK && gsync_world_size(trainer.group) == 1);
    gsync_group_destroy(trainer.group);
}

TEST(a_job_does_not_take_in_a_rank_of_another_with_the_same_secret) {
    run_alone((struct ranks){2, .no_group = true}, wait_beside_another_job);
}

static void register_state(struct rank *self) {
    int values[2] = {self->rank + 5, self->rank};
    gsync_region regions[] = {{values, sizeof *values}, {NULL, 0}, {NULL, 1}};
    CHECK_ERROR(gsync_group_catch_up(self->group, regions, 3), GSYNC_ERR_ARGUMENT, "regions[2].data is NULL");
    CHECK_OK(gsync_group_catch_up(self->group, regions, 2));
    CHECK(values[0] == 5 && values[1] == self->rank);
    values[0] = self->rank;
    CHECK_OK(gsync_group_catch_up(self->group, regions, 2));
    CHECK(values[0] == self->rank);
    meet_outside(self);
    regions[0].bytes <<= self->rank;
    CHECK_ERROR(gsync_group_catch_up(self->group, regions, 1), GSYNC_ERR_MISMATCH,
                "1 with 8 bytes, against 1 with 4");
}

TEST(catching_up_copies_once_and_checks_the_sizes) { run_ranks((struct ranks){.size = 2}, register_state); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_restarted_rank_gets_its_place_and_the_state),
        cmocka_unit_test(the_former_rank_0_rejoins),
        cmocka_unit_test(several_rejoin_a_lone_survivor),
        cmocka_unit_test(ranks_may_spell_the_store_file_differently),
        cmocka_unit_test(ranks_may_die_at_any_point_of_rejoining),
        cmocka_unit_test(a_returning_rank_waits_on_when_another_dies),
        cmocka_unit_test(the_death_of_an_invited_rank_ends_the_rendezvous_before_its_time_limit),
        cmocka_unit_test(a_rank_with_other_settings_or_secret_stays_out_and_training_goes_on),
        cmocka_unit_test(with_no_secret_only_the_same_user_rejoins),
        cmocka_unit_test(survivors_that_are_a_step_apart_do_not_miss_each_other),
        cmocka_unit_test(a_job_does_not_take_in_a_rank_of_another_with_the_same_secret),
        cmocka_unit_test(catching_up_copies_once_and_checks_the_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
