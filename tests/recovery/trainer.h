/* The loop of gradsync/recovery.h around a minimal trainer, whose state is right only if every step was
 * applied once, with the same sum, on every rank. */
#ifndef RECOVERY_TRAINER_H
#define RECOVERY_TRAINER_H

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "support/hosts.h"

enum { WEIGHTS = 20000 };

struct model {
    uint64_t step, weights[WEIGHTS];
};

struct trainer {
    gsync_group *group;
    struct model model;
    uint64_t sum[WEIGHTS]; /* of the step under way; kept for those that a failure leaves a step behind */
    bool rejoined, leaving, left;
    int losses;  /* how often it had to shrink */
    bool steady; /* this process will not be killed; sum[0] counts the ranks that say so */
};

static inline gsync_status catch_up(struct trainer *trainer) {
    gsync_region regions[] = {{&trainer->model.step, sizeof trainer->model.step},
                              {trainer->model.weights, sizeof trainer->model.weights}};
    return gsync_group_catch_up(trainer->group, regions, 2);
}

static inline void apply_sum(struct trainer *trainer) {
    for (int i = 0; i < WEIGHTS; i++)
        trainer->model.weights[i] = trainer->model.weights[i] * 31 + trainer->sum[i];
    trainer->model.step++;
}

/* As the optimizer does: the barrier lets a rank apply the sum only once all hold it. */
static inline gsync_status take_step(struct trainer *trainer) {
    uint64_t seed =
        trainer->model.step + (uint64_t)gsync_launch_rank(trainer->group, gsync_rank(trainer->group));
    for (int i = 0; i < WEIGHTS; i++) trainer->sum[i] = random_next(&seed);
    trainer->sum[0] = trainer->steady;
    TRY(gsync_allreduce(trainer->group, trainer->sum, trainer->sum, WEIGHTS, GSYNC_U64, GSYNC_SUM));
    TRY(gsync_barrier(trainer->group));
    apply_sum(trainer);
    return GSYNC_OK;
}

static inline gsync_status settle_step(struct trainer *trainer) {
    TRY(catch_up(trainer));
    uint64_t furthest = trainer->model.step;
    TRY(gsync_allreduce(trainer->group, &furthest, &furthest, 1, GSYNC_U64, GSYNC_MAX));
    if (furthest > trainer->model.step) apply_sum(trainer);
    CHECK(furthest == trainer->model.step);
    return GSYNC_OK;
}

/* Fails only if the shrink does. */
static inline gsync_status recover(struct trainer *trainer, gsync_status status, gsync_group *next) {
    while (status != GSYNC_OK || next) {
        CHECK(status == GSYNC_OK || status == GSYNC_ERR_PEER);
        trainer->losses += !next;
        if (!next) TRY(gsync_group_shrink(trainer->group, &next));
        gsync_group_destroy(trainer->group);
        trainer->group = next, next = NULL;
        status = settle_step(trainer);
    }
    return GSYNC_OK;
}

static inline void start_trainer(struct trainer *trainer, const gsync_group_config *config) {
    *trainer = (struct trainer){.model.weights[0] = (uint64_t)config->rank};
    CHECK_OK(gsync_group_join(config, &trainer->group));
    trainer->rejoined = gsync_group_rejoined(trainer->group);
    CHECK_OK(recover(trainer, settle_step(trainer), NULL));
}

static inline gsync_status train_once(struct trainer *trainer) {
    gsync_group *next = NULL;
    gsync_status status = take_step(trainer);
    if (status == GSYNC_OK)
        status = trainer->leaving ? gsync_group_leave(trainer->group, trainer->model.step, &trainer->left)
                                  : gsync_group_admit(trainer->group, trainer->model.step, &next);
    clock_sleep(NS_PER_MS);
    return recover(trainer, status, next);
}

static inline void train_until_size(struct trainer *trainer, int size) {
    while (gsync_world_size(trainer->group) != size) CHECK_OK(train_once(trainer));
}

/* Trains until a whole step has been taken by `size` ranks that will not be killed. */
static inline void train_until_steady(struct trainer *trainer, int size) {
    trainer->steady = true;
    for (uint64_t step = 0; trainer->sum[0] != (uint64_t)size || trainer->model.step == step;) {
        step = trainer->model.step;
        CHECK_OK(train_once(trainer));
    }
}

static inline void leave_job(struct trainer *trainer) {
    for (trainer->leaving = true; !trainer->left;) CHECK_OK(train_once(trainer));
    gsync_group_destroy(trainer->group);
}

static inline int own_launch_rank(const struct trainer *trainer) {
    return gsync_launch_rank(trainer->group, gsync_rank(trainer->group));
}

/* Checks that every rank has its launch rank, and the same model. */
static inline void finish_trainer(struct trainer *trainer, int launch_rank) {
    static struct model first;
    CHECK(gsync_rank(trainer->group) == launch_rank && !gsync_group_rejoined(trainer->group));
    CHECK_OK(train_once(trainer));
    first = trainer->model;
    CHECK_OK(gsync_broadcast(trainer->group, &first, sizeof first, GSYNC_U8, 0));
    CHECK(first.step > 0 && memcmp(&first, &trainer->model, sizeof first) == 0);
    gsync_group_destroy(trainer->group);
}

/* Runs an earlier incarnation of a rank in a process of its own, which must be killed or exit with
 * success. */
static inline void live_once(struct rank *self, void (*life)(struct rank *self)) {
    pid_t child = fork();
    if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), life(self), _exit(0);
    int status;
    CHECK(waitpid(child, &status, 0) == child && (status == 0 || status == SIGKILL));
}

struct brief_life {
    int64_t ns;
    bool leaves;
};

static inline void *kill_later(void *life) {
    clock_sleep(((struct brief_life *)life)->ns);
    raise(SIGKILL);
    return NULL;
}

static inline void train_until_killed(struct rank *self) {
    static struct trainer trainer;
    const struct brief_life *life = self->context;
    pthread_create(&(pthread_t){0}, NULL, kill_later, self->context);
    start_trainer(&trainer, &self->config);
    while (!life->leaves) CHECK_OK(train_once(&trainer));
    leave_job(&trainer);
}

/* Runs an incarnation that is killed within a quarter of a second. It may try to leave first. */
static inline void live_briefly(const struct rank *self, uint64_t *seed, bool leaves) {
    struct rank mortal = *self;
    mortal.context = &(struct brief_life){(int64_t)random_below(seed, 250000) * NS_PER_US, leaves};
    live_once(&mortal, train_until_killed);
}

/* The ranks get a loopback of their own, because the test cannot choose the rejoin listeners' ports. */
static inline void run_alone(struct ranks ranks, void (*body)(struct rank *self)) {
    struct hosts *hosts = hosts_create(1);
    ranks.config.master_addr = "127.0.0.1";
    ranks.config.secret = ranks.config.secret ? ranks.config.secret : "";
    run_ranks_on_hosts(hosts, &ranks.size, ranks, body);
    hosts_destroy(hosts);
}

/* Makes the first `launch_size` processes the launch, and the others newcomers. */
static inline void cast_rank(struct rank *self, int launch_size) {
    self->config.world_size = launch_size;
    self->config.newcomer = self->rank >= launch_size;
}

/* A step with no training. Returns whether the group has been replaced. */
static inline bool admit_into(gsync_group **group, uint64_t step) {
    gsync_group *next;
    clock_sleep(NS_PER_MS);
    CHECK_OK(gsync_group_admit(*group, step, &next));
    if (next) gsync_group_destroy(*group), *group = next;
    return next;
}

static inline void fill_state(uint8_t *bytes, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++) bytes[i] = (uint8_t)random_next(&seed);
}

static inline void await_count(atomic_int *counter, int count) {
    while (atomic_load(counter) < count) clock_sleep(NS_PER_MS);
}

#endif
