/* The 2-norm of a result, of which each rank measures a share. */
#ifndef OPTIMIZER_NORM_H
#define OPTIMIZER_NORM_H

#include "reducer/backend/backend.h"

/* A sum of squares. Those of float64 values can leave its range, so the extremes are summed apart, scaled. */
struct squares {
    double tiny, plain, huge;
};

/* Adds those of `count` contiguous float32 or float64 elements on device 0. */
gsync_status squares_measure(struct space *space, struct vector from, size_t count, struct squares *squares);

void squares_add(struct squares *total, struct squares more);

/* Their root, over `divisor`. It is not finite exactly if an element was not, or no float64 can hold it. */
double squares_root(struct squares squares, double divisor);

#endif
