/* A program that makes every collective call of the optimizer, and repeats the one that fails. A rank is
 * killed after each collective that those calls make through the backend. A real collective fails on some
 * survivors and not on others only by a race, so the backend here decides which are told of the failure. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include "optimizer/trainer.h"

enum { COUNT = 64, RANKS = 4, AT_ONCE = 12, CALLS_MAX = 256 };

static const int64_t LENGTH = COUNT;

enum action { CREATE, ADD, SYNC, EMPTY_SYNC, DRAIN, MOVE, SAVE, BAD_SAVE, LOAD, BAD_LOAD, OWN_BARRIER };

/* It has equal calls in a row, a load that goes back a step, and calls that the program's own collective
 * follows. The barrier before the move stands for the admission that would give a new group. */
static const enum action PROGRAM[] = {
    CREATE,   ADD,        SYNC,        SAVE, SAVE, ADD,  SAVE, OWN_BARRIER, ADD,        SYNC,
    BAD_SAVE, EMPTY_SYNC, ADD,         SYNC, LOAD, ADD,  SYNC, OWN_BARRIER, MOVE,       DRAIN,
    BAD_LOAD, LOAD,       OWN_BARRIER, ADD,  SYNC, SAVE, ADD,  SYNC,        OWN_BARRIER};

static const gsync_reducer_config CONFIGS[] = {
    {.bucket_bytes = 4096}, {.async_updates = true}, {.compression = "bf16", .warmup_steps = 2}};

enum { ACTIONS = sizeof PROGRAM / sizeof *PROGRAM, CONFIG_COUNT = sizeof CONFIGS / sizeof *CONFIGS };

/* Survivors are numbered from 0 in their order. */
static const struct variant {
    unsigned succeed;    /* bit s: the fatal collective succeeds on survivor s */
    unsigned move_fails; /* bit s: the last collective of the next move fails on survivor s */
    bool replaces;       /* survivor 2 gets a new optimizer, as a rank that rejoins does */
} VARIANTS[] = {
    {0}, {1, .replaces = true}, {6, .replaces = true}, {2, .move_fails = 2}, {5, .move_fails = 2}};

enum { VARIANT_COUNT = sizeof VARIANTS / sizeof *VARIANTS };

struct scenario {
    gsync_reducer_config config;
    struct variant variant;
    int victim, fatal_call; /* the call is counted from 1; 0 is none */
    char path[64];
};

/* What the optimizer should hold. All gradients of a step are its number, so their mean is too, whoever takes
 * part. */
struct expectation {
    uint64_t step, in_flight;
};

/* The collectives that a run made through the backend. */
struct tally {
    int calls;
    bool is_barrier[CALLS_MAX];
};

static struct {
    struct tally tally;
    struct scenario scenario;
    struct rank *self;
    struct trainer trainer;
    struct expectation now, saved;
    int broadcasts_to_failure;
    bool repeats_calls;
} run;

static int survivor(void) { return run.self->rank - (run.self->rank > run.scenario.victim); }

static gsync_status after_collective(gsync_status status) {
    if (++run.tally.calls != run.scenario.fatal_call) return status;
    CHECK(status == GSYNC_OK);
    meet_outside(run.self);
    if (run.self->rank == run.scenario.victim) raise(SIGKILL);
    return run.scenario.variant.succeed >> survivor() & 1 ? GSYNC_OK : GSYNC_ERR_PEER;
}

static gsync_status fateful_broadcast(void *context, void *buffer, size_t bytes, int root) {
    gsync_status status = after_collective(run.trainer.backend.broadcast(context, buffer, bytes, root));
    return --run.broadcasts_to_failure == 0 ? GSYNC_ERR_PEER : status;
}

static gsync_status fateful_gather(void *context, const void *send, void *recv, size_t bytes, int root) {
    return after_collective(run.trainer.backend.gather(context, send, recv, bytes, root));
}

static gsync_status fateful_scatter(void *context, const void *send, void *recv, size_t bytes, int root) {
    return after_collective(run.trainer.backend.scatter(context, send, recv, bytes, root));
}

static gsync_status fateful_barrier(void *context) {
    CHECK(run.tally.calls + 1 < CALLS_MAX);
    run.tally.is_barrier[run.tally.calls + 1] = true;
    return after_collective(run.trainer.backend.barrier(context));
}

static gsync_status create(void) {
    struct trainer *trainer = &run.trainer;
    trainer_destroy(trainer);
    *trainer = (struct trainer){.backend = GSYNC_INIT(gsync_optimizer_backend)};
    run.scenario.config.size = sizeof run.scenario.config;
    gsync_status status =
        gsync_reducer_create(run.self->group, &run.scenario.config, COUNT, &trainer->reducer);
    if (status != GSYNC_OK) return status;
    CHECK_OK(gsync_optimizer_backend_from_reducer(trainer->reducer, &trainer->backend));
    gsync_optimizer_backend backend = trainer->backend;
    backend.broadcast = fateful_broadcast;
    backend.gather = fateful_gather;
    backend.scatter = fateful_scatter;
    backend.barrier = fateful_barrier;
    gsync_optimizer_config config = {sizeof config, .repeats_calls = run.repeats_calls};
    return gsync_optimizer_create(&backend, &config, &trainer->optimizer);
}

/* A rank that shrinks a group before it has seen it fail aborts it. */
static bool is_loss(gsync_status status) { return status == GSYNC_ERR_PEER || status == GSYNC_ERR_ABORTED; }

static void recover(bool replaces) {
    gsync_status status;
    do {
        gsync_group *survivors;
        CHECK_OK(gsync_group_shrink(run.self->group, &survivors));
        gsync_group_destroy(run.self->group);
        run.self->group = survivors;
        if (run.scenario.variant.move_fails >> survivor() & 1) run.broadcasts_to_failure = 2;
        run.scenario.variant.move_fails = 0;
        gsync_optimizer *optimizer = run.trainer.optimizer;
        status = optimizer && !replaces ? gsync_optimizer_move(optimizer, survivors, NULL) : create();
        replaces = false;
    } while (is_loss(status));
    CHECK_OK(status);
}

static void add(void) {
    float values[COUNT];
    gsync_tensor tensor = floats(values, &LENGTH);
    for (int i = 0; i < COUNT; i++) values[i] = (float)(run.now.step + 1);
    CHECK_OK(gsync_optimizer_accumulate(run.trainer.optimizer, &tensor, 1));
}

static gsync_status take_step(bool drains, gsync_sync_result *result) {
    float values[COUNT];
    gsync_tensor tensor = floats(values, &LENGTH);
    gsync_status status =
        (drains ? gsync_optimizer_drain : gsync_optimizer_sync)(run.trainer.optimizer, &tensor, 1, result);
    if (status != GSYNC_OK) return status;
    CHECK(result->step == ++run.now.step);
    float wanted = (float)(run.scenario.config.async_updates ? run.now.in_flight : run.now.step);
    run.now.in_flight = drains ? 0 : run.now.step;
    for (int i = 0; i < COUNT; i++) CHECK(values[i] >= wanted * 0.98f && values[i] <= wanted * 1.02f);
    return GSYNC_OK;
}

static gsync_status expect_refusal(gsync_status status, gsync_status wanted) {
    CHECK(status == wanted || is_loss(status));
    return status == wanted ? GSYNC_OK : status;
}

static gsync_status save(void) {
    gsync_status status = gsync_optimizer_save_file(run.trainer.optimizer, run.scenario.path);
    if (status == GSYNC_OK) run.saved = run.now;
    return status;
}

static gsync_status load(void) {
    gsync_status status = gsync_optimizer_load_file(run.trainer.optimizer, run.scenario.path);
    if (status == GSYNC_OK) run.now = run.saved;
    return status;
}

static gsync_status act(enum action action) {
    gsync_optimizer *optimizer = run.trainer.optimizer;
    gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
    switch (action) {
    case CREATE: return optimizer ? GSYNC_OK : create();
    case ADD: add(); return GSYNC_OK;
    case SYNC: return take_step(false, &result);
    case EMPTY_SYNC: return expect_refusal(take_step(false, &result), GSYNC_ERR_STATE);
    case DRAIN: return run.scenario.config.async_updates ? take_step(true, &result) : GSYNC_OK;
    case MOVE: return gsync_optimizer_move(optimizer, run.self->group, NULL);
    case SAVE: return save();
    case BAD_SAVE: return expect_refusal(gsync_optimizer_save_file(optimizer, "no/folder"), GSYNC_ERR_SYSTEM);
    case LOAD: return load();
    case BAD_LOAD: return expect_refusal(gsync_optimizer_load_file(optimizer, "no/file"), GSYNC_ERR_SYSTEM);
    default: return gsync_barrier(run.self->group);
    }
}

/* A new rank has no result of a step to return, and cannot know which of two equal calls it is making. */
static bool can_be_replaced(int at) {
    if (run.scenario.variant.succeed >> 2 & 1) return true;
    enum action failed = PROGRAM[at],
                next = at + 1 == ACTIONS ? OWN_BARRIER : PROGRAM[at + 1 + (PROGRAM[at + 1] == ADD)];
    return failed != SYNC && failed != EMPTY_SYNC && failed != DRAIN && failed != next;
}

static void begin(struct rank *self) {
    run.scenario = *(const struct scenario *)self->context;
    run.self = self;
}

static void run_program(struct rank *self) {
    begin(self);
    run.repeats_calls = true;
    for (int at = 0; at < ACTIONS; at++)
        for (gsync_status status; (status = act(PROGRAM[at])) != GSYNC_OK;) {
            if (!is_loss(status)) fprintf(stderr, "action %d failed\n", at);
            CHECK(is_loss(status));
            recover(run.scenario.variant.replaces && survivor() == 2 && can_be_replaced(at));
            run.scenario.variant.replaces = false;
            if (PROGRAM[at] == MOVE) break; /* recovering was the repeat */
        }
    CHECK(gsync_world_size(self->group) == RANKS - (run.scenario.fatal_call > 0));
    int64_t steps = (int64_t)stats_of(run.trainer.reducer).steps, most[] = {steps, -steps};
    CHECK_OK(gsync_allreduce(self->group, most, most, 2, GSYNC_I64, GSYNC_MAX));
    CHECK(most[0] == -most[1]);
    if (self->rank == 0) *(struct tally *)self->shared = run.tally;
    trainer_destroy(&run.trainer);
}

static size_t partial_files(const char *path) {
    char pattern[128];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s.*.partial", path);
    if (glob(pattern, 0, NULL, &found) != 0) return 0;
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static struct tally run_scenario(struct scenario scenario, void (*body)(struct rank *self)) {
    snprintf(scenario.path, sizeof scenario.path, "repeat-%d.state", getpid());
    struct tally tally = *(struct tally *)run_ranks(
        (struct ranks){
            .size = RANKS, .killed = scenario.fatal_call ? 1u << scenario.victim : 0, .context = &scenario},
        body);
    assert_int_equal(partial_files(scenario.path), 0);
    unlink(scenario.path);
    return tally;
}

/* Survivors can end up a call apart only at a barrier, so a barrier gets every variant, and the other
 * collectives take turns at them. Each further round of REPEAT_ROUNDS shifts variants, victims and configs.
 */
static void run_share(int share, const struct tally tallies[CONFIG_COUNT]) {
    const char *rounds = getenv("REPEAT_ROUNDS");
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    for (int round = 0, runs = 0; round < (rounds ? strtol(rounds, NULL, 10) : 1); round++)
        for (int call = 1; call < CALLS_MAX; call++)
            for (int turn = 0; turn < VARIANT_COUNT; turn++) {
                int shift = round + call + turn, config = shift % CONFIG_COUNT;
                if (call > tallies[config].calls || (turn > 0 && !tallies[config].is_barrier[call])) continue;
                struct scenario scenario = {CONFIGS[config], VARIANTS[shift % VARIANT_COUNT], shift % RANKS,
                                            .fatal_call = call};
                if (runs++ % AT_ONCE == share) run_scenario(scenario, run_program);
            }
}

/* Runs mostly wait out the grace period after a death, so several go side by side. */
TEST(repeating_the_call_that_failed_is_right_wherever_a_rank_dies) {
    struct tally tallies[CONFIG_COUNT];
    for (int c = 0; c < CONFIG_COUNT; c++)
        tallies[c] = run_scenario((struct scenario){.config = CONFIGS[c]}, run_program);
    fflush(NULL);
    for (int share = 0; share < AT_ONCE; share++) {
        pid_t worker = fork();
        assert_true(worker >= 0);
        if (worker > 0) continue;
        run_share(share, tallies);
        _exit(0);
    }
    int failures = 0;
    for (int status; wait(&status) > 0;) failures += status != 0;
    assert_int_equal(failures, 0);
}

/* Makes `call`, with a death at its end that only survivors 1 and 2 notice. Survivor 0 fails in `next`. */
static void fall_a_call_apart(struct rank *self, gsync_status (*call)(void), enum action next) {
    begin(self);
    run.scenario.fatal_call = 0;
    CHECK_OK(create());
    CHECK_OK(act(ADD));
    CHECK_OK(act(SYNC));
    CHECK_OK(save());
    CHECK_OK(act(ADD));
    CHECK_OK(act(SYNC));
    int before = run.tally.calls;
    CHECK_OK(call());
    run.scenario.fatal_call = run.tally.calls + (run.tally.calls - before);
    gsync_status status = call();
    CHECK((status == GSYNC_OK) == (survivor() == 0));
    if (status == GSYNC_OK) add(), CHECK(is_loss(act(next)));
    recover(false);
}

static void finish_with_step(uint64_t step, uint64_t micro_batches) {
    gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
    CHECK_OK(take_step(false, &result));
    CHECK(result.step == step && result.micro_batches == micro_batches);
    CHECK_OK(save());
    CHECK_OK(load());
    trainer_destroy(&run.trainer);
}

static void skip_the_save(struct rank *self) {
    fall_a_call_apart(self, save, SYNC);
    if (survivor() != 0) add();
    finish_with_step(3, RANKS - 1);
}

static void repeat_the_save(struct rank *self) {
    fall_a_call_apart(self, save, SYNC);
    if (survivor() != 0) CHECK_OK(save());
    if (survivor() != 0) add();
    finish_with_step(3, RANKS - 1);
}

static void all_save_after(struct rank *self, enum action next) {
    fall_a_call_apart(self, save, next);
    CHECK_OK(save());
    if (survivor() != 0) add();
    finish_with_step(3, RANKS - 1);
}

static void all_load_after(struct rank *self, enum action next) {
    fall_a_call_apart(self, load, next);
    CHECK_OK(load());
    add();
    finish_with_step(2, RANKS - 1);
}

static void all_save(struct rank *self) { all_save_after(self, SYNC); }
static void all_load(struct rank *self) { all_load_after(self, SYNC); }
static void all_save_after_own_barrier(struct rank *self) { all_save_after(self, OWN_BARRIER); }
static void all_save_after_a_save(struct rank *self) { all_save_after(self, SAVE); }
static void all_load_after_own_barrier(struct rank *self) { all_load_after(self, OWN_BARRIER); }
static void all_load_after_a_load(struct rank *self) { all_load_after(self, LOAD); }

TEST(without_repeats_calls_a_call_that_could_be_either_is_a_new_one) {
    struct scenario scenario = {CONFIGS[0], {.succeed = 1}, .victim = 1, .fatal_call = 1};
    run_scenario(scenario, repeat_the_save);
    run_scenario(scenario, all_save_after_own_barrier);
    run_scenario(scenario, all_save_after_a_save);
    run_scenario(scenario, all_load_after_own_barrier);
    run_scenario(scenario, all_load_after_a_load);
}

TEST(survivors_a_call_apart_may_also_skip_a_save_or_all_save_or_load_after_the_move) {
    struct scenario scenario = {CONFIGS[0], {.succeed = 1}, .victim = 1, .fatal_call = 1};
    run_scenario(scenario, skip_the_save);
    run_scenario(scenario, all_save);
    run_scenario(scenario, all_load);
}

TEST(saving_removes_only_the_temporary_files_of_its_path_that_nobody_is_writing) {
    static const char *const NAMES[] = {"swept.00000000000000aa.partial", "swept.00000000000000bb.partial",
                                        "swept.mine.partial", "swept2.00000000000000aa.partial"};
    int files[4];
    for (int i = 0; i < 4; i++) assert_true((files[i] = open(NAMES[i], O_WRONLY | O_CREAT, 0600)) >= 0);
    assert_int_equal(flock(files[1], LOCK_EX), 0);
    gsync_optimizer_backend backend = GSYNC_INIT(gsync_optimizer_backend);
    gsync_optimizer *optimizer;
    assert_ok(gsync_optimizer_backend_single(&backend));
    assert_ok(gsync_optimizer_create(&backend, NULL, &optimizer));
    assert_ok(gsync_optimizer_save_file(optimizer, "swept"));
    gsync_optimizer_destroy(optimizer);
    for (int i = 0; i < 4; i++) {
        assert_int_equal(unlink(NAMES[i]), i == 0 ? -1 : 0);
        close(files[i]);
    }
    assert_int_equal(unlink("swept"), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(repeating_the_call_that_failed_is_right_wherever_a_rank_dies),
        cmocka_unit_test(survivors_a_call_apart_may_also_skip_a_save_or_all_save_or_load_after_the_move),
        cmocka_unit_test(without_repeats_calls_a_call_that_could_be_either_is_a_new_one),
        cmocka_unit_test(saving_removes_only_the_temporary_files_of_its_path_that_nobody_is_writing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
