/* Runs itself again as the ranks of several hosts, where the sum tree is not simply the order of the ranks.
 */
#include <stdio.h>
#include <stdlib.h>

#include "reducer/model.h"

enum { HOSTS = 2, PER_HOST = 3 };

static const char *program;

static void check_sum_by_host(const struct model *model) {
    for (size_t t = 0; t < model->count; t++)
        for (size_t i = 0; i < model->items[t].count; i++) {
            gsync_dtype dtype = model->items[t].dtype;
            double values[PER_HOST], partials[HOSTS];
            for (int host = 0; host < HOSTS; host++) {
                for (int r = 0; r < PER_HOST; r++)
                    values[r] = model_value(model, host * PER_HOST + r, 0, t, i);
                partials[host] = tree_sum(values, PER_HOST, dtype);
            }
            CHECK(model_get(model, t, i) == rounded(tree_sum(partials, HOSTS, dtype), dtype));
        }
}

static void sum_across_hosts(struct rank *self) {
    struct model *model = model_create(10, MIXED_TYPES, 41, 1 + (uint64_t)self->rank);
    for (int strategy = 0; strategy < 3; strategy++) {
        gsync_reducer *reducer = reducer_for(
            self, CONFIG(.strategy = (gsync_strategy)strategy, .sum = true, .adaptive = strategy == 0),
            model->elements);
        for (int step = 0; step < (strategy == 0 ? 16 : 1); step++) {
            model_fill(model, self->rank, 0);
            CHECK_OK(gsync_reducer_sync_tensors(reducer, model->tensors, model->count));
            check_sum_by_host(model);
        }
        gsync_reducer_destroy(reducer);
    }
    model_destroy(model);
}

static void compress_where_it_wins(struct rank *self) {
    enum { COUNT = 1 << 18 };
    static float values[COUNT];
    gsync_reducer *reducer = reducer_for(self, CONFIG(.compression = "auto"), COUNT);
    for (int step = 0; step < 16; step++) {
        for (int i = 0; i < COUNT; i++) values[i] = 1;
        CHECK_OK(gsync_reducer_sync(reducer, values, COUNT, GSYNC_F32));
        CHECK(values[step] > 0.99f && values[step] < 1.01f);
    }
    CHECK(strcmp(stats_of(reducer).compression, "none") != 0);
    gsync_reducer_destroy(reducer);
}

static void run_on_hosts(const char *options, const char *part) {
    char command[4096];
    snprintf(command, sizeof command, "'" SOURCE_DIR "/bench/reducer/slow-link' %s '%s' %s", options, program,
             part);
    assert_int_equal(system(command), 0);
}

TEST(all_strategies_and_adaptive_choices_sum_within_hosts_first) {
    run_on_hosts("--hosts 2 --ranks-per-host 3", "sum");
}

TEST(automatic_compression_turns_on_over_a_slow_link) { run_on_hosts("--rate 100mbit", "compress"); }

int main(int argc, char **argv) {
    program = argv[0];
    if (argc > 1) {
        struct rank self = {0};
        CHECK_OK(gsync_group_create(NULL, &self.group));
        self.rank = gsync_rank(self.group);
        (strcmp(argv[1], "sum") == 0 ? sum_across_hosts : compress_where_it_wins)(&self);
        gsync_group_destroy(self.group);
        return 0;
    }
    if (system("'" SOURCE_DIR "/bench/reducer/slow-link' true") != 0) {
        puts("skipped: no network namespaces here");
        return EXIT_SKIPPED;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_strategies_and_adaptive_choices_sum_within_hosts_first),
        cmocka_unit_test(automatic_compression_turns_on_over_a_slow_link),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
