#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "reducer/model.h"

enum { COUNT = 4096, STEPS = 10, LATE_MS = 30 };

static void make_steps(struct rank *self, gsync_reducer *reducer) {
    static float values[COUNT];
    for (int step = 0; step < STEPS; step++) {
        if (self->rank == 2 && step % 2) clock_sleep(LATE_MS * NS_PER_MS);
        CHECK_OK(gsync_reducer_sync(reducer, values, COUNT, GSYNC_F32));
    }
}

static void measure(struct rank *self) {
    gsync_reducer *reducer = reducer_for(self, CONFIG(0), COUNT);
    gsync_reducer_stats stats = stats_of(reducer);
    CHECK(stats.operations == 0 && stats.latency_p99_seconds == 0 && stats.algorithm_bandwidth == 0);
    int64_t start = clock_ns();
    make_steps(self, reducer);
    double elapsed = (double)(clock_ns() - start) / NS_PER_S;
    stats = stats_of(reducer);
    CHECK(stats.steps == STEPS && stats.operations == STEPS && stats.pending_operations == 0);
    CHECK(stats.bytes_before == sizeof(float) * COUNT * STEPS && stats.bytes_after == stats.bytes_before &&
          stats.sent_bytes > 0);
    CHECK(stats.communication_seconds <= elapsed && stats.hidden_seconds == 0 &&
          stats.algorithm == GSYNC_ALGORITHM_DIRECT);
    CHECK(fabs(stats.latency_mean_seconds * STEPS / stats.communication_seconds - 1) < 1e-9);
    CHECK(fabs(stats.algorithm_bandwidth * stats.communication_seconds / (double)stats.bytes_before - 1) <
          1e-9);
    CHECK(fabs(stats.bus_bandwidth / stats.algorithm_bandwidth - 4.0 / 3) < 1e-9);
    CHECK(stats.latency_p50_seconds > 0 && stats.latency_p50_seconds <= stats.latency_p99_seconds &&
          stats.latency_p99_seconds >= 0.999 * stats.latency_mean_seconds);
    if (self->rank != 2)
        CHECK(stats.slowest_rank == 2 && stats.slowest_wait_seconds > 0 &&
              stats.latency_p99_seconds > LATE_MS / 2e3);
    if (self->rank == 0) {
        CHECK_ERROR(gsync_reducer_get_stats_json(reducer, self->shared, 10), GSYNC_ERR_ARGUMENT, "has 10");
        CHECK_OK(gsync_reducer_get_stats_json(reducer, self->shared, GSYNC_MAX_STATS_JSON_BYTES));
    }
    gsync_reducer_destroy(reducer);
}

/* Python's parser is the independent judge of the JSON, which it gets as `data`. */
static void assert_json(const char *path, const char *condition) {
    char command[1024];
    snprintf(command, sizeof command, "python3 -c 'import json; data = json.load(open(\"%s\")); assert %s'",
             path, condition);
    assert_int_equal(system(command), 0);
}

TEST(statistics_are_measured_and_name_the_rank_that_is_waited_for) {
    const char *json = run_ranks((struct ranks){.size = 3}, measure);
    FILE *file = fopen("stats.json", "w");
    assert_true(file && fputs(json, file) >= 0 && fclose(file) == 0);
    assert_json("stats.json",
                "len(data) == 18 and data[\"operations\"] == 10 and data[\"slowest_rank\"] == 2 and "
                "data[\"algorithm\"] == \"direct\" and data[\"latency_p99_seconds\"] > 0.015");
    unlink("stats.json");
}

static void trace_two_reducers(struct rank *self) {
    setenv("GRADSYNC_TRACE_FILE", "no/such/folder/trace.json", 1);
    gsync_group *doomed;
    gsync_reducer *reducer;
    CHECK_OK(gsync_group_split(self->group, self->rank, 0, &doomed));
    CHECK_ERROR(gsync_reducer_create(doomed, NULL, 1, &reducer), GSYNC_ERR_SYSTEM,
                "GRADSYNC_TRACE_FILE: cannot open no/such");
    gsync_group_destroy(doomed);
    setenv("GRADSYNC_TRACE_FILE", "trace.json", 1);
    for (int i = 0; i < 2; i++) {
        reducer = reducer_for(self, CONFIG(.bucket_bytes = 256), COUNT);
        make_steps(self, reducer);
        gsync_reducer_destroy(reducer);
    }
}

TEST(the_trace_is_one_json_timeline_of_all_ranks_of_the_last_job) {
    for (int job = 0; job < 2; job++) run_ranks((struct ranks){.size = 2}, trace_two_reducers);
    assert_json("trace.json",
                "sorted(e[\"pid\"] for e in data if e[\"name\"] == \"bucket\" and e[\"ph\"] == \"X\" and "
                "e[\"dur\"] >= 0 and e[\"args\"][\"bytes\"] == 256) == [0] * 1280 + [1] * 1280 and "
                "{\"name\": \"rank 1\"} in [e[\"args\"] for e in data]");
    unlink("trace.json");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(statistics_are_measured_and_name_the_rank_that_is_waited_for),
        cmocka_unit_test(the_trace_is_one_json_timeline_of_all_ranks_of_the_last_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
