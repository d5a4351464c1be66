/* The arithmetic of exchange/vector.h, on host memory and on the calling thread. */
#ifndef REDUCER_BACKEND_HOST_VECTOR_H
#define REDUCER_BACKEND_HOST_VECTOR_H

#include "reducer/backend/backend.h"

static inline char *host_address(gsync_memory memory) {
    return memory.handle ? (char *)memory.handle + memory.offset : NULL;
}

void host_move(struct vector to, struct vector from, size_t count, struct vector_step step);

/* host_move with non-temporal stores, for a `to` that would leave the cache before it is read. It gives the
 * same bits. */
void host_move_uncached(struct vector to, struct vector from, size_t count, struct vector_step step);

/* `from` is float32 or float64. */
double host_sum_squares(struct vector from, size_t count);

/* `from` is contiguous. */
bool host_is_finite(struct vector from, size_t count);

#endif
