/* Lists of tensors with seeded shapes, strides and values, and a scalar reference for their reduction. */
#ifndef TESTS_REDUCER_MODEL_H
#define TESTS_REDUCER_MODEL_H

#include "support/ranks.h"

enum { MODEL_TENSORS_MAX = 24, MODEL_DIMENSIONS_MAX = 4, MIXED_TYPES = -1 };

struct item {
    gsync_dtype dtype;
    size_t count;
    int64_t shape[MODEL_DIMENSIONS_MAX], strides[MODEL_DIMENSIONS_MAX];
    char *storage; /* with gaps between the elements, unless it is row-major */
    size_t storage_count;
};

struct model {
    size_t count, elements;
    struct item items[MODEL_TENSORS_MAX];
    gsync_tensor tensors[MODEL_TENSORS_MAX];
};

/* The shapes depend on `shape_seed` alone: scalars, empty tensors and up to some thousand elements.
 * A `stride_seed` of 0 makes all row-major; others transpose, slice and reverse some. */
struct model *model_create(size_t count, int dtype, uint64_t shape_seed, uint64_t stride_seed);
void model_destroy(struct model *model);

/* By row-major index. */
double model_get(const struct model *model, size_t tensor, size_t index);
void model_set(struct model *model, size_t tensor, size_t index, double value);

double rounded(double value, gsync_dtype dtype);

/* The gradient that `source` has in `step`. Magnitudes vary, so that the order of a sum shows. */
double model_value(const struct model *model, int source, int step, size_t tensor, size_t index);
void model_fill(struct model *model, int source, int step);

/* The library's sum tree over `count` values, in the precision that `dtype` is summed in. */
double tree_sum(const double *values, int count, gsync_dtype dtype);

/* The mean or sum over ranks, of which those with a bit in `absent` give zeros. */
double model_reduced(const struct model *model, int ranks, int step, bool sum, uint64_t absent, size_t tensor,
                     size_t index);

/* These end the rank if they fail. */
void model_check_reduced(const struct model *model, int ranks, int step, bool sum);
void model_check_zero(const struct model *model);
void model_check_gaps(const struct model *model);

/* Of the elements' values. */
uint64_t model_hash(const struct model *model);

#define CONFIG(...) ((gsync_reducer_config){__VA_ARGS__})

gsync_reducer *reducer_for(struct rank *self, gsync_reducer_config config, size_t max_count);
gsync_reducer_stats stats_of(gsync_reducer *reducer);

#endif
