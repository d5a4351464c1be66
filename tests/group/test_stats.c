/* A group's times, its straggler and its trace, with real ranks. A rank is made late by sleeping, which needs
 * no core. test_straggler_rule.c checks how soon the rule decides, free of the machine's own noise. */
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "support/ranks.h"

enum { SMALL = 2, LARGE = 1 << 15, STEP_US = 10000, STEPS = 50, DOUBLINGS = 5, LATE_MS = 50 };

struct scenario {
    gsync_transport transport;
    gsync_algorithm algorithm;
    size_t count;
    bool overlapped;
    int slow_rank;
};

static gsync_group_stats stats_of(gsync_group *group) {
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    CHECK_OK(gsync_group_get_stats(group, &stats));
    return stats;
}

/* An overlapped step starts a call after each half of its work, as DDP does with two buckets. */
static void make_step(struct rank *self, const struct scenario *scenario, int64_t work_ns) {
    static float values[2][LARGE];
    gsync_request *requests[2];
    if (!scenario->overlapped) {
        clock_sleep(work_ns);
        CHECK_OK(gsync_allreduce(self->group, values, values, scenario->count, GSYNC_F32, GSYNC_SUM));
        return;
    }
    for (int i = 0; i < 2; i++) {
        clock_sleep(work_ns / 2);
        CHECK_OK(gsync_iallreduce(self->group, values[i], values[i], scenario->count, GSYNC_F32, GSYNC_SUM,
                                  &requests[i]));
    }
    for (int i = 0; i < 2; i++) CHECK_OK(gsync_request_wait(requests[i]));
}

/* On a busy machine the scheduler's delays may hide a tenth of a short step, so the steps grow until it
 * shows. */
static void train_until_named(struct rank *self) {
    const struct scenario *scenario = self->context;
    gsync_straggler *found = (gsync_straggler *)self->shared + self->rank;
    *found = (gsync_straggler){.size = sizeof *found, .rank = -1};
    int64_t work_ns = STEP_US * NS_PER_US * (self->rank == scenario->slow_rank ? 11 : 10) / 10;
    for (int i = 0; i <= (scenario->slow_rank < 0 ? 0 : DOUBLINGS) && found->rank < 0; i++) {
        for (int step = 0; step < STEPS; step++) make_step(self, scenario, work_ns << i);
        CHECK_OK(gsync_group_find_straggler(self->group, found));
    }
}

/* The ranks share one core, because a rank on a busier core than the others really is slower. */
static const gsync_straggler *run_on_one_core(struct ranks ranks) {
    cpu_set_t all, one = {0};
    CPU_SET(sched_getcpu(), &one);
    assert_true(sched_getaffinity(0, sizeof all, &all) == 0 && sched_setaffinity(0, sizeof one, &one) == 0);
    const gsync_straggler *found = run_ranks(ranks, train_until_named);
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
    return found;
}

static void check_scenario(struct scenario scenario) {
    struct ranks ranks = {4, .context = &scenario,
                          .config = {.transport = scenario.transport, .algorithm = scenario.algorithm}};
    const gsync_straggler *found = run_on_one_core(ranks);
    assert_int_equal(found->rank, scenario.slow_rank);
    assert_true(found->rank < 0 || (found->calls > 0 && found->wait_seconds > 0 && found->slowdown > 0));
    for (int rank = 1; rank < ranks.size; rank++)
        assert_true(found[rank].rank == found->rank && found[rank].calls == found->calls &&
                    found[rank].slowdown == found->slowdown);
}

static const struct scenario SCENARIOS[] = {
    {GSYNC_TRANSPORT_SHM, GSYNC_ALGORITHM_AUTO, SMALL, false, 2},
    {GSYNC_TRANSPORT_SHM, GSYNC_ALGORITHM_AUTO, LARGE, true, 0},
    {GSYNC_TRANSPORT_SHM, GSYNC_ALGORITHM_RING, SMALL, false, 1},
    {GSYNC_TRANSPORT_TCP, GSYNC_ALGORITHM_AUTO, SMALL, false, 0},
    {GSYNC_TRANSPORT_TCP, GSYNC_ALGORITHM_RING, LARGE, false, 1},
    {GSYNC_TRANSPORT_TCP, GSYNC_ALGORITHM_TREE, LARGE, true, 3},
};

TEST(all_ranks_name_the_one_that_is_ten_percent_slower) {
    for (size_t i = 0; i < sizeof SCENARIOS / sizeof *SCENARIOS; i++) check_scenario(SCENARIOS[i]);
}

TEST(equal_ranks_name_nobody) {
    for (size_t i = 0; i < sizeof SCENARIOS / sizeof *SCENARIOS; i++) {
        struct scenario equal = SCENARIOS[i];
        equal.slow_rank = -1;
        check_scenario(equal);
    }
}

static void wait_and_transfer(struct rank *self) {
    static float values[LARGE];
    int64_t start = clock_ns();
    gsync_group_stats stats = stats_of(self->group);
    CHECK(stats.wait_seconds == 0 && stats.transfer_seconds == 0 && stats.most_awaited_rank == -1);
    for (int call = 0; call < 10; call++) {
        if (self->rank == 1) clock_sleep(LATE_MS * NS_PER_MS);
        CHECK_OK(
            gsync_allreduce(self->group, values, values, call % 2 ? LARGE : SMALL, GSYNC_F32, GSYNC_SUM));
    }
    double elapsed = (double)(clock_ns() - start) / NS_PER_S, late = 10 * LATE_MS / 1e3;
    stats = stats_of(self->group);
    CHECK(stats.transfer_seconds > 0 && stats.sent_bytes >= 5 * sizeof values);
    CHECK(stats.wait_seconds + stats.transfer_seconds <= elapsed - (self->rank == 1 ? late : 0));
    if (self->rank == 0)
        CHECK(stats.wait_seconds > late / 2 && stats.most_awaited_rank == 1 &&
              stats.most_awaited_seconds == stats.wait_seconds);

    /* A program built before the struct grew gets only the fields that it knows. */
    stats = (gsync_group_stats){.size = offsetof(gsync_group_stats, wait_seconds), .wait_seconds = -1};
    CHECK_OK(gsync_group_get_stats(self->group, &stats));
    CHECK(stats.calls == 10 && stats.wait_seconds == -1);
}

TEST(time_in_collectives_is_split_into_waiting_and_transfer) {
    run_ranks((struct ranks){2, .config.transport = GSYNC_TRANSPORT_SHM}, wait_and_transfer);
    run_ranks((struct ranks){2, .config.transport = GSYNC_TRANSPORT_TCP}, wait_and_transfer);
}

static void ask_at_once(struct rank *self) {
    gsync_straggler found = GSYNC_INIT(gsync_straggler);
    CHECK_ERROR(gsync_group_find_straggler(NULL, &found), GSYNC_ERR_ARGUMENT, "group is NULL");
    if (self->rank == 0)
        CHECK_ERROR(gsync_group_find_straggler(self->group, NULL), GSYNC_ERR_ARGUMENT, "gsync_straggler");
    gsync_request *pending;
    CHECK_OK(gsync_ibarrier(self->group, &pending));
    CHECK_OK(gsync_group_find_straggler(self->group, &found));
    CHECK(found.rank == -1 && gsync_request_test(pending));
    CHECK_OK(gsync_request_wait(pending));
}

TEST(a_new_group_has_no_straggler_and_a_bad_argument_harms_nothing) {
    run_ranks((struct ranks){.size = 1}, ask_at_once);
    run_ranks((struct ranks){.size = 3, .threads = true}, ask_at_once);
}

static void trace_calls(struct rank *self) {
    setenv("GRADSYNC_TRACE_FILE", self->context, 1);
    gsync_group *reversed;
    gsync_request *request;
    int64_t values[2] = {0};
    CHECK_OK(gsync_group_create(&self->config, &self->group));
    CHECK_OK(gsync_allreduce(self->group, values, values, 1, GSYNC_I64, GSYNC_SUM));
    CHECK_OK(gsync_group_split(self->group, 0, -self->rank, &reversed));
    CHECK_OK(gsync_ibroadcast(reversed, values, 2, GSYNC_I64, 1, &request));
    CHECK_OK(gsync_request_wait(request));
    meet_outside(self);
    CHECK(gsync_allreduce(reversed, values, values, 1 + (size_t)self->rank, GSYNC_I64, GSYNC_SUM) !=
          GSYNC_OK);
    gsync_group_destroy(reversed);
}

/* Python's parser is the independent judge of the JSON. */
TEST(the_trace_has_every_collective_of_the_last_job) {
    static const char CHECK_TRACE[] =
        "python3 -c 'import json\n"
        "spans = [e for e in json.load(open(\"collectives.json\")) if e[\"ph\"] == \"X\"]\n"
        "for rank in 0, 1:\n"
        "    own = sorted((e for e in spans if e[\"pid\"] == rank), key=lambda e: e[\"ts\"])\n"
        "    assert [e[\"args\"][\"number\"] for e in own] == [1, 2, 1, 2], own\n"
        "    assert own[0][\"name\"] == \"allreduce\" and own[2][\"name\"] == \"broadcast\"\n"
        "    assert own[0][\"args\"][\"call\"] == \"allreduce(1 x i64, sum)\"\n"
        "    assert own[0][\"args\"][\"sent_bytes\"] == 8 and own[0][\"tid\"] != own[2][\"tid\"]\n"
        "    assert [\"failed\" in e[\"args\"] for e in own] == [False, False, False, True]\n"
        "    assert all(0 <= e[\"args\"][\"wait_us\"] <= e[\"dur\"] for e in own)'";
    for (int job = 0; job < 2; job++)
        run_ranks((struct ranks){2, .no_group = true, .context = "collectives.json"}, trace_calls);
    assert_int_equal(system(CHECK_TRACE), 0);
    unlink("collectives.json");
}

TEST(a_trace_that_cannot_be_opened_fails_no_group) {
    run_ranks((struct ranks){2, .no_group = true, .context = "no/such/folder/trace.json"}, trace_calls);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_ranks_name_the_one_that_is_ten_percent_slower),
        cmocka_unit_test(equal_ranks_name_nobody),
        cmocka_unit_test(time_in_collectives_is_split_into_waiting_and_transfer),
        cmocka_unit_test(a_new_group_has_no_straggler_and_a_bad_argument_harms_nothing),
        cmocka_unit_test(the_trace_has_every_collective_of_the_last_job),
        cmocka_unit_test(a_trace_that_cannot_be_opened_fails_no_group),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
