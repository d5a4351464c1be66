/* Error feedback: the residual is the part of its gradients that a rank has not sent yet, one float for each
 * element of the model. Each step compresses the gradient plus the residual, and keeps the compression error
 * as the next residual, so that compression delays a gradient but never loses it.
 *
 * A step writes a second copy, and ends by committing or discarding it. A step that fails or overflows
 * therefore leaves the residual as it was. The cost is 8 bytes an element.
 *
 * Only the sum over ranks matters, not which rank holds what, so at another number of ranks an old rank's
 * values may be added to those of any one new rank. A residual belongs to no group, and outlives a shrink. */
#ifndef COMPRESS_RESIDUAL_H
#define COMPRESS_RESIDUAL_H

#include "compress/operand.h"

/* The first member of the host's or the device's own struct. */
struct residual {
    /* Within a step, the operands given to `open` and `flush` must not overlap in the residual. */

    /* Prepares `operand` for a compressed all-reduce, which must end before the next operand is opened. */
    gsync_status (*open)(struct residual *residual, struct compression_operand *operand);
    /* Prepares `operand` for a dense all-reduce. If its range may hold a residual, this writes the gradient
     * plus the residual to the result, zeroes that range and sets *flushed. Otherwise it costs next to
     * nothing. */
    gsync_status (*flush)(struct residual *residual, const struct compression_operand *operand,
                          bool *flushed);
    /* Commits or discards what the step wrote, which may be nothing. */
    void (*end_step)(struct residual *residual, bool commit);
    /* Undoes a commit, if nothing has happened to the residual since. Otherwise it does nothing. */
    void (*revert)(struct residual *residual);

    /* Between steps, returns `count` committed floats from `first` on, which the caller may scale in place.
     */
    gsync_memory (*expose)(struct residual *residual, size_t first, size_t count);

    /* These serve checkpoints, between steps. Loading is a clear and then an add for each record. `values` is
     * host memory and needs no alignment. */
    gsync_status (*read)(struct residual *residual, size_t first, size_t count, void *values);
    gsync_status (*clear)(struct residual *residual);
    gsync_status (*add)(struct residual *residual, size_t first, size_t count, const void *values);

    void (*destroy)(struct residual *residual);
};

/* Both create a residual of `count` zeros. Once *residual is set, the caller destroys it, even after a
 * failure. On the host, pages that no step touches take no memory. */
gsync_status residual_create_host(size_t count, struct residual **residual);

/* All its work is queued on `queue`. */
gsync_status residual_create_device(gsync_device *device, gsync_queue *queue, size_t count,
                                    struct residual **residual);

#endif
