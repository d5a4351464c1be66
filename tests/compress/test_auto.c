#include "compress/syncing.h"

static void stay_dense(struct rank *self) {
    struct syncer syncer = syncer_open(self->group, "auto", 50000, GSYNC_F32, 0);
    for (int step = 0; step < 2 * auto_trials(); step++) {
        CHECK_OK(syncer_step(&syncer, GSYNC_AVG));
        CHECK(syncer.compressor == NULL);
    }
    syncer_close(&syncer);
}

TEST(shared_memory_is_never_compressed) { run_ranks((struct ranks){.size = 2}, stay_dense); }

/* Whatever wins, the ranks agree, and a change of compressor loses nothing. */
static void switch_together(struct rank *self) {
    enum { COUNT = 5000, STEPS_MAX = 3 * TUNER_REPEATS * (COMPRESSORS_MAX + 1) };
    struct syncer syncer = syncer_open(self->group, "auto", COUNT, GSYNC_F32, 0);
    float *values = syncer.values;
    double *balance = calloc(COUNT, sizeof *balance);
    ptrdiff_t rows[STEPS_MAX] = {0}; /* -1 for dense */
    for (int step = 0; step < 3 * auto_trials(); step++) {
        syncer_fill(&syncer, 100 * step + self->rank);
        for (size_t i = 0; i < COUNT; i++) balance[i] += values[i];
        CHECK_OK(syncer_step(&syncer, GSYNC_AVG));
        for (size_t i = 0; i < COUNT; i++) balance[i] -= values[i];
        rows[step] = syncer.compressor ? syncer.compressor - COMPRESSORS : -1;
    }
    check_same_on_all_ranks(self->group, rows, sizeof rows);
    const ptrdiff_t *chosen = rows + auto_trials(), *retried = chosen + 4;
    CHECK(chosen[0] == chosen[1] && chosen[1] == chosen[3]);
    for (int i = 0; i < TUNER_REPEATS; i++) CHECK(*retried++ == -1);
    FOR_EACH_COMPRESSOR(row)
    for (int i = 0; row->automatic && i < TUNER_REPEATS; i++) CHECK(*retried++ == row - COMPRESSORS);

    const float *residual = syncer_residual(&syncer);
    for (size_t i = 0; i < COUNT; i++) balance[i] -= residual[i];
    CHECK_OK(gsync_allreduce(self->group, balance, balance, COUNT, GSYNC_F64, GSYNC_SUM));
    for (size_t i = 0; i < COUNT; i++) CHECK(fabs(balance[i]) < 2e-5);
    free(balance);
    syncer_close(&syncer);
}

TEST(over_tcp_all_ranks_measure_and_switch_together) {
    run_ranks((struct ranks){.size = 3, .config.transport = GSYNC_TRANSPORT_TCP}, switch_together);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shared_memory_is_never_compressed),
        cmocka_unit_test(over_tcp_all_ranks_measure_and_switch_together),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
