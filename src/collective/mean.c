/* GSYNC_AVG for integers of fewer than 64 bits, whose sum could wrap around in their own type. */
#include <stdlib.h>

#include "collective/communicator.h"

enum { BLOCK_COUNT = 128 << 10 };

#define COPY_AS(to_type, from_type) \
    for (size_t i = 0; i < count; i++) ((to_type *)to)[i] = (to_type)((const from_type *)from)[i]

static void widen(const void *from, gsync_dtype dtype, size_t count, void *to) {
    switch (dtype) {
    case GSYNC_I8: COPY_AS(int64_t, int8_t); break;
    case GSYNC_U8: COPY_AS(int64_t, uint8_t); break;
    case GSYNC_I16: COPY_AS(int64_t, int16_t); break;
    case GSYNC_U16: COPY_AS(int64_t, uint16_t); break;
    case GSYNC_I32: COPY_AS(int64_t, int32_t); break;
    default: COPY_AS(int64_t, uint32_t); break;
    }
}

/* A mean always fits the narrow type, so truncation is right for signed and unsigned types alike. */
static void narrow(const void *from, size_t count, void *to, gsync_dtype dtype) {
    switch (dtype_size(dtype)) {
    case 1: COPY_AS(uint8_t, int64_t); break;
    case 2: COPY_AS(uint16_t, int64_t); break;
    default: COPY_AS(uint32_t, int64_t); break;
    }
}

/* Returns the range of the whole buffer that this rank receives. */
static struct range wanted_of(const struct communicator *comm, const struct collective_args *args) {
    if (args->kind == CALL_REDUCE_SCATTER) return args_part(args, comm->base.size, comm->base.rank);
    return (struct range){0, args->kind == CALL_ALLREDUCE || comm->base.rank == args->root ? args->count : 0};
}

static gsync_status run_blocks(struct communicator *comm, const struct collective_args *args, size_t total,
                               int64_t *block) {
    struct range wanted = wanted_of(comm, args);
    size_t size = dtype_size(args->dtype);
    struct collective_args wide = {.signature = args->signature,
                                   .kind = CALL_ALLREDUCE,
                                   .dtype = GSYNC_I64,
                                   .op = GSYNC_AVG,
                                   .send = (char *)block,
                                   .recv = (char *)block};
    for (size_t first = 0; first < total; first += wide.count) {
        wide.count = min_size(BLOCK_COUNT, total - first);
        widen(args->send + first * size, args->dtype, wide.count, block);
        TRY(communicator_run(comm, &wide));
        size_t start = max_size(first, wanted.start),
               end = min_size(first + wide.count, wanted.start + wanted.count);
        if (start < end)
            narrow(block + (start - first), end - start, args->recv + (start - wanted.start) * size,
                   args->dtype);
    }
    return GSYNC_OK;
}

gsync_status mean_run(struct communicator *comm, const struct collective_args *args) {
    size_t total = args_whole_count(args, comm->base.size);
    int64_t *block = malloc(min_size(total, BLOCK_COUNT) * sizeof *block);
    if (!block) return health_fail(comm->base.health, FAIL_MEMORY("a mean of integers"));
    gsync_status status = run_blocks(comm, args, total, block);
    free(block);
    return status;
}
