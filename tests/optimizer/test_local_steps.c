/* Local steps, against a scalar simulation of all ranks. */
#include <math.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "optimizer/optimizer.h"
#include "optimizer/trainer.h"

enum { COUNT = 301, TENSORS = 3, RANKS = 3, STEPS = 22, H = 6 };

#define LOCAL(...) ((gsync_optimizer_config){sizeof(gsync_optimizer_config), .local_steps = H, __VA_ARGS__})

/* Three tensors, of which the middle one is small enough for a bucket of its own kind. */
struct parameters {
    float values[COUNT];
    gsync_tensor tensors[TENSORS];
};

static void parameters_init(struct parameters *parameters) {
    static const int64_t LENGTHS[] = {100, 1, 200};
    for (int i = 0; i < COUNT; i++) parameters->values[i] = (float)(i % 7);
    for (int t = 0, first = 0; t < TENSORS; first += (int)LENGTHS[t++])
        parameters->tensors[t] = floats(parameters->values + first, &LENGTHS[t]);
}

static double updated(double value, int rank, int step, int i) {
    return value - 0.1 * (value - sin(rank + 3 * step + i));
}

struct method {
    int fragments;
    bool overlaps;
    double rate, momentum;
};

struct simulation {
    struct method method;
    double own[RANKS], weights, momentum;
    double sent[RANKS]; /* the changes in flight */
    bool in_flight;
};

/* Rank r weighs r + 1. */
static void simulate_apply(struct simulation *s) {
    double mean = 0;
    for (int rank = 0; rank < RANKS; rank++) mean += s->sent[rank] * (rank + 1) / 6;
    s->momentum = s->method.momentum * s->momentum + mean;
    double update = s->method.rate * (mean + s->method.momentum * s->momentum);
    s->weights -= update;
    for (int rank = 0; rank < RANKS; rank++) s->own[rank] += s->sent[rank] - update;
    s->in_flight = false;
}

static double simulate(struct method method, int i, int rank, int steps) {
    double first = i % 7;
    struct simulation s = {method, {first, first, first}, .weights = first};
    int fragment = i / (COUNT / method.fragments);
    if (fragment == method.fragments) fragment--; /* the last has the remainder */
    for (int step = 1, round = H / method.fragments; step <= steps; step++) {
        for (int r = 0; r < RANKS; r++) s.own[r] = updated(s.own[r], r, step, i);
        if (step % round && step < STEPS) continue;
        if (s.in_flight) simulate_apply(&s);
        if ((step / round - 1) % method.fragments != fragment && step < STEPS) continue;
        for (int r = 0; r < RANKS; r++) s.sent[r] = s.weights - s.own[r];
        s.in_flight = true;
        if (!method.overlaps || step == STEPS) simulate_apply(&s);
    }
    return s.own[rank];
}

static struct trainer trainer_for(struct rank *self, struct method method, const char *compression) {
    return trainer_create(self,
                          CONFIG(.async_updates = method.overlaps, .bucket_bytes = 512, .dense_below = 2,
                                 .compression = compression),
                          LOCAL(.fragments = method.fragments, .outer_rate = method.rate,
                                .outer_momentum = method.momentum, .local_residual = 0.5),
                          COUNT);
}

static void take_step(struct rank *self, gsync_optimizer *optimizer, struct parameters *parameters,
                      int step) {
    for (int i = 0; i < COUNT; i++)
        parameters->values[i] = (float)updated(parameters->values[i], self->rank, step, i);
    CHECK_OK(gsync_optimizer_local_step(optimizer, self->rank + 1));
    if (step == STEPS || gsync_optimizer_should_sync(optimizer))
        CHECK_OK(gsync_optimizer_outer_step(optimizer, parameters->tensors, TENSORS, step == STEPS, NULL));
}

static void check_equal_everywhere(struct rank *self, const struct parameters *parameters) {
    float highest[COUNT];
    CHECK_OK(gsync_allreduce(self->group, parameters->values, highest, COUNT, GSYNC_F32, GSYNC_MAX));
    for (int i = 0; i < COUNT; i++) CHECK(highest[i] == parameters->values[i]);
}

static const struct method METHODS[] = {{1, false, 1, 0}, {1, false, 0.7, 0.6}, {3, false, 0.7, 0.6},
                                        {1, true, 1, 0},  {2, true, 0.7, 0.6},  {6, true, 1.5, 0}};

static void match_the_simulation(struct rank *self) {
    for (size_t m = 0; m < 2 * COUNT_OF(METHODS); m++) {
        struct trainer trainer = trainer_for(self, METHODS[m / 2], m % 2 ? "topk:1" : NULL);
        struct parameters parameters;
        parameters_init(&parameters);
        CHECK_OK(gsync_optimizer_begin_local_steps(trainer.optimizer, parameters.tensors, TENSORS));
        for (int step = 1; step <= STEPS; step++) {
            take_step(self, trainer.optimizer, &parameters, step);
            for (int i = step % 5; i < COUNT; i += 5)
                CHECK(fabs(parameters.values[i] - simulate(METHODS[m / 2], i, self->rank, step)) < 2e-5);
        }
        check_equal_everywhere(self, &parameters);
        trainer_destroy(&trainer);
    }
}

TEST(every_step_matches_a_simulation_and_the_last_leaves_equal_weights) {
    run_ranks((struct ranks){.size = RANKS, .threads = true}, match_the_simulation);
}

static void add_and_sync(gsync_optimizer *optimizer, struct parameters *parameters, const float *change,
                         double weight) {
    for (int i = 0; i < COUNT; i++) parameters->values[i] += change[i];
    CHECK_OK(gsync_optimizer_local_step(optimizer, weight));
    CHECK_OK(gsync_optimizer_outer_step(optimizer, parameters->tensors, TENSORS, false, NULL));
}

/* Both ranks make the same changes, whatever their parameters are. So the shared weights gain just what a
 * rank has sent, and must be those of an optimizer without local_residual. The rest decays by 0.95. */
static void keep_unsent_changes(struct rank *self) {
    const double *weights = self->context, share = weights[self->rank] / (weights[0] + weights[1]);
    gsync_reducer_config config = CONFIG(.dense_below = 2, .compression = "topk-2bit:0.1");
    struct trainer plain = trainer_create(self, config, LOCAL(.fragments = 1), COUNT),
                   keeping = trainer_create(self, config, LOCAL(.local_residual = 0.5), COUNT);
    struct parameters shared, own, before;
    parameters_init(&shared), parameters_init(&own);
    CHECK_OK(gsync_optimizer_begin_local_steps(plain.optimizer, shared.tensors, TENSORS));
    CHECK_OK(gsync_optimizer_begin_local_steps(keeping.optimizer, own.tensors, TENSORS));
    float change[COUNT];
    double unsent[COUNT] = {0};
    uint64_t seed = 5;
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < COUNT; i++) change[i] = (float)random_real(&seed);
        before = shared;
        add_and_sync(plain.optimizer, &shared, change, weights[self->rank]);
        add_and_sync(keeping.optimizer, &own, change, weights[self->rank]);
        for (int i = 0; i < COUNT; i++) {
            unsent[i] = 0.95 * (unsent[i] + change[i] - (shared.values[i] - before.values[i]));
            CHECK(fabs(own.values[i] - shared.values[i] - 0.5 * fmin(1, 2 * share) * unsent[i]) < 0.01);
        }
    }
    CHECK_OK(gsync_optimizer_outer_step(keeping.optimizer, own.tensors, TENSORS, true, NULL));
    check_equal_everywhere(self, &own);
    trainer_destroy(&keeping);
    trainer_destroy(&plain);
}

TEST(a_share_of_the_unsent_change_stays_in_the_parameters_and_is_sent_once) {
    run_ranks((struct ranks){.size = 2, .context = (double[]){3, 3}}, keep_unsent_changes);
    run_ranks((struct ranks){.size = 2, .context = (double[]){1, 2}}, keep_unsent_changes);
}

/* The first step adds 64 to every parameter. The compressor has no decay, so rounds without a change must
 * bring all of that to the shared weights, once. */
static void send_the_rest_in_time(struct rank *self) {
    for (int run = 0; run < 8; run++) {
        struct model *model = model_create(7, MIXED_TYPES, 5, (uint64_t)self->rank);
        gsync_reducer_config config = CONFIG(.async_updates = run % 2, .compression = "topk:0.25",
                                             .bucket_bytes = 4096, .dense_below = 16);
        struct trainer trainer = trainer_create(
            self, config, LOCAL(.fragments = run / 2 % 2 ? 3 : 1, .local_residual = run < 4 ? 0.5 : 1),
            model->elements);
        for (int round = -1; round < 90; round++) {
            for (size_t t = 0; round < 1 && t < model->count; t++)
                for (size_t i = 0; i < model->items[t].count; i++) model_set(model, t, i, 64 * (round + 1));
            if (round < 0) {
                CHECK_OK(gsync_optimizer_begin_local_steps(trainer.optimizer, model->tensors, model->count));
                continue;
            }
            CHECK_OK(gsync_optimizer_local_step(trainer.optimizer, 1));
            CHECK_OK(gsync_optimizer_outer_step(trainer.optimizer, model->tensors, model->count, round == 89,
                                                NULL));
        }
        for (size_t t = 0; t < model->count; t++)
            for (size_t i = 0; i < model->items[t].count; i++) CHECK(model_get(model, t, i) == 64);
        model_check_gaps(model);
        trainer_destroy(&trainer);
        model_destroy(model);
    }
}

TEST(the_unsent_change_arrives_once_with_any_type_strides_fragments_and_overlap) {
    run_ranks((struct ranks){.size = 2, .threads = true}, send_the_rest_in_time);
}

/* A second optimizer that is given the first one's outer state takes the same outer step. */
static void copy_outer_state(struct rank *self) {
    struct trainer first = trainer_for(self, METHODS[1], NULL), second = trainer_for(self, METHODS[1], NULL);
    struct parameters parameters, copy, momentum;
    parameters_init(&parameters), parameters_init(&copy), parameters_init(&momentum);
    CHECK_ERROR(gsync_optimizer_get_outer_state(first.optimizer, copy.tensors, NULL, TENSORS),
                GSYNC_ERR_STATE, "begin_local_steps");
    CHECK_OK(gsync_optimizer_begin_local_steps(first.optimizer, parameters.tensors, TENSORS));
    CHECK_OK(gsync_optimizer_begin_local_steps(second.optimizer, copy.tensors, TENSORS));
    for (int step = 1; step <= H; step++) take_step(self, first.optimizer, &parameters, step);
    CHECK_OK(gsync_optimizer_get_outer_state(first.optimizer, copy.tensors, momentum.tensors, TENSORS));
    CHECK_OK(gsync_optimizer_set_outer_state(second.optimizer, copy.tensors, momentum.tensors, TENSORS));
    CHECK(gsync_optimizer_set_outer_state(second.optimizer, momentum.tensors, NULL, 2) != GSYNC_OK);
    for (int step = H + 1; step <= 2 * H; step++) take_step(self, second.optimizer, &copy, step);
    for (int i = 0; i < COUNT; i++)
        CHECK(fabs(copy.values[i] - simulate(METHODS[1], i, self->rank, 2 * H)) < 2e-5);
    trainer_destroy(&second);
    trainer_destroy(&first);
}

TEST(the_outer_state_can_be_copied_out_and_in) {
    run_ranks((struct ranks){.size = RANKS, .threads = true}, copy_outer_state);
}

static void resume(struct rank *self) {
    for (size_t m = 0; m < COUNT_OF(METHODS); m++) {
        struct trainer first = trainer_for(self, METHODS[m], "topk-2bit:0.1"),
                       second = trainer_for(self, METHODS[m], "topk-2bit:0.1");
        struct parameters unbroken, resumed;
        parameters_init(&unbroken);
        parameters_init(&resumed);
        CHECK_OK(gsync_optimizer_begin_local_steps(first.optimizer, unbroken.tensors, TENSORS));
        for (int step = 1; step <= 14; step++) take_step(self, first.optimizer, &unbroken, step);
        CHECK_OK(gsync_optimizer_save_file(first.optimizer, "local.state"));
        CHECK_OK(gsync_optimizer_load_file(second.optimizer, "local.state"));
        memcpy(resumed.values, unbroken.values, sizeof resumed.values);
        for (int step = 15; step <= STEPS; step++) take_step(self, first.optimizer, &unbroken, step);
        for (int step = 15; step <= STEPS; step++) take_step(self, second.optimizer, &resumed, step);
        for (int i = 0; i < COUNT; i++) CHECK(resumed.values[i] == unbroken.values[i]);
        check_equal_everywhere(self, &resumed);
        trainer_destroy(&first);
        trainer_destroy(&second);
    }
}

TEST(a_saved_state_resumes_with_the_same_bits_in_the_middle_of_a_round) {
    run_ranks((struct ranks){.size = RANKS}, resume);
    unlink("local.state");
}

/* The sample was saved by two ranks that had moved weights of {8, 8} by 2 in each of three rounds of one
 * step, in two fragments with overlap, at a momentum of 0.5. It must load for ever. */
static void load_version_2(struct rank *self) {
    const char *sample = SOURCE_DIR "/tests/optimizer/samples/optimizer-2.bin";
    gsync_optimizer_config config = {sizeof config, .local_steps = 2, .fragments = 2, .outer_momentum = 0.5};
    struct trainer trainer = trainer_create(self, CONFIG(.async_updates = true), config, 2);
    float values[2] = {8, 8};
    gsync_tensor tensor = floats(values, &(int64_t){2});
    CHECK_OK(gsync_optimizer_load_file(trainer.optimizer, sample));
    CHECK_OK(gsync_optimizer_begin_local_steps(trainer.optimizer, &tensor, 1));
    CHECK(values[0] == 8 - 2 * 1.5F && values[1] == 8 - 4 * 1.5F);
    gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
    CHECK_OK(gsync_optimizer_outer_step(trainer.optimizer, &tensor, 1, false, &result));
    CHECK(result.step == 4 && result.weight == 4 && result.norm == 4);
    CHECK(values[0] == 5 - (4 + 0.5F * 5) && values[1] == 2);
    gsync_optimizer_destroy(trainer.optimizer);
    CHECK_OK(gsync_optimizer_create(&trainer.backend, NULL, &trainer.optimizer));
    CHECK_ERROR(gsync_optimizer_load_file(trainer.optimizer, sample), GSYNC_ERR_ARGUMENT, "set local_steps");
    trainer_destroy(&trainer);
}

TEST(format_version_2_still_loads) {
    for (int size = 1; size <= 3; size++) run_ranks((struct ranks){.size = size}, load_version_2);
}

/* The ranks have sent a change of 2, and then go back to the shared weights, which do not hold it yet. */
static void begin_with_a_change_in_flight(struct rank *self) {
    struct trainer trainer = trainer_create(self, CONFIG(.async_updates = true), LOCAL(.fragments = 1), 1);
    gsync_optimizer *optimizer = trainer.optimizer;
    float value = 8;
    gsync_tensor tensor = floats(&value, &(int64_t){1});
    CHECK_OK(gsync_optimizer_begin_local_steps(optimizer, &tensor, 1));
    for (int round = 0; round < 3; round++) {
        value += round == 1 ? 0 : 2;
        CHECK_OK(gsync_optimizer_local_step(optimizer, 1));
        CHECK_OK(gsync_optimizer_outer_step(optimizer, &tensor, 1, false, NULL));
        CHECK(value == (round < 2 ? 10 : 12));
        if (round > 0) continue;
        CHECK_OK(gsync_optimizer_begin_local_steps(optimizer, &tensor, 1));
        CHECK(value == 8);
        CHECK_OK(gsync_optimizer_save_file(optimizer, "flight.state"));
        CHECK_OK(gsync_optimizer_load_file(optimizer, "flight.state"));
    }
    CHECK_OK(gsync_optimizer_outer_step(optimizer, &tensor, 1, false, NULL));
    CHECK(value == 12);
    trainer_destroy(&trainer);
}

TEST(a_change_in_flight_counts_once_after_the_parameters_are_set_back) {
    run_ranks((struct ranks){.size = 2}, begin_with_a_change_in_flight);
    unlink("flight.state");
}

/* Some of the 64 fragments of the smaller model are empty. */
static void take_any_tensors(struct rank *self) {
    for (int run = 0; run < 4; run++) {
        size_t count = run < 2 ? 7 : 1;
        struct model *model = model_create(count, MIXED_TYPES, 5, (uint64_t)self->rank);
        if (count == 1) model->items[0].shape[0] = 3, model->items[0].count = 3;
        gsync_optimizer_config config = {sizeof config, .local_steps = 64, .fragments = run < 2 ? 2 : 64};
        struct trainer trainer = trainer_create(
            self, CONFIG(.async_updates = run % 2, .compression = "topk:1"), config, model->elements);
        model_fill(model, 0, 0);
        CHECK_OK(gsync_optimizer_begin_local_steps(trainer.optimizer, model->tensors, count));
        for (size_t t = 0; t < count; t++)
            for (size_t i = 0; i < model->items[t].count; i++) model_set(model, t, i, 64 * (self->rank + 1));
        CHECK_OK(gsync_optimizer_local_step(trainer.optimizer, 1));
        for (int round = 0; round < 3; round++)
            CHECK_OK(gsync_optimizer_outer_step(trainer.optimizer, model->tensors, count, round == 2, NULL));
        for (size_t t = 0; t < count; t++)
            for (size_t i = 0; i < model->items[t].count; i++)
                CHECK(fabs(model_get(model, t, i) - 96) < 0.01);
        trainer_destroy(&trainer);
        model_destroy(model);
    }
}

TEST(parameters_may_have_any_type_and_strides_and_be_fewer_than_the_fragments) {
    run_ranks((struct ranks){.size = 2}, take_any_tensors);
}

static void overflow(struct rank *self) {
    for (size_t m = 2; m < 6; m += 2) {
        struct trainer trainer = trainer_for(self, METHODS[m], "int8");
        struct parameters parameters;
        parameters_init(&parameters);
        CHECK_OK(gsync_optimizer_begin_local_steps(trainer.optimizer, parameters.tensors, TENSORS));
        for (int i = 0; self->rank == 1 && i < COUNT; i++) parameters.values[i] = NAN;
        for (int step = 1; step <= STEPS; step++) take_step(self, trainer.optimizer, &parameters, step);
        for (int i = 0; i < COUNT; i++) CHECK(isfinite(parameters.values[i]));
        CHECK(parameters.values[6] < 3);
        check_equal_everywhere(self, &parameters);
        trainer_destroy(&trainer);
    }
}

TEST(a_rank_that_diverges_is_set_back_to_the_shared_weights) {
    run_ranks((struct ranks){.size = 2}, overflow);
}

static void refuse_config(const gsync_optimizer_backend *backend, gsync_optimizer_config config,
                          const char *words) {
    CHECK_ERROR(gsync_optimizer_create(backend, &config, &(gsync_optimizer *){NULL}), GSYNC_ERR_ARGUMENT,
                words);
}

static void misuse(struct rank *self) {
    struct trainer trainer = trainer_for(self, METHODS[0], NULL);
    struct parameters parameters;
    parameters_init(&parameters);
    gsync_optimizer *optimizer = trainer.optimizer;
    CHECK_ERROR(gsync_optimizer_local_step(optimizer, 1), GSYNC_ERR_STATE, "begin_local_steps");
    CHECK_ERROR(gsync_optimizer_accumulate(optimizer, parameters.tensors, TENSORS), GSYNC_ERR_STATE,
                "local_step");
    CHECK_ERROR(gsync_optimizer_sync(optimizer, parameters.tensors, TENSORS, NULL), GSYNC_ERR_STATE,
                "outer_step");
    parameters.tensors[2].data = NULL;
    CHECK_ERROR(gsync_optimizer_begin_local_steps(optimizer, parameters.tensors, TENSORS), GSYNC_ERR_ARGUMENT,
                "parameter 2 is NULL");
    parameters_init(&parameters);
    parameters.values[COUNT - 1] = (float)self->rank;
    CHECK_OK(gsync_optimizer_begin_local_steps(optimizer, parameters.tensors, TENSORS));
    CHECK_ERROR(gsync_optimizer_outer_step(optimizer, parameters.tensors, TENSORS, false, NULL),
                GSYNC_ERR_MISMATCH, "rank 1 has first weights");
    CHECK_ERROR(gsync_optimizer_outer_step(optimizer, parameters.tensors, TENSORS, self->rank == 0, NULL),
                GSYNC_ERR_MISMATCH, "rank 1 has an outer step that is not the last");
    gsync_optimizer_destroy(optimizer);
    refuse_config(&trainer.backend, LOCAL(.fragments = 4), "a divisor of local_steps (6)");
    refuse_config(&trainer.backend, LOCAL(.outer_momentum = 1), "outer_momentum is 1");
    refuse_config(&trainer.backend, LOCAL(.local_residual = 1.5), "local_residual is 1.5");
    refuse_config(&trainer.backend, LOCAL(.outer_rate = NAN), "outer_rate is");
    refuse_config(&trainer.backend, LOCAL(.micro_batches = 2), "micro_batches");
    refuse_config(&trainer.backend, (gsync_optimizer_config){sizeof(gsync_optimizer_config), .outer_rate = 2},
                  "need local_steps");
    trainer.backend.reducer = NULL;
    refuse_config(&trainer.backend, LOCAL(.fragments = 1), "a backend with a reducer");
    gsync_reducer_destroy(trainer.reducer);
}

TEST(wrong_calls_and_unequal_first_weights_are_errors) { run_ranks((struct ranks){.size = 2}, misuse); }

/* The paces are set, since a test cannot rely on measured ones. Rank 2 is too slow for even one step, and
 * rank 4 is nearly as fast as rank 0. */
static void keep_pace(struct rank *self) {
    struct trainer trainer = trainer_create(self, CONFIG(0), LOCAL(.keeps_pace = self->rank != 3), COUNT);
    struct parameters parameters;
    parameters_init(&parameters);
    CHECK_OK(gsync_optimizer_begin_local_steps(trainer.optimizer, parameters.tensors, TENSORS));
    trainer.optimizer->local->meter.pace = (uint64_t[]){1000, 3000, 90000, 3000, 1250}[self->rank];
    CHECK_OK(gsync_optimizer_outer_step(trainer.optimizer, parameters.tensors, TENSORS, false, NULL));
    int left;
    CHECK_OK(gsync_optimizer_get_steps_left(trainer.optimizer, &left));
    CHECK(left == (self->rank == 1 ? H / 3 : self->rank == 2 ? 1 : H));
    trainer_destroy(&trainer);
}

TEST(a_slow_rank_that_keeps_pace_takes_fewer_steps) { run_ranks((struct ranks){.size = 5}, keep_pace); }

struct death {
    struct method method;
    int victim;
    int64_t delay_us;
};

static void outer_step_or_survive(struct rank *self, gsync_optimizer *optimizer,
                                  struct parameters *parameters, bool last) {
    while (gsync_optimizer_outer_step(optimizer, parameters->tensors, TENSORS, last, NULL) != GSYNC_OK)
        shrink_and_move(self, optimizer);
}

static void admit_the_victim(struct rank *self, gsync_optimizer *optimizer) {
    gsync_group *grown = NULL;
    for (uint64_t turn = 1; !grown; clock_sleep(2 * NS_PER_MS))
        CHECK_OK(gsync_group_admit(self->group, turn++, &grown));
    gsync_group_destroy(self->group);
    self->group = grown;
    CHECK_OK(gsync_optimizer_move(optimizer, grown, NULL));
}

/* Every step adds the same to each rank's parameters, so the weights tell whether an outer step was skipped
 * or applied twice. The victim rejoins with wrong parameters after a last outer step, and all go on. */
static void die_and_rejoin(struct rank *self) {
    enum { LAST_WITH_VICTIM = 20 * H, REJOIN = 22 * H + 1, END = 25 * H };
    const struct death *death = self->context;
    pid_t first_life = self->rank == death->victim ? fork() : -1;
    if (first_life > 0) CHECK(waitpid(first_life, NULL, 0) == first_life);
    CHECK_OK(gsync_group_join(&self->config, &self->group));
    struct trainer trainer = trainer_for(self, death->method, NULL);
    struct parameters parameters;
    parameters_init(&parameters);
    if (first_life > 0) parameters.values[0] = -1;
    CHECK_OK(gsync_optimizer_begin_local_steps(trainer.optimizer, parameters.tensors, TENSORS));
    if (first_life <= 0) meet_outside(self);
    if (first_life == 0) kill_after(death->delay_us);
    for (int step = first_life > 0 ? REJOIN + 1 : 1; step <= END; step++) {
        if (first_life == 0 && step == LAST_WITH_VICTIM) raise(SIGKILL);
        for (int i = 0; i < COUNT; i++) parameters.values[i] += (float)(i % 3);
        CHECK_OK(gsync_optimizer_local_step(trainer.optimizer, 1));
        bool last = step == REJOIN || step == END;
        if (last || gsync_optimizer_should_sync(trainer.optimizer))
            outer_step_or_survive(self, trainer.optimizer, &parameters, last);
        if (step == REJOIN) admit_the_victim(self, trainer.optimizer);
    }
    CHECK(gsync_world_size(self->group) == self->size);
    for (int i = 0; i < COUNT; i++) CHECK(parameters.values[i] == (float)(i % 7 + END * (i % 3)));
    trainer_destroy(&trainer);
}

TEST(survivors_apply_every_outer_step_once_and_a_rank_that_rejoins_gets_the_shared_weights) {
    uint64_t seed = 17;
    for (int run = 0; run < 16; run++) {
        struct death death = {
            {1 + run % 3, run % 2, 1, 0}, run / 2 % RANKS, 1 + (int64_t)random_below(&seed, 2000)};
        run_ranks((struct ranks){.size = RANKS, .no_group = true, .context = &death}, die_and_rejoin);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_step_matches_a_simulation_and_the_last_leaves_equal_weights),
        cmocka_unit_test(a_saved_state_resumes_with_the_same_bits_in_the_middle_of_a_round),
        cmocka_unit_test(a_share_of_the_unsent_change_stays_in_the_parameters_and_is_sent_once),
        cmocka_unit_test(the_unsent_change_arrives_once_with_any_type_strides_fragments_and_overlap),
        cmocka_unit_test(the_outer_state_can_be_copied_out_and_in),
        cmocka_unit_test(format_version_2_still_loads),
        cmocka_unit_test(a_change_in_flight_counts_once_after_the_parameters_are_set_back),
        cmocka_unit_test(parameters_may_have_any_type_and_strides_and_be_fewer_than_the_fragments),
        cmocka_unit_test(a_rank_that_diverges_is_set_back_to_the_shared_weights),
        cmocka_unit_test(wrong_calls_and_unequal_first_weights_are_errors),
        cmocka_unit_test(a_slow_rank_that_keeps_pace_takes_fewer_steps),
        cmocka_unit_test(
            survivors_apply_every_outer_step_once_and_a_rank_that_rejoins_gets_the_shared_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
