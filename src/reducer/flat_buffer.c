#include "reducer/flat_buffer.h"

#include "base/error.h"
#include "base/types.h"

gsync_status slab_reserve(struct space *space, size_t bytes, struct slab *slab) {
    if (slab->bytes >= max_size(bytes, 1)) return GSYNC_OK;
    struct slab other = {.bytes = max_size(bytes, CACHE_LINE)};
    gsync_status status = GSYNC_OK;
    for (int device = 0; status == GSYNC_OK && device < space->devices; device++)
        status = space->calls->alloc(space, device, other.bytes, &other.on[device]);
    slab_release(space, status == GSYNC_OK ? slab : &other);
    if (status == GSYNC_OK) *slab = other;
    return status;
}

void slab_release(struct space *space, struct slab *slab) {
    for (int device = 0; device < space->devices; device++)
        space->calls->release(space, device, slab->on[device]);
    *slab = (struct slab){0};
}

gsync_status slab_zero(struct space *space, const struct slab *slab, size_t bytes) {
    for (int device = 0; bytes && device < space->devices; device++)
        TRY(space->calls->zero(space, device, LANE_CALLER, slab->on[device], bytes));
    return GSYNC_OK;
}
