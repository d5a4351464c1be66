#include <stdlib.h>

#include "base/copy.h"
#include "collective/shm/state.h"

enum {
    /* Past this, in all that a rank reads, sharing out the sums is worth a second hand-off. */
    EAGER_SUM_BYTES = 4 << 10,
    EAGER_COPY_BYTES = 8 << 10
};

static void find_addresses(struct direct *direct) {
    for (int rank = 0; rank < direct->size; rank++) {
        struct eager_addresses *addresses = &direct->addresses[rank];
        for (unsigned sequence = 0; sequence < COUNT_OF(addresses->lines); sequence++)
            addresses->lines[sequence] =
                &rank_block_of(direct, rank, sequence)->lines[direct->size == 2 ? 0 : sequence];
        for (unsigned used = 0; used < COUNT_OF(addresses->eager_buffers); used++)
            addresses->eager_buffers[used] = rank_block_of(direct, rank, used / 2)->eager_buffers[used % 2];
    }
}

gsync_status shm_collectives_create(struct team *team, struct direct **direct) {
    struct direct *made = malloc(sizeof *made);
    if (!made) return FAIL_MEMORY("a group");
    *made = (struct direct){.team = team,
                            .memory = team->segment.memory,
                            .rank = team->rank,
                            .size = team->size,
                            .addresses = calloc(team->size, sizeof *made->addresses),
                            .buffers = calloc(team->size, sizeof *made->buffers),
                            .inputs = calloc(team->size, sizeof *made->inputs),
                            .outputs = calloc(team->size, sizeof *made->outputs),
                            .claims = calloc(team->size, sizeof *made->claims)};
    if (!made->addresses || !made->buffers || !made->inputs || !made->outputs || !made->claims) {
        shm_collectives_destroy(made);
        return FAIL_MEMORY("a group");
    }
    find_addresses(made);
    *direct = made;
    return GSYNC_OK;
}

void shm_collectives_destroy(struct direct *direct) {
    if (!direct) return;
    free(direct->addresses);
    free(direct->buffers);
    free(direct->inputs);
    free(direct->outputs);
    free(direct->claims);
    free(direct);
}

void shm_copy_in(struct direct *direct, const struct collective_args *args, void *to, const void *from,
                 size_t bytes) {
    if (args_is_one_way(args) && bytes > SHM_INLINE_BYTES)
        copy_bytes_away(to, from, bytes, &direct->distance);
    else copy_bytes(to, from, bytes);
}

void shm_copy_out(const struct direct *direct, const struct collective_args *args, void *to, const void *from,
                  size_t bytes) {
    if (direct->size == 2 && !args_is_one_way(args)) copy_bytes_taken(to, from, bytes);
    else copy_bytes(to, from, bytes);
}

static size_t elements_sent(const struct collective_args *args, int size, int rank, bool eager) {
    size_t input = args_input_count(args, size, rank), own = args_part(args, size, rank).count;
    switch (args->kind) {
    case CALL_ALLREDUCE: return input + own * (size - 2);
    case CALL_REDUCE: return rank != args->root ? input : eager ? 0 : input - own;
    case CALL_GATHER: return input;
    default: return args_input_has_parts(args) ? input - min_size(own, input) : input * (size - 1);
    }
}

size_t shm_small_bytes(const struct direct *direct) { return shm_within_chunk(direct, EAGER_SUM_BYTES); }

gsync_status shm_run(struct direct *direct, const struct collective_args *args) {
    if (args->kind == CALL_BARRIER) return shm_barrier(direct, &args->signature);
    const struct shm_ops *ops = args_reduces(args) ? &SHM_REDUCE_OPS : &SHM_COPY_OPS;
    size_t element = dtype_size(args->dtype), longest = args_longest_input(args, direct->size) * element;
    bool eager = longest <= shm_within_chunk(direct, args_reduces(args) ? EAGER_SUM_BYTES : EAGER_COPY_BYTES);
    if (eager && args->kind == CALL_ALLREDUCE) return shm_small_allreduce(direct, args);
    TRY(eager ? eager_run(direct, args, ops, longest) : pipelined_run(direct, args, ops));
    counter_add(&direct->team->sent_bytes, elements_sent(args, direct->size, direct->rank, eager) * element);
    return GSYNC_OK;
}
