/* The driver of the reduction kernels. Up to FAN_IN_MAX inputs are combined in registers, in one pass that
 * reads each input and writes each output once. The widest instruction set goes first, and narrower ones
 * finish the tail. More inputs are reduced recursively along the sum tree, one cache-sized tile at a time. */
#include "kernels/reduce.h"

#include <string.h>

#include "base/cache.h"
#include "kernels/float_mode.h"
#include "kernels/isa.h"

/* A tile is small enough that the partial results of a deep tree stay in the L1 cache. */
enum { REDUCE_TILE_BYTES = 2048 };

enum { TINY_COUNT = 4 }; /* the fewest floats that fill a vector */

union partial_results {
    _Alignas(CACHE_LINE) int64_t i64[REDUCE_TILE_BYTES / 8];
    uint64_t u64[REDUCE_TILE_BYTES / 8];
};

static size_t element_size(gsync_dtype dtype, bool wide) {
    return dtype_size(wide ? dtype_wide(dtype) : dtype);
}

static inline void reduce_in_registers(const struct reduction *reduction, size_t count) {
    size_t lane_bytes = element_size(reduction->dtype, true), done = 0;
    for (const struct isa *isa = isa_for_reducing(reduction->dtype); done < count; isa = isa->narrower)
        if ((count - done) * lane_bytes >= isa->vector_bytes)
            done = isa->reduce[reduction->dtype](reduction, done, count);
}

/* Reduces `count` elements, from `first` on, into `tile` instead of the reduction's outputs. */
static void reduce_tile(struct reduction reduction, size_t first, size_t count, void *tile) {
    static const bool BOTH_WIDE[] = {true, true};
    const void *inputs[FAN_IN_MAX];
    union partial_results left_tile, right_tile;
    if (reduction.input_count <= FAN_IN_MAX) {
        for (int i = 0; i < reduction.input_count; i++) {
            size_t size = element_size(reduction.dtype, reduction.wide_inputs && reduction.wide_inputs[i]);
            inputs[i] = (const char *)reduction.inputs[i] + first * size;
        }
    } else {
        struct reduction left = reduction;
        left.divisor = 1;
        left.wide_output = true;
        left.input_count = sum_tree_split(reduction.input_count);
        reduce_tile(left, first, count, &left_tile);

        struct reduction right = left;
        right.input_count = reduction.input_count - left.input_count;
        right.inputs += left.input_count;
        if (right.wide_inputs) right.wide_inputs += left.input_count;
        reduce_tile(right, first, count, &right_tile);

        inputs[0] = &left_tile;
        inputs[1] = &right_tile;
        reduction.input_count = 2;
        reduction.wide_inputs = BOTH_WIDE;
    }
    reduction.inputs = inputs;
    reduction.outputs = &tile;
    reduction.output_count = 1;
    reduction.claim_count = 0;
    reduce_in_registers(&reduction, count);
}

static void divide_integers(union partial_results *tile, gsync_dtype dtype, size_t count, int divisor) {
    for (size_t i = 0; i < count; i++) {
        if (dtype == GSYNC_I64) tile->i64[i] /= divisor;
        else tile->u64[i] /= (uint64_t)divisor;
    }
}

static bool divides_integers(const struct reduction *reduction) {
    return reduction->divisor > 1 && !dtype_is_float(reduction->dtype);
}

static bool needs_tiles(const struct reduction *reduction) {
    return reduction->input_count > FAN_IN_MAX || divides_integers(reduction);
}

/* This is not inlined, so that the common path does not pay for its stack frame. */
__attribute__((noinline)) static void reduce_by_tiles(const struct reduction *reduction, size_t count) {
    size_t tile_count = REDUCE_TILE_BYTES / element_size(reduction->dtype, true);
    size_t size = element_size(reduction->dtype, reduction->wide_output);
    for (size_t first = 0; first < count; first += tile_count) {
        size_t length = min_size(tile_count, count - first);
        union partial_results tile;
        reduce_tile(*reduction, first, length, &tile);
        if (divides_integers(reduction)) divide_integers(&tile, reduction->dtype, length, reduction->divisor);
        for (int i = 0; i < reduction->output_count; i++)
            memcpy((char *)reduction->outputs[i] + first * size, &tile, length * size);
    }
}

__attribute__((noinline)) static void reduce_any(const struct reduction *reduction, size_t count) {
    for (int i = 0; i < reduction->claim_count; i++)
        cache_claim(reduction->claims[i], min_size(count * dtype_size(reduction->dtype), CLAIM_AHEAD_BYTES));
    float_mode callers = float_mode_enter();
    if (needs_tiles(reduction)) reduce_by_tiles(reduction, count);
    else reduce_in_registers(reduction, count);
    float_mode_leave(callers);
}

/* This call is part of the latency of a tiny collective, so a tiny count goes straight to the scalar
 * kernel. */
void kernel_reduce(const struct reduction *reduction, size_t count) {
    if (count < TINY_COUNT && !needs_tiles(reduction) && float_mode_is_standard(float_mode_get()))
        isa_scalar.reduce[reduction->dtype](reduction, 0, count);
    else reduce_any(reduction, count);
}

/* The vector loop starts at a cache line of the first output. */
void kernel_reduce_and_copy(const struct reduction *reduction, const struct copy_pair *copies, size_t count) {
    if (!dtype_is_float(reduction->dtype) || !is_plain_pair(reduction)) {
        copy_both(copies, count * dtype_size(reduction->dtype));
        kernel_reduce(reduction, count);
        return;
    }
    float_mode callers = float_mode_enter();
    size_t head = -(uintptr_t)reduction->outputs[0] % CACHE_LINE / dtype_size(reduction->dtype);
    size_t done =
        head ? isa_scalar.reduce_and_copy[reduction->dtype](reduction, copies, 0, min_size(head, count)) : 0;
    for (const struct isa *isa = isa_current(); done < count; isa = isa->narrower)
        done = isa->reduce_and_copy[reduction->dtype](reduction, copies, done, count);
    float_mode_leave(callers);
}
