/* ResNet-50's gradients through the reducer, from ordinary tensors and from its own buckets. With an argument
 * it also times the other strategies, and an optimizer's accumulate and sync. */
#include <stdio.h>
#include <stdlib.h>

#include "ours.h"

static gsync_reducer *reducer;
static gsync_optimizer *optimizer;

static void sync_tensors(void) { check(gsync_reducer_sync_tensors(reducer, tensors, TENSORS)); }

static void accumulate_and_sync(void) {
    check(gsync_optimizer_accumulate(optimizer, tensors, TENSORS));
    check(gsync_optimizer_sync(optimizer, tensors, TENSORS, NULL));
}

/* The first accumulate of a step is a streaming copy of the gradients. */
static void time_the_copy(void) {
    enum { STEPS = 9 };
    double times[STEPS];
    for (int i = 0; i < STEPS; i++) {
        double start = seconds_now();
        check(gsync_optimizer_accumulate(optimizer, tensors, TENSORS));
        times[i] = seconds_now() - start;
        check(gsync_optimizer_sync(optimizer, tensors, TENSORS, NULL));
        gradients.largest(0);
    }
    double slowest = gradients.largest(median(times, STEPS));
    if (gradients.rank == 0) printf("copy %.3f\n", slowest * 1e3);
}

static void time_the_rest(void) {
    for (gsync_strategy strategy = GSYNC_STRATEGY_ALLGATHER; strategy <= GSYNC_STRATEGY_REDUCE_SCATTER;
         strategy++) {
        reducer = create_reducer(strategy);
        time_steps(gsync_strategy_name(strategy), &gradients, sync_tensors, gradients.world);
        gsync_reducer_destroy(reducer);
    }
    reducer = create_reducer(GSYNC_STRATEGY_ALLREDUCE);
    gsync_optimizer_backend backend = GSYNC_INIT(gsync_optimizer_backend);
    check(gsync_optimizer_backend_from_reducer(reducer, &backend));
    check(gsync_optimizer_create(&backend, NULL, &optimizer));
    time_steps("optimizer", &gradients, accumulate_and_sync, gradients.world);
    time_the_copy();
    gsync_optimizer_destroy(optimizer);
    gsync_reducer_destroy(reducer);
}

int main(int argc, __attribute__((unused)) char **argv) {
    start();
    if (argc > 1) time_the_rest();
    reducer = create_reducer(GSYNC_STRATEGY_ALLREDUCE);
    time_steps("tensors", &gradients, sync_tensors, gradients.world);
    for (size_t t = 0; t < TENSORS; t++) {
        check(gsync_reducer_get_bucket_view(reducer, t, &tensors[t]));
        free(gradients.list[t].values);
        gradients.list[t].values = tensors[t].data;
    }
    time_steps("buckets", &gradients, sync_tensors, gradients.world);
    gsync_reducer_destroy(reducer);
    gsync_group_destroy(group);
    return 0;
}
