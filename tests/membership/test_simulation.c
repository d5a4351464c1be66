/* Runs the membership state machine through seeded schedules of faults. simulator/properties.c lists what
 * must hold. `simulate SEED` replays a schedule that fails, with a trace. */
#include <inttypes.h>
#include <stdlib.h>

#include "simulator/simulator.h"
#include "support/test.h"

static struct simulation_result expect_clean(uint64_t seed) {
    struct simulation_result result = simulate(seed, NULL);
    if (*result.violation) fail_msg("seed %" PRIu64 ": %s", seed, result.violation);
    return result;
}

/* The caller frees the result. */
static char *trace_of(uint64_t seed) {
    char *text;
    size_t bytes;
    FILE *trace = open_memstream(&text, &bytes);
    assert_non_null(trace);
    simulate(seed, trace);
    fclose(trace);
    return text;
}

/* A seed stands for its schedule only as long as the generator stays the same, so this checks that too. */
static void expect_clean_schedule(uint64_t seed, const char *fault) {
    char *trace = trace_of(seed);
    if (!strstr(trace, fault)) fail_msg("seed %" PRIu64 " no longer has the fault \"%s\"", seed, fault);
    free(trace);
    expect_clean(seed);
}

TEST(the_majority_outlives_a_partition_that_heals_just_before_the_limit) {
    expect_clean_schedule(1455, "at 1.7704 s: cut of hosts 0x25 from 0x1a, until 24.7139 s");
}

TEST(the_majority_outlives_a_one_way_cut_that_heals) {
    expect_clean_schedule(69, "at 11.1879 s: cut of hosts 0x1 towards 0x2, until 24.7266 s");
}

TEST(a_round_ends_when_ranks_are_lost_after_they_have_answered) {
    expect_clean_schedule(3391, "at 39.8277 s: cut of hosts 0x1 from 0xfe, for good");
    expect_clean_schedule(16924, "at 37.6728 s: kill of 0x1");
}

TEST(only_one_side_goes_on_when_a_partition_heals_during_a_move) {
    expect_clean_schedule(46441, "at 1.4615 s: cut of hosts 0x1 from 0x2, until 8.1902 s");
    expect_clean_schedule(37250, "at 26.5622 s: cut of hosts 0x1 towards 0x6, until 50.5721 s");
    expect_clean_schedule(18824, "at 25.2543 s: cut of hosts 0x1 from 0x2, until 47.1248 s");
}

TEST(a_cancelled_dial_is_not_taken_for_a_death) {
    expect_clean_schedule(44538, "at 10.2496 s: cut of hosts 0x1 from 0x2, until 12.8301 s");
}

TEST(a_seed_replays_its_run) {
    char *first = trace_of(157), *again = trace_of(157), *other = trace_of(158);
    assert_string_equal(first, again);
    assert_string_not_equal(first, other);
    free(first), free(again), free(other);
}

TEST(every_property_holds_in_random_schedules) {
    int majorities = 0, outages = 0, shrinks = 0, moves = 0, largest = 0;
    for (uint64_t seed = 1; seed <= SCHEDULES; seed++) {
        struct simulation_result result = expect_clean(seed);
        majorities += result.majority_checked;
        outages += result.outage_checked;
        shrinks += result.shrinks;
        moves += result.moves;
        if (result.ranks > largest) largest = result.ranks;
    }
    assert_true(majorities > SCHEDULES / 3 && outages > SCHEDULES / 10);
    assert_true(shrinks > SCHEDULES / 2 && moves > SCHEDULES / 20 && largest > 32);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_majority_outlives_a_partition_that_heals_just_before_the_limit),
        cmocka_unit_test(the_majority_outlives_a_one_way_cut_that_heals),
        cmocka_unit_test(a_round_ends_when_ranks_are_lost_after_they_have_answered),
        cmocka_unit_test(only_one_side_goes_on_when_a_partition_heals_during_a_move),
        cmocka_unit_test(a_cancelled_dial_is_not_taken_for_a_death),
        cmocka_unit_test(a_seed_replays_its_run),
        cmocka_unit_test(every_property_holds_in_random_schedules),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
