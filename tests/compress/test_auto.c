#include "compress/syncing.h"
#include "compress/tuner.h"

static void stay_dense(struct rank *self) {
    struct syncer syncer = syncer_open(self->group, "auto", 50000, GSYNC_F32, 0);
    for (int step = 0; step < 2 * TUNER_TRIALS; step++) {
        CHECK_OK(syncer_step(&syncer, GSYNC_AVG));
        CHECK(syncer.codec == CODEC_NONE);
    }
    syncer_close(&syncer);
}

TEST(shared_memory_is_never_compressed) { run_ranks((struct ranks){.size = 2}, stay_dense); }

/* Whatever wins, the ranks agree, and a change of codec loses nothing. */
static void switch_together(struct rank *self) {
    enum { COUNT = 5000, STEPS = 3 * TUNER_TRIALS };
    struct syncer syncer = syncer_open(self->group, "auto", COUNT, GSYNC_F32, 0);
    float *values = syncer.values;
    double *balance = calloc(COUNT, sizeof *balance);
    enum codec codecs[STEPS];
    for (int step = 0; step < STEPS; step++) {
        syncer_fill(&syncer, 100 * step + self->rank);
        for (size_t i = 0; i < COUNT; i++) balance[i] += values[i];
        CHECK_OK(syncer_step(&syncer, GSYNC_AVG));
        for (size_t i = 0; i < COUNT; i++) balance[i] -= values[i];
        codecs[step] = syncer.codec;
    }
    check_same_on_all_ranks(self->group, codecs, sizeof codecs);
    const enum codec *settled = codecs + TUNER_TRIALS, *retried = settled + 4;
    CHECK(settled[0] == settled[1] && settled[1] == settled[3]);
    for (int trial = 0; trial < TUNER_TRIALS; trial++) CHECK((int)retried[trial] == trial / TUNER_REPEATS);

    for (size_t i = 0; i < COUNT; i++) balance[i] -= residual_values(syncer.residual)[i];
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
