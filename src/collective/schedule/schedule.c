#include "collective/schedule/schedule.h"

size_t schedule_piece(const struct collective_args *args, size_t bytes, size_t pieces) {
    size_t size = dtype_size(args_reduces(args) ? dtype_wide(args->dtype) : args->dtype);
    size_t piece = min_size(bytes, BLOCK_BYTES_MAX / pieces) / size;
    return piece > CACHE_LINE ? piece & -(size_t)CACHE_LINE : max_size(piece, 1);
}

struct range schedule_block(const struct schedule_args *params, const struct schedule_shape *shape,
                            size_t block) {
    return range_clip((struct range){0, params->args->count}, block * shape->piece, shape->piece);
}

struct range schedule_part(const struct schedule_args *params, const struct schedule_shape *shape,
                           size_t block, int rank) {
    return range_clip(args_part(params->args, params->topology->size, rank), block * shape->piece,
                      shape->piece);
}

struct range schedule_own_part(const struct schedule_args *params, const struct schedule_shape *shape,
                               size_t block) {
    struct range part = args_part(params->args, params->topology->size, params->rank);
    return range_clip((struct range){0, part.count}, block * shape->piece, shape->piece);
}

double schedule_bytes(const struct schedule_args *params) {
    const struct collective_args *args = params->args;
    return (double)args_whole_count(args, params->topology->size) * (double)dtype_size(args->dtype);
}
