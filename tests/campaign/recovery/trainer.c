/* A rank of the recovery campaign. It trains in the loop that the manual gives, with an optimizer, and
 * shrinks, admits and catches up. Each launch rank has gradients of its own, so two sides that both went on
 * would have different weights, and so would a job that started afresh. */
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "campaign/recovery/scenario.h"
#include "support/ranks.h"

/* The moments make a catch-up long enough to be hit. The pause between steps lets many runs share a core. */
enum { WEIGHTS = 1024, MOMENTS = 1 << 16, PAUSE_MS = 20 };

static struct {
    uint64_t step, stops;
    float weights[WEIGHTS], moments[MOMENTS];
} model;

static struct {
    struct logbook *logbook;
    struct rank_log *log;
    int launch_rank;
    gsync_group *group;
    gsync_reducer *reducer;
    gsync_optimizer *optimizer;
    timer_t timer;
} self;

_Noreturn static void end(int exit_status) {
    snprintf(self.log->last_error, REASON_MAX, "%s", gsync_last_error());
    _exit(exit_status);
}

static void set_timer(int64_t ns) {
    CHECK(timer_settime(self.timer, 0, &(struct itimerspec){.it_value = clock_timespec(ns)}, NULL) == 0);
}

/* Starts the timer of the second kill if this is its rank and its call, and returns whether it did. */
static bool arm(enum kind call, bool takes_back) {
    const struct scenario *scenario = &self.logbook->scenario;
    int fatal_start = scenario->second_victim == scenario->victim ? 2 : 1;
    bool is_fatal = scenario->kind == call && scenario->second_victim == self.launch_rank &&
                    self.log->starts == fatal_start && self.logbook->struck &&
                    scenario->on_return == takes_back;
    if (is_fatal) set_timer(scenario->fuse_ns);
    return is_fatal;
}

/* A call that is quicker than the timer ends with the kill. */
static gsync_status die_if(bool is_fatal, gsync_status status) {
    if (is_fatal) raise(SIGKILL);
    return status;
}

static gsync_status move_optimizer(void) {
    if (self.optimizer) return gsync_optimizer_move(self.optimizer, self.group, NULL);
    gsync_reducer_destroy(self.reducer);
    self.reducer = NULL;
    gsync_status status =
        gsync_reducer_create(self.group, &self.logbook->scenario.reducer, WEIGHTS, &self.reducer);
    if (status != GSYNC_OK) return status;
    gsync_optimizer_backend backend = GSYNC_INIT(gsync_optimizer_backend);
    CHECK_OK(gsync_optimizer_backend_from_reducer(self.reducer, &backend));
    return gsync_optimizer_create(&backend, NULL, &self.optimizer);
}

static gsync_status settle_in(gsync_group *group) {
    gsync_group_destroy(self.group);
    self.group = group;
    bool takes_back = self.logbook->restarted && gsync_world_size(group) == self.logbook->scenario.size;
    bool is_fatal = arm(KILL_IN_MOVE, takes_back);
    gsync_status status = die_if(is_fatal, move_optimizer());
    if (status != GSYNC_OK) return status;
    is_fatal = arm(KILL_IN_CATCH_UP, takes_back);
    return die_if(is_fatal, gsync_group_catch_up(group, &(gsync_region){&model, sizeof model}, 1));
}

static void recover(gsync_status status) {
    while (status != GSYNC_OK) {
        if (status != GSYNC_ERR_PEER) end(EXIT_BAD_STATUS);
        snprintf(self.log->last_error, REASON_MAX, "%s", gsync_last_error());
        self.log->shrinks++;
        gsync_group *survivors;
        bool is_fatal = arm(KILL_IN_SHRINK, false);
        status = die_if(is_fatal, gsync_group_shrink(self.group, &survivors));
        if (status != GSYNC_OK) end(status == GSYNC_ERR_PEER ? EXIT_LOST : EXIT_BAD_STATUS);
        status = settle_in(survivors);
    }
}

/* A step that only a lost rank committed is made again, with another result. But when a step commits, all
 * ranks of the group have applied the one before, so the weights that it started from are final. */
static void record_history(void) {
    uint64_t digest = hash_bytes(model.weights, sizeof model.weights, 0) | 1, known = 0;
    CHECK(model.step < STEPS_MAX);
    if (!atomic_compare_exchange_strong(&self.logbook->history[model.step], &known, digest) &&
        known != digest)
        end(EXIT_DIVERGED);
}

/* The first gradient is the vote to stop, so that all ranks stop after the same step. */
static void take_step(void) {
    static const int64_t LENGTH = WEIGHTS;
    float gradients[WEIGHTS];
    gsync_tensor tensor;
    CHECK_OK(gsync_tensor_wrap(gradients, GSYNC_F32, 1, &LENGTH, &tensor));
    for (int i = 0; i < WEIGHTS; i++)
        gradients[i] = (float)((model.step * 7 + (uint64_t)(i * (self.launch_rank + 1))) % 31) / 31;
    gradients[0] = self.logbook->enough ? 100 : 0;
    CHECK_OK(gsync_optimizer_accumulate(self.optimizer, &tensor, 1));
    gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
    for (gsync_status status;
         (status = gsync_optimizer_sync(self.optimizer, &tensor, 1, &result)) != GSYNC_OK;)
        recover(status);
    record_history();
    if (result.step != ++model.step) end(EXIT_DIVERGED);
    for (int i = 0; i < WEIGHTS; i++) model.weights[i] += gradients[i];
    model.moments[model.step % MOMENTS] += gradients[1];
    model.stops = gradients[0] > 10;
    self.log->size = gsync_world_size(self.group);
    self.log->step = model.step;
}

/* Most calls admit nobody, and the second kill then waits for the next one. */
static void admit(void) {
    gsync_group *grown = NULL;
    bool is_fatal = arm(KILL_IN_ADMIT, self.logbook->restarted);
    gsync_status status = gsync_group_admit(self.group, model.step, &grown);
    die_if(is_fatal && grown, status);
    if (is_fatal) set_timer(0);
    recover(grown ? settle_in(grown) : status);
}

void trainer_run(struct logbook *logbook, gsync_group_config config) {
    self.logbook = logbook;
    self.launch_rank = config.rank;
    self.log = &logbook->ranks[config.rank];
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &self.timer) == 0);
    model.weights[1] = (float)self.log->starts;
    for (int i = 0; i < MOMENTS; i++) model.moments[i] = (float)(i + getpid());

    gsync_group *group;
    if (gsync_group_join(&config, &group) != GSYNC_OK) end(EXIT_BAD_STATUS);
    recover(settle_in(group));
    for (take_step(); !model.stops; take_step()) {
        admit();
        clock_sleep(PAUSE_MS * NS_PER_MS);
    }
    self.log->final_digest = hash_bytes(&model, sizeof model, 0);
    self.log->finished = true;
    gsync_optimizer_destroy(self.optimizer);
    gsync_reducer_destroy(self.reducer);
    gsync_group_destroy(self.group);
    _exit(EXIT_FINISHED);
}
