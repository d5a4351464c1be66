/* The calls with which a trainer keeps error feedback right under loss scaling. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "compress/residual.h"
#include "reducer/reducer.h"

enum { SCALED_AT_ONCE = 1 << 20 };

static gsync_status check_residuals(gsync_reducer *reducer) {
    TRY(reducer_check_idle(reducer));
    if (reducer->use == USE_OPTIMIZER)
        return FAIL(GSYNC_ERR_STATE, "this reducer serves an optimizer, which owns its residuals");
    step_close_parts(reducer);
    return async_wait(reducer);
}

/* The scale changes rarely, so this goes through the host and needs no kernel of its own. Adding a value's
 * negation leaves exactly zero, to which the product is then added. */
static gsync_status scale_range(struct residual *residual, struct range range, double factor, float *negated,
                                float *scaled) {
    TRY(residual->read(residual, range.start, range.count, scaled));
    for (size_t i = 0; i < range.count; i++) {
        double product = scaled[i] * factor;
        negated[i] = 0 - scaled[i];
        scaled[i] = (float)(fabs(product) > FLT_MAX ? copysign(FLT_MAX, product) : product);
    }
    TRY(residual->add(residual, range.start, range.count, negated));
    return residual->add(residual, range.start, range.count, scaled);
}

gsync_status gsync_reducer_scale_residuals(gsync_reducer *reducer, double factor) {
    if (!isfinite(factor) || factor < 0)
        return FAIL(GSYNC_ERR_ARGUMENT, "the factor is %g: it must be finite and not negative", factor);
    TRY(check_residuals(reducer));
    struct residual *residual = reducer->backend->residual;
    struct range all = {0, reducer->use == USE_FLAT ? reducer->flat_extent : reducer->list.layout.count};
    if (!residual || all.count == 0) return GSYNC_OK;
    size_t chunk = min_size(all.count, SCALED_AT_ONCE);
    float *scratch = malloc(2 * chunk * sizeof *scratch);
    if (!scratch) return FAIL_MEMORY("scaling the residuals");
    gsync_status status = GSYNC_OK;
    for (size_t first = 0; first < all.count && status == GSYNC_OK; first += chunk)
        status = scale_range(residual, range_clip(all, first, chunk), factor, scratch, scratch + chunk);
    free(scratch);
    return status;
}

gsync_status gsync_reducer_revert_residuals(gsync_reducer *reducer) {
    TRY(reducer_check(reducer));
    if (reducer->settings.config.async_updates)
        return FAIL(GSYNC_ERR_STATE, "with async_updates, the next step has already used the residuals");
    TRY(check_residuals(reducer));
    if (reducer->backend->residual) reducer->backend->residual->revert(reducer->backend->residual);
    return GSYNC_OK;
}
