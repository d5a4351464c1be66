#include "ours.h"

#include <err.h>

gsync_group *group;
struct gradients gradients;
gsync_tensor tensors[TENSORS];

void check(gsync_status status) {
    if (status != GSYNC_OK) errx(1, "%s", gsync_last_error());
}

static double largest(double value) {
    check(gsync_allreduce(group, &value, &value, 1, GSYNC_F64, GSYNC_MAX));
    return value;
}

void start(void) {
    check(gsync_group_create(NULL, &group));
    gradients = (struct gradients){gsync_rank(group), gsync_world_size(group), .largest = largest};
    gradients_allocate(&gradients);
    for (int t = 0; t < TENSORS; t++) {
        const struct gradient *each = &gradients.list[t];
        check(gsync_tensor_wrap(each->values, GSYNC_F32, each->dimensions, each->shape, &tensors[t]));
    }
}

gsync_reducer *create_reducer(gsync_strategy strategy) {
    gsync_reducer_config config = GSYNC_INIT(gsync_reducer_config);
    config.strategy = strategy;
    gsync_reducer *reducer;
    check(gsync_reducer_create(group, &config, gradients.total, &reducer));
    check(gsync_reducer_register(reducer, tensors, TENSORS));
    return reducer;
}
