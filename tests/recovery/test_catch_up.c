/* What gsync_group_catch_up copies, and what is left when a rank dies during it. */
#include <stdlib.h>
#include <sys/mman.h>

#include "trainer.h"

enum { STATE_BYTES = 8 << 20 };

static void die(__attribute__((unused)) int number) { raise(SIGKILL); }

/* Only rank 0 has loaded the checkpoint. The victim dies when the copy reaches the middle of its memory. */
static void die_during_the_first_copy(struct rank *self) {
    int victim = *(int *)self->context;
    uint8_t *weights = mmap(NULL, STATE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(weights, self->rank == 0, STATE_BYTES);
    signal(SIGSEGV, die);
    if (self->rank == victim) CHECK(mprotect(weights + STATE_BYTES / 2, 1, PROT_NONE) == 0);
    gsync_region region = {weights, STATE_BYTES};
    CHECK(gsync_group_catch_up(self->group, &region, 1) == GSYNC_ERR_PEER &&
          !gsync_group_rejoined(self->group));

    gsync_group *next;
    if (self->rank > 0)
        CHECK_ERROR(gsync_group_admit(self->group, 0, &next), GSYNC_ERR_STATE, "half written");
    if (victim == 0) {
        for (int repeat = 0; repeat < 2; repeat++)
            CHECK_ERROR(gsync_group_shrink(self->group, &next), GSYNC_ERR_PEER, "the state is lost");
        return;
    }
    CHECK_OK(gsync_group_shrink(self->group, &next));
    gsync_group_destroy(self->group);
    self->group = next;
    CHECK_OK(gsync_group_catch_up(self->group, &region, 1));
    CHECK(!memchr(weights, 0, STATE_BYTES));
}

static void run_first_copy(int victim) {
    run_alone(
        (struct ranks){4, .killed = 1 << victim, .context = &victim, .config.transport = GSYNC_TRANSPORT_SHM},
        die_during_the_first_copy);
}

TEST(the_state_is_lost_if_rank_0_dies_while_it_sends_the_first_copy) { run_first_copy(0); }

TEST(the_first_copy_is_made_again_if_a_receiver_dies) { run_first_copy(1); }

/* Rank 0 takes the catch-up as done, while rank 1 repeats it, as it would if its own call had failed. */
static void repeat_on_one_survivor(struct rank *self) {
    int value = self->rank + 5;
    gsync_region region = {&value, sizeof value};
    CHECK_OK(gsync_group_catch_up(self->group, &region, 1));
    meet_outside(self);
    if (self->rank == 2) raise(SIGKILL);
    CHECK(gsync_barrier(self->group) == GSYNC_ERR_PEER);
    gsync_group *next;
    CHECK_OK(gsync_group_shrink(self->group, &next));
    gsync_group_destroy(self->group);
    self->group = next;
    if (self->rank == 1) CHECK_OK(gsync_group_catch_up(self->group, &region, 1));
    CHECK_OK(gsync_allreduce(self->group, &value, &value, 1, GSYNC_I32, GSYNC_SUM));
    CHECK(value == 10);
    CHECK_OK(gsync_group_catch_up(self->group, &region, 1));
    CHECK_OK(gsync_barrier(self->group));
}

TEST(only_the_survivors_whose_catch_up_failed_need_repeat_it) {
    run_alone((struct ranks){3, .killed = 1 << 2}, repeat_on_one_survivor);
}

static struct trainer trainer;

/* The newcomer keeps its group until the others have gone on, so they cannot be relying on its end. */
static void come_with_other_sizes(struct rank *self) {
    atomic_int *gone_on = self->shared;
    cast_rank(self, 2);
    if (self->config.newcomer) {
        gsync_group *next;
        CHECK_OK(gsync_group_join(&self->config, &self->group));
        gsync_region region = {&trainer.model, 24};
        CHECK_ERROR(gsync_group_catch_up(self->group, &region, 1), GSYNC_ERR_MISMATCH,
                    "1 with 24 bytes, against 2 with");
        CHECK_ERROR(gsync_group_shrink(self->group, &next), GSYNC_ERR_MISMATCH, "regions of other sizes");
        return await_count(gone_on, 2);
    }
    start_trainer(&trainer, &self->config);
    while (trainer.losses == 0) CHECK_OK(train_once(&trainer));
    CHECK(gsync_world_size(trainer.group) == 2);
    atomic_fetch_add(gone_on, 1);
    finish_trainer(&trainer, self->rank);
}

TEST(a_newcomer_whose_regions_differ_in_size_fails_alone) {
    run_alone((struct ranks){3, .no_group = true, .config.max_world_size = 3}, come_with_other_sizes);
}

static void come_with_another_compression(struct rank *self) {
    gsync_reducer_config other = {sizeof other, .compression = "int8"};
    gsync_reducer *reducer;
    gsync_group *next;
    cast_rank(self, 2);
    CHECK_OK(gsync_group_join(&self->config, &self->group));
    if (self->config.newcomer)
        return CHECK_ERROR(gsync_reducer_create(self->group, &other, 100, &reducer), GSYNC_ERR_MISMATCH,
                           "configs differ");
    CHECK_OK(gsync_reducer_create(self->group, NULL, 100, &reducer));
    for (uint64_t step = 0; !admit_into(&self->group, step);) step++;
    CHECK_ERROR(gsync_reducer_move(reducer, self->group), GSYNC_ERR_PEER, "rank 2 was turned away");
    CHECK_OK(gsync_group_shrink(self->group, &next));
    gsync_group_destroy(self->group);
    self->group = next;
    CHECK_OK(gsync_reducer_move(reducer, self->group));
    CHECK(gsync_world_size(self->group) == 2);
    gsync_reducer_destroy(reducer);
}

TEST(a_newcomer_whose_reducer_differs_fails_alone) {
    run_alone((struct ranks){3, .no_group = true, .config.max_world_size = 3}, come_with_another_compression);
}

enum { REGIONS = 700 };

/* Cuts the state into regions of very different sizes, some of them empty. */
static void cut_state(uint8_t *bytes, gsync_region regions[REGIONS]) {
    uint64_t seed = 5;
    size_t used = 0;
    for (int i = 0; i < REGIONS; used += regions[i++].bytes) {
        size_t size = i % 7 == 0 ? 0 : i % 100 == 1 ? random_below(&seed, 1 << 20) : random_below(&seed, 100);
        regions[i] = (gsync_region){bytes + used, i == REGIONS - 1 ? STATE_BYTES - used : size};
    }
}

/* Ranks 0, 2 and 3 hold the same bytes, and rank 1 has drifted from them. A newcomer fetches the state. */
static void fetch_from_holders_that_differ(struct rank *self) {
    static gsync_region regions[REGIONS];
    uint8_t *bytes = calloc(1, STATE_BYTES), *expected = malloc(STATE_BYTES);
    cut_state(bytes, regions);
    fill_state(expected, STATE_BYTES, self->rank == 1 ? 2 : 1);
    cast_rank(self, 4);
    CHECK_OK(gsync_group_join(&self->config, &self->group));
    if (self->config.newcomer) CHECK_OK(gsync_group_catch_up(self->group, regions, REGIONS));
    else memcpy(bytes, expected, STATE_BYTES);
    uint64_t sent_bytes = 0;
    for (uint64_t step = 0; gsync_world_size(self->group) < self->size; step++) {
        if (!admit_into(&self->group, step)) continue;
        CHECK_OK(gsync_group_catch_up(self->group, regions, REGIONS));
        gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
        CHECK_OK(gsync_group_get_stats(self->group, &stats));
        sent_bytes += stats.sent_bytes;
    }
    CHECK(memcmp(bytes, expected, STATE_BYTES) == 0);
    if (!self->config.newcomer) CHECK((sent_bytes > 4096) == (self->rank != 1));
    free(bytes), free(expected);
}

TEST(only_holders_with_the_lowest_ranks_bytes_share_the_sending) {
    run_alone((struct ranks){5, .no_group = true, .config.max_world_size = 5},
              fetch_from_holders_that_differ);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_state_is_lost_if_rank_0_dies_while_it_sends_the_first_copy),
        cmocka_unit_test(the_first_copy_is_made_again_if_a_receiver_dies),
        cmocka_unit_test(only_the_survivors_whose_catch_up_failed_need_repeat_it),
        cmocka_unit_test(a_newcomer_whose_regions_differ_in_size_fails_alone),
        cmocka_unit_test(a_newcomer_whose_reducer_differs_fails_alone),
        cmocka_unit_test(only_holders_with_the_lowest_ranks_bytes_share_the_sending),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
