/* Data-parallel training of a multilayer perceptron on Fashion-MNIST:  gradsync run -n 2 -- mlp
 *
 * Every rank holds the whole model. In each step the ranks divide one batch, the optimizer averages their
 * gradients, and all make the same update, so their weights stay equal bit for bit. If a rank is lost the
 * others go on, and with --rejoin the same command, typed again, brings it back. With --max-ranks,
 * `gradsync run --join` adds new ranks, and a rank that gets SIGTERM leaves after its step.
 *
 * With --micro-batches, a batch is cut into numbered pieces that do not depend on the ranks, and the
 * optimizer says which ones each rank computes. The weights are then the same on any number of ranks, and
 * after a loss.
 *
 * With --local-steps, each rank updates its own weights from its share of the batch, and only now and then
 * does an outer step average their changes. */
#include <gradsync.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "common/report.h"
#include "model.h"
#include "options.h"

enum { BATCH = MODEL_BATCH_MAX }; /* pictures in a step, however many ranks share them */
enum { CHECK_EVERY = 100 };       /* steps between checks of the replicas */

/* Top-k already delays what it does not send, and much momentum on top of that costs accuracy. */
static const float LEARNING_RATE = 0.1f, MOMENTUM = 0.5f;

struct trainer {
    struct options options;
    struct dataset train, test;
    uint32_t *order; /* of the pictures in epoch `order_epoch` */
    int64_t order_epoch, epoch_steps, steps;

    /* All that a rank needs from the others when it rejoins. */
    float *weights, *velocity;
    int64_t step;
    gsync_region state[3];

    float *gradients;
    gsync_group *group;
    gsync_reducer *reducer;
    gsync_optimizer *optimizer;
    double loss, seconds;
    bool left;
};

static volatile sig_atomic_t told_to_leave;

static void note_sigterm(int number) { told_to_leave = number; }

static gsync_tensor tensor_of(float *values) {
    static int64_t shape[1];
    shape[0] = (int64_t)model_size();
    gsync_tensor tensor;
    check(gsync_tensor_wrap(values, GSYNC_F32, 1, shape, &tensor));
    return tensor;
}

static bool leads(const struct trainer *self) { return gsync_rank(self->group) == 0; }

/* ---- Starting, and going on when the group changes. */

static gsync_status check_replicas(struct trainer *self) {
    static const char *const NAMES[] = {"the weights", "the velocity", "the step"};
    gsync_repair first;
    size_t found;
    gsync_status status =
        gsync_group_check_replicas(self->group, self->step, self->state, NAMES, 3, &first, 1, &found);
    if (status == GSYNC_OK && found && leads(self))
        say("step %" PRId64 ": repaired %s of rank %d", self->step, NAMES[first.region], first.launch_rank);
    return status;
}

static gsync_status start_optimizer(struct trainer *self) {
    gsync_reducer_config reducer_config = GSYNC_INIT(gsync_reducer_config);
    reducer_config.strategy = self->options.strategy;
    reducer_config.compression = self->options.compression;
    gsync_reducer_destroy(self->reducer); /* of an attempt during which a rank was lost */
    self->reducer = NULL;
    gsync_status status = gsync_reducer_create(self->group, &reducer_config, model_size(), &self->reducer);
    if (status != GSYNC_OK) return status;

    gsync_optimizer_backend backend = GSYNC_INIT(gsync_optimizer_backend);
    check(gsync_optimizer_backend_from_reducer(self->reducer, &backend));
    gsync_optimizer_config optimizer_config = GSYNC_INIT(gsync_optimizer_config);
    if (self->options.micro_batches) optimizer_config.micro_batches = (size_t)self->options.micro_batches;
    else optimizer_config.accumulation_steps = self->options.accumulate;
    optimizer_config.local_steps = self->options.local_steps;
    optimizer_config.local_residual = self->options.local_steps ? 0.5 : 0;
    return gsync_optimizer_create(&backend, &optimizer_config, &self->optimizer);
}

/* A rank that has no optimizer yet creates one while the others move theirs. */
static gsync_status move_to(struct trainer *self, gsync_group *group) {
    gsync_group_destroy(self->group);
    self->group = group;
    gsync_status status =
        self->optimizer ? gsync_optimizer_move(self->optimizer, group, NULL) : start_optimizer(self);
    return status == GSYNC_OK ? gsync_group_catch_up(self->group, self->state, 3) : status;
}

/* Only the loss of a rank is survived: any other error would just happen again. */
static void recover(struct trainer *self, gsync_status status) {
    while (status != GSYNC_OK) {
        if (status != GSYNC_ERR_PEER) check(status);
        char *cause = strdup(gsync_last_error());
        gsync_group *survivors;
        check(gsync_group_shrink(self->group, &survivors));
        if (gsync_rank(survivors) == 0)
            say("step %" PRId64 ": %s; going on with %d ranks", self->step, cause,
                gsync_world_size(survivors));
        free(cause);
        status = move_to(self, survivors);
    }
}

static gsync_status change_ranks(struct trainer *self) {
    if (told_to_leave) return gsync_group_leave(self->group, self->step, &self->left);
    gsync_group *grown = NULL;
    gsync_status status = gsync_group_admit(self->group, self->step, &grown);
    return grown ? move_to(self, grown) : status;
}

static void start(struct trainer *self) {
    self->train = dataset_load("train");
    self->test = dataset_load("t10k");
    if (self->train.count < BATCH) die("the training set has fewer than %d pictures", BATCH);
    self->order = allocate(self->train.count, sizeof *self->order);
    self->order_epoch = -1;
    self->epoch_steps = (int64_t)self->train.count / BATCH;
    self->steps = self->options.epochs * self->epoch_steps;
    self->weights = allocate(model_size(), sizeof(float));
    self->velocity = allocate(model_size(), sizeof(float));
    self->gradients = allocate(model_size(), sizeof(float));
    model_init(self->weights);
    self->state[0] = (gsync_region){self->weights, model_size() * sizeof(float)};
    self->state[1] = (gsync_region){self->velocity, model_size() * sizeof(float)};
    self->state[2] = (gsync_region){&self->step, sizeof self->step};

    gsync_group_config config = GSYNC_INIT(gsync_group_config);
    config.max_world_size = self->options.max_ranks;
    gsync_group *group;
    check(self->options.rejoin ? gsync_group_join(&config, &group) : gsync_group_create(&config, &group));
    if (self->options.max_ranks) signal(SIGTERM, note_sigterm);
    bool rejoined = gsync_group_rejoined(group);
    int ranks = gsync_world_size(group);
    if (!rejoined && self->options.kill_rank >= ranks)
        die("--kill-rank is %d, but the ranks are 0 to %d", self->options.kill_rank, ranks - 1);
    recover(self, move_to(self, group));
    gsync_tensor weights = tensor_of(self->weights);
    if (self->options.local_steps) check(gsync_optimizer_begin_local_steps(self->optimizer, &weights, 1));
    if (rejoined)
        say("step %" PRId64 ": %s as rank %d of %d", self->step,
            self->options.max_ranks ? "joined" : "rejoined", gsync_rank(self->group), ranks);
    else if (leads(self))
        say("training %zu weights on %d ranks for %" PRId64 " steps", model_size(), ranks, self->steps);
}

/* ---- One step. */

static const uint32_t *batch_of_step(struct trainer *self) {
    int64_t epoch = self->step / self->epoch_steps;
    if (epoch != self->order_epoch) shuffled_order(epoch, self->train.count, self->order);
    self->order_epoch = epoch;
    return self->order + self->step % self->epoch_steps * BATCH;
}

/* Returns the number of pictures in the piece. The pieces of a batch need not be equal, since each is
 * weighted by that number. */
static int compute_piece(struct trainer *self, int64_t piece, int64_t pieces) {
    int first = (int)(piece * BATCH / pieces), count = (int)((piece + 1) * BATCH / pieces) - first;
    if (count > 0)
        self->loss =
            model_gradients(self->weights, &self->train, batch_of_step(self) + first, count, self->gradients);
    return count;
}

static void accumulate_share(struct trainer *self, const gsync_tensor *gradients) {
    int64_t pieces = (int64_t)gsync_world_size(self->group) * self->options.accumulate;
    int64_t piece = (int64_t)gsync_rank(self->group) * self->options.accumulate;
    for (; !gsync_optimizer_should_sync(self->optimizer); piece++)
        check(gsync_optimizer_accumulate_weighted(self->optimizer, gradients, 1,
                                                  compute_piece(self, piece, pieces)));
}

static void accumulate_numbered(struct trainer *self, const gsync_tensor *gradients) {
    for (;;) {
        int64_t index;
        check(gsync_optimizer_next_micro_batch(self->optimizer, &index));
        if (index < 0) return;
        int count = compute_piece(self, index, self->options.micro_batches);
        check(gsync_optimizer_accumulate_numbered(self->optimizer, index, gradients, 1, count));
    }
}

/* Momentum, at a rate that falls to zero. A velocity that fades away is dropped before it turns
 * subnormal, which is slow on some processors. */
static void update_weights(struct trainer *self) {
    float rate = LEARNING_RATE * (float)(self->steps - self->step) / (float)self->steps;
    for (size_t i = 0, size = model_size(); i < size; i++) {
        float velocity = MOMENTUM * self->velocity[i] + self->gradients[i];
        self->velocity[i] = fabsf(velocity) < 1e-30f ? 0 : velocity;
        self->weights[i] -= rate * velocity;
    }
}

static void die_if_asked(const struct trainer *self) {
    int rank = gsync_launch_rank(self->group, gsync_rank(self->group));
    if (rank != self->options.kill_rank || self->step != self->steps / 2) return;
    say("step %" PRId64 ": rank %d dies by SIGKILL, as --kill-rank asks", self->step, rank);
    raise(SIGKILL);
}

static void train_step(struct trainer *self) {
    gsync_tensor gradients = tensor_of(self->gradients);
    bool numbered = self->options.micro_batches > 0;
    if (numbered) accumulate_numbered(self, &gradients);
    else accumulate_share(self, &gradients);
    die_if_asked(self);

    /* A sync that fails keeps what was accumulated, so the survivors just call it again. With numbered
     * micro-batches, they first compute those that the lost rank held. */
    gsync_sync_result result = GSYNC_INIT(gsync_sync_result);
    for (gsync_status status;
         (status = gsync_optimizer_sync(self->optimizer, &gradients, 1, &result)) != GSYNC_OK;) {
        recover(self, status);
        if (numbered) accumulate_numbered(self, &gradients);
    }
    if (!result.non_finite) update_weights(self);
    self->step++;
    if (numbered && self->step % CHECK_EVERY == 0) recover(self, check_replicas(self));
    if (self->options.rejoin) recover(self, change_ranks(self));
}

/* Nothing is sent between two outer steps, so that is also when ranks are found lost, join and leave. */
static void train_local_step(struct trainer *self) {
    int pictures = compute_piece(self, gsync_rank(self->group), gsync_world_size(self->group));
    if (pictures > 0) update_weights(self);
    check(gsync_optimizer_local_step(self->optimizer, pictures));
    die_if_asked(self);
    bool last = ++self->step == self->steps;
    if (!last && !gsync_optimizer_should_sync(self->optimizer)) return;
    gsync_tensor weights = tensor_of(self->weights);
    for (gsync_status status;
         (status = gsync_optimizer_outer_step(self->optimizer, &weights, 1, last, NULL)) != GSYNC_OK;)
        recover(self, status);
    if (self->options.rejoin) recover(self, change_ranks(self));
}

/* ---- The whole run. */

static void report_step(const struct trainer *self) {
    progress(self->step, self->steps, "step %" PRId64 ", loss %.3f", self->step, self->loss);
    if (self->step % (self->options.evaluate_every ? self->options.evaluate_every : self->epoch_steps))
        return;
    say("epoch %.2f: test accuracy %.4f after %.2f s", (double)self->step / (double)self->epoch_steps,
        model_accuracy(self->weights, &self->test), self->seconds);
}

static void report_result(const struct trainer *self) {
    gsync_reducer_stats stats = GSYNC_INIT(gsync_reducer_stats);
    check(gsync_reducer_get_stats(self->reducer, &stats));
    uint64_t hash = agreed_weights_hash(self->group, self->weights, model_size() * sizeof(float));
    if (!leads(self)) return;
    say("all %d ranks hold the same weights; strategy %s, compression %s", gsync_world_size(self->group),
        gsync_strategy_name(self->options.strategy), stats.compression);
    say_result(model_accuracy(self->weights, &self->test), hash, stats.sent_bytes, self->seconds);
}

static void finish(struct trainer *self) {
    gsync_optimizer_destroy(self->optimizer);
    gsync_reducer_destroy(self->reducer);
    gsync_group_destroy(self->group);
    free(self->gradients);
    free(self->velocity);
    free(self->weights);
    free(self->order);
    dataset_free(&self->test);
    dataset_free(&self->train);
}

int main(int argc, char **argv) {
    struct trainer trainer = {.options = options_parse(argc, argv)};
    start(&trainer);
    while (trainer.step < trainer.steps && !trainer.left) {
        double begin = seconds_now();
        if (trainer.options.local_steps) train_local_step(&trainer);
        else train_step(&trainer);
        trainer.seconds += seconds_now() - begin;
        if (leads(&trainer)) report_step(&trainer);
    }
    if (trainer.left) say("step %" PRId64 ": rank %d has left", trainer.step, gsync_rank(trainer.group));
    else report_result(&trainer);
    finish(&trainer);
    return 0;
}
