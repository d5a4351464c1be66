/* The statistical rule, on seeded histories of a simulated job. Each rank works and then makes a call, and
 * all leave the call when the last has arrived. */
#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "group/profile/straggler.h"
#include "support/test.h"

enum { RANKS_MOST = 64, STEP_NS = 50000000, TRIALS = 200 };

struct simulation {
    int ranks, calls_per_step;
    double slowdown[RANKS_MOST];
    double noise;        /* the standard deviation of a rank's work, as a share of it */
    double pause_chance; /* of a rank stopping for up to five steps' time */
    bool untimed;        /* only waits are measured, as for small calls in shared memory */
    bool overlapped;     /* a step's calls are started during the work, and only the last is waited for */

    uint64_t seed, calls;
    int64_t now;
    struct timing *timings[RANKS_MOST];
};

static double uniform(uint64_t *seed) { return (random_real(seed) + 1) / 2; }

static double normal(uint64_t *seed) {
    double radius = sqrt(-2 * log(1 - uniform(seed)));
    return radius * cos(2 * M_PI * uniform(seed));
}

static double work_ns(struct simulation *job, int rank) {
    double pause = uniform(&job->seed) < job->pause_chance ? 5 * uniform(&job->seed) : 0;
    return STEP_NS * (fmax(0, 1 + job->slowdown[rank] + job->noise * normal(&job->seed)) + pause);
}

static void record_call(struct simulation *job, const int64_t *arrivals, int64_t last) {
    job->now = last + (job->untimed ? 100 : STEP_NS / 10 / job->calls_per_step);
    job->calls++;
    for (int rank = 0; rank < job->ranks; rank++) {
        struct timing *timing = job->timings[rank];
        struct backoff wait = {.began = arrivals[rank], .waited = last - arrivals[rank]};
        if (!job->untimed) timing_begin_call(timing, arrivals[rank]);
        if (wait.waited) timing_add_wait(timing, job->calls, (rank + 1) % job->ranks, &wait);
        if (!job->untimed) timing_end_call(timing, job->calls, job->now);
    }
}

/* As in DDP, the buckets become ready evenly over the last two thirds of the work. */
static void simulate_overlapped_step(struct simulation *job) {
    static const char BUCKETS[1000];
    int64_t start = job->now, arrivals[RANKS_MOST] = {0};
    double work[RANKS_MOST] = {0};
    for (int rank = 0; rank < job->ranks; rank++) work[rank] = work_ns(job, rank);
    for (int bucket = 1; bucket <= job->calls_per_step; bucket++) {
        int64_t last = 0;
        for (int rank = 0; rank < job->ranks; rank++) {
            int64_t ready = start + (int64_t)(work[rank] * (1 + 2.0 * bucket / job->calls_per_step) / 3);
            arrivals[rank] = ready > job->now ? ready : job->now;
            if (arrivals[rank] > last) last = arrivals[rank];
            job->timings[rank]->is_queued = true;
            job->timings[rank]->output = &BUCKETS[bucket];
        }
        record_call(job, arrivals, last);
    }
}

static void simulate_call(struct simulation *job, bool works) {
    int64_t arrivals[RANKS_MOST] = {0}, last = 0;
    for (int rank = 0; rank < job->ranks; rank++) {
        arrivals[rank] = job->now + (works ? (int64_t)work_ns(job, rank) : 0);
        if (arrivals[rank] > last) last = arrivals[rank];
    }
    record_call(job, arrivals, last);
}

/* Without overlap, all the work precedes a step's first call, which hides it best among the others. */
static gsync_straggler simulate(struct simulation *job, int steps) {
    static struct call_history histories[RANKS_MOST];
    if (!job->now) job->now = 1;
    if (!job->calls_per_step) job->calls_per_step = 1;
    for (int rank = 0; rank < job->ranks; rank++)
        if (!job->timings[rank]) assert_non_null(job->timings[rank] = timing_create(job->ranks, job->now));
    for (int step = 0; step < steps; step++)
        if (job->overlapped) simulate_overlapped_step(job);
        else
            for (int call = 0; call < job->calls_per_step; call++) simulate_call(job, call == 0);
    for (int rank = 0; rank < job->ranks; rank++)
        timing_get_history(job->timings[rank], job->calls, &histories[rank]);
    gsync_straggler found;
    assert_ok(straggler_find(histories, job->ranks, job->calls, &found));
    return found;
}

static void end_simulation(struct simulation *job) {
    for (int rank = 0; rank < job->ranks; rank++) free(job->timings[rank]);
}

static int times_named_after_50_steps(struct simulation job, int trials) {
    int named = 0;
    for (int trial = 0; trial < trials; trial++) {
        struct simulation run = job;
        int slow = trial % job.ranks;
        run.seed = (uint64_t)trial;
        run.slowdown[slow] = 0.1;
        int found = simulate(&run, 50).rank;
        assert_true(found == slow || found == NO_RANK);
        named += found == slow;
        end_simulation(&run);
    }
    return named;
}

TEST(a_rank_that_is_ten_percent_slower_is_named_within_50_steps) {
    static const int RANKS[] = {2, 3, 8, 64}, CALLS[] = {1, 3, 10, 33, 300};
    for (size_t r = 0; r < sizeof RANKS / sizeof *RANKS; r++)
        for (size_t c = 0; c < sizeof CALLS / sizeof *CALLS; c++) {
            struct simulation job = {RANKS[r], CALLS[c], .noise = 0.02, .untimed = (r + c) % 2};
            assert_int_equal(times_named_after_50_steps(job, 8), 8);
            job.overlapped = true;
            assert_int_equal(times_named_after_50_steps(job, 8), 8);
        }
}

TEST(noise_and_pauses_seldom_hide_it) {
    assert_true(times_named_after_50_steps((struct simulation){4, .noise = 0.05}, TRIALS) > TRIALS * 0.95);
    assert_true(times_named_after_50_steps((struct simulation){4, .noise = 0.02, .pause_chance = 0.04},
                                           TRIALS) > TRIALS * 0.95);
}

TEST(equal_ranks_name_nobody_at_any_step) {
    static const double NOISES[] = {0, 0.01, 0.05, 0.1};
    for (int trial = 0; trial < 24; trial++) {
        struct simulation job = {2 + trial % 5,        1 + trial % 3 * 4,      .noise = NOISES[trial % 4],
                                 .pause_chance = 0.03, .untimed = trial >= 12, .seed = (uint64_t)trial};
        job.slowdown[1] = 0.005;
        for (int step = 0; step < 150; step++) {
            gsync_straggler found = simulate(&job, 1);
            assert_true(found.rank == NO_RANK && found.calls == 0 && found.slowdown == 0);
        }
        end_simulation(&job);
    }
}

TEST(one_delay_that_many_overlapped_calls_wait_for_names_nobody) {
    for (int trial = 0; trial < 12; trial++) {
        struct simulation job = {2 + trial % 3,          5 << trial % 6,        .noise = 0.03,
                                 .pause_chance = 0.03,   .untimed = trial >= 6, .overlapped = true,
                                 .seed = (uint64_t)trial};
        for (int step = 0; step < 100; step++) assert_int_equal(simulate(&job, 1).rank, NO_RANK);
        end_simulation(&job);
    }
}

TEST(false_alarms_stay_below_the_significance_level_under_any_noise) {
    enum { MANY = 2000 };
    int named = 0;
    for (int trial = 0; trial < MANY; trial++) {
        struct simulation job = {2, .slowdown = {0.025}, .noise = 0.5, .seed = (uint64_t)trial};
        named += simulate(&job, 130).rank != NO_RANK;
        end_simulation(&job);
    }
    assert_true(named <= MANY * 0.005);
}

TEST(the_slowest_of_several_is_named_with_its_slowdown_and_the_time_lost) {
    for (int untimed = 0; untimed < 2; untimed++) {
        struct simulation job = {7, .slowdown = {[1] = 0.1, [5] = 0.3}, .untimed = untimed};
        gsync_straggler found = simulate(&job, 40);
        assert_true(found.rank == 5 && found.calls == 40);
        assert_true(fabs(found.slowdown - 0.3) < 1e-3 && fabs(found.wait_seconds - 40 * 0.3 * 0.05) < 1e-3);
        end_simulation(&job);
    }
}

TEST(the_answer_follows_a_change_late_in_a_long_run) {
    struct simulation job = {4, 5, .noise = 0.01};
    assert_int_equal(simulate(&job, 20000).rank, NO_RANK);
    job.slowdown[3] = 0.1;
    assert_int_equal(simulate(&job, 50).rank, 3);
    assert_int_equal(simulate(&job, 150).rank, 3);
    job.slowdown[3] = 0;
    assert_int_equal(simulate(&job, 50).rank, NO_RANK);
    job.slowdown[0] = 0.1;
    assert_int_equal(simulate(&job, 50).rank, 0);
    end_simulation(&job);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_that_is_ten_percent_slower_is_named_within_50_steps),
        cmocka_unit_test(noise_and_pauses_seldom_hide_it),
        cmocka_unit_test(equal_ranks_name_nobody_at_any_step),
        cmocka_unit_test(one_delay_that_many_overlapped_calls_wait_for_names_nobody),
        cmocka_unit_test(false_alarms_stay_below_the_significance_level_under_any_noise),
        cmocka_unit_test(the_slowest_of_several_is_named_with_its_slowdown_and_the_time_lost),
        cmocka_unit_test(the_answer_follows_a_change_late_in_a_long_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
