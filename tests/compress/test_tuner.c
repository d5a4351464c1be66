/* The autotuner's cycle of trials, with costs that the test chooses in place of times. */
#include "compress/tuner.h"
#include "support/ranks.h"

enum { RANKS = 2, CANDIDATES = 3, INTERVAL = 4, TRIALS = CANDIDATES * TUNER_REPEATS };

struct tuner_case {
    gsync_op pooling;
    double margin;
    double costs[RANKS][CANDIDATES];
    int winner;
};

/* Only a candidate's second trial has the given cost. The others are slower, the first most of all. */
static void run_cycle(struct rank *self, struct autotuner *tuner, const double *costs, int winner) {
    static const double SLOWDOWN[TUNER_REPEATS] = {100, 1, 2};
    for (int turn = 0; turn < TRIALS + INTERVAL; turn++) {
        int candidate;
        CHECK_OK(autotuner_next(tuner, self->group, &candidate));
        CHECK(candidate == (turn < TRIALS ? turn / TUNER_REPEATS : winner));
        CHECK((tuner->trial != NULL) == (turn < TRIALS));
        autotuner_record(tuner, turn < TRIALS ? costs[candidate] * SLOWDOWN[turn % TUNER_REPEATS] : 0);
    }
}

static void tune_twice(struct rank *self) {
    const struct tuner_case *given = self->context;
    struct autotuner tuner = {CANDIDATES, INTERVAL, given->pooling, .margin = given->margin};
    run_cycle(self, &tuner, given->costs[self->rank], given->winner);
    run_cycle(self, &tuner, (const double[]){900, 100, 900}, 1);
}

TEST(all_ranks_take_the_winner_of_the_pooled_costs_until_the_next_trials) {
    struct tuner_case cases[] = {
        {GSYNC_MIN, 1, {{5, 9, 2}, {5, 4, 9}}, 2},
        {GSYNC_MAX, 1, {{5, 9, 2}, {5, 4, 9}}, 0},
        {GSYNC_MAX, 0.85, {{10, 9, 20}, {10, 9, 20}}, 0},
        {GSYNC_MAX, 0.85, {{10, 8, 7}, {10, 8, 7}}, 1},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        run_ranks((struct ranks){.size = RANKS, .context = &cases[i]}, tune_twice);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_ranks_take_the_winner_of_the_pooled_costs_until_the_next_trials),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
