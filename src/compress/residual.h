/* What a rank has not sent yet, one float for each element of the model, in host memory.
 *
 * A step writes beside the last one's values, so that a step that fails or overflows can be dropped without
 * a copy. Only the sum over ranks matters, not which rank holds what: at another number of ranks, add each
 * old rank's values to any one new rank's. A residual belongs to no group, and outlives a shrink. */
#ifndef COMPRESS_RESIDUAL_H
#define COMPRESS_RESIDUAL_H

#include "compress/source.h"

struct residual;

/* Zeroed. Pages that no step touches cost nothing. */
gsync_status residual_create(size_t count, struct residual **residual);
void residual_destroy(struct residual *residual);

/* The source for a bucket that stands for the `count` elements from `first` on. Between two commits or
 * discards, the ranges given to this and to residual_flush must not overlap. Sync one before the next. */
struct host_source residual_source(struct residual *residual, size_t first, const void *gradient,
                                   void *result, size_t count, gsync_dtype dtype);

/* For a bucket that goes dense: moves what is left in its range into `gradient`. Costs next to nothing where
 * there is none. */
void residual_flush(struct residual *residual, size_t first, void *gradient, size_t count, gsync_dtype dtype);

/* Whether residual_flush may have anything to move. */
bool residual_is_pending(const struct residual *residual, size_t first, size_t count);

/* End the step: keep what it wrote, or go back to before it. */
void residual_commit(struct residual *residual);
void residual_discard(struct residual *residual);

/* For saved state: all the values as of the last commit, valid until the next. */
const float *residual_values(const struct residual *residual);

/* Between steps. Loading is a clear, and then an add for each record. `values` needs no alignment. */
void residual_clear(struct residual *residual);
void residual_add(struct residual *residual, size_t first, const void *values, size_t count);

#endif
