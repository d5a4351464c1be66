/* Instantiates reduce_type.h for every element type, with the primitives of the instruction set that
 * includes this file. */
#ifndef KERNELS_TEMPLATE_REDUCE_H
#define KERNELS_TEMPLATE_REDUCE_H

#include "base/cache.h"
#include "kernels/template/vector.h"

enum { UNROLL_MAX = 4 };

/* The fused reduce-and-copy loop prefetches this far ahead, because the hardware prefetcher stops at each
 * page boundary. In the other loops, software prefetch and streaming stores were measured to be no faster. */
enum { REDUCE_PREFETCH_BYTES = 1024 };

/* The loop's private copy of the reduction. It stays in registers, because no store can alias it. */
struct reduce_loop {
    gsync_op op;
    size_t unroll; /* vectors at a time */
    int input_count, output_count, divisor;
    bool wide_output;
    const void *const *inputs, *first_inputs[2];
    const bool *wide_inputs;
    void *const *outputs, *first_outputs[2];
    int claim_count;
    const void *const *claims, *first_claims[2];
    bool with_copies;
    struct copy_pair copies;
};

static const bool NONE_WIDE[FAN_IN_MAX];

INLINE struct reduce_loop loop_for(const struct reduction *reduction, gsync_op op) {
    return (struct reduce_loop){
        .op = op,
        .input_count = reduction->input_count,
        .output_count = reduction->output_count,
        .divisor = reduction->divisor,
        .wide_output = reduction->wide_output,
        .inputs = reduction->inputs,
        .first_inputs = {reduction->inputs[0], reduction->inputs[reduction->input_count > 1]},
        .wide_inputs = reduction->wide_inputs ? reduction->wide_inputs : NONE_WIDE,
        .outputs = reduction->outputs,
        .first_outputs = {reduction->outputs[0], reduction->outputs[reduction->output_count > 1]},
        .claim_count = reduction->claim_count,
        .claims = reduction->claims,
        .first_claims = {reduction->claim_count > 0 ? reduction->claims[0] : NULL,
                         reduction->claim_count > 1 ? reduction->claims[1] : NULL},
    };
}

INLINE struct reduce_loop loop_for_pair(const struct reduction *reduction) {
    struct reduce_loop loop = loop_for(reduction, GSYNC_SUM);
    loop.input_count = 2;
    loop.output_count = loop.output_count > 1 ? 2 : 1;
    if (loop.claim_count > 2) loop.claim_count = 2;
    loop.wide_output = false;
    loop.wide_inputs = NONE_WIDE;
    return loop;
}

#define UNROLLED(u) _Pragma("GCC unroll 4") for (size_t u = 0; u < loop->unroll; u++)
#define STORE_AT(type, array, vectors) UNROLLED(u) STORE((type *)(array) + at + u * LANE_COUNT, (vectors)[u])
#define STORE_EVERYWHERE(type, vectors)                                              \
    do {                                                                             \
        STORE_AT(type, loop->first_outputs[0], vectors);                             \
        if (loop->output_count > 1) STORE_AT(type, loop->first_outputs[1], vectors); \
        for (int output = 2; output < loop->output_count; output++) {                \
            void *array = loop->outputs[output];                                     \
            STORE_AT(type, array, vectors);                                          \
        }                                                                            \
    } while (0)
#define JOINED(stem, name) stem##_##name
#define JOIN(stem, name) JOINED(stem, name)
#define NAMED(stem) JOIN(stem, NAME)

#define NAME f32
#define LANE float
#define BITS uint32_t
#define QUIET_NAN QUIET_NAN_F32
#include "kernels/template/reduce_type.h"

#define NAME f64
#define LANE double
#define BITS uint64_t
#define QUIET_NAN UINT64_C(0x7ff8000000000000)
#include "kernels/template/reduce_type.h"

#define NAME f16
#define LANE float
#define BITS uint32_t
#define QUIET_NAN QUIET_NAN_F32
#define HALF
#include "kernels/template/reduce_type.h"

#define NAME bf16
#define LANE float
#define BITS uint32_t
#define QUIET_NAN QUIET_NAN_F32
#define HALF
#include "kernels/template/reduce_type.h"

#define NAME u8
#define LANE uint8_t
#define BITS uint8_t
#include "kernels/template/reduce_type.h"

#define NAME i8
#define LANE int8_t
#define BITS uint8_t
#define UNSIGNED reduce_u8
#include "kernels/template/reduce_type.h"

#define NAME u16
#define LANE uint16_t
#define BITS uint16_t
#include "kernels/template/reduce_type.h"

#define NAME i16
#define LANE int16_t
#define BITS uint16_t
#define UNSIGNED reduce_u16
#include "kernels/template/reduce_type.h"

#define NAME u32
#define LANE uint32_t
#define BITS uint32_t
#include "kernels/template/reduce_type.h"

#define NAME i32
#define LANE int32_t
#define BITS uint32_t
#define UNSIGNED reduce_u32
#include "kernels/template/reduce_type.h"

#define NAME u64
#define LANE uint64_t
#define BITS uint64_t
#include "kernels/template/reduce_type.h"

#define NAME i64
#define LANE int64_t
#define BITS uint64_t
#define UNSIGNED reduce_u64
#include "kernels/template/reduce_type.h"

#define REDUCE_KERNELS                                                                \
    {                                                                                 \
        [GSYNC_F32] = reduce_f32, [GSYNC_F64] = reduce_f64, [GSYNC_F16] = reduce_f16, \
        [GSYNC_BF16] = reduce_bf16, [GSYNC_I8] = reduce_i8, [GSYNC_U8] = reduce_u8,   \
        [GSYNC_I16] = reduce_i16, [GSYNC_U16] = reduce_u16, [GSYNC_I32] = reduce_i32, \
        [GSYNC_U32] = reduce_u32, [GSYNC_I64] = reduce_i64, [GSYNC_U64] = reduce_u64  \
    }

#endif
