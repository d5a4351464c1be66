/* The reduction kernels of every type, for the instruction set whose primitives are in scope. */
#ifndef KERNELS_TEMPLATE_REDUCE_H
#define KERNELS_TEMPLATE_REDUCE_H

#include "kernels/template/vector.h"

enum { UNROLL_MAX = 4 };

/* A private copy of the reduction, which stays in registers because no store can alias it. */
struct pass {
    gsync_op op;
    size_t unroll; /* vectors at a time */
    int input_count, divisor;
    bool wide_output;
    const void *const *inputs;
    const bool *wide_inputs;
    void *const *outputs, *const *outputs_end;
};

INLINE struct pass plan_pass(const struct reduction *reduction, gsync_op op, size_t unroll) {
    static const bool NONE_WIDE[FAN_IN_MAX];
    return (struct pass){.op = op,
                         .unroll = unroll,
                         .input_count = reduction->input_count,
                         .divisor = reduction->divisor,
                         .wide_output = reduction->wide_output,
                         .inputs = reduction->inputs,
                         .wide_inputs = reduction->wide_inputs ? reduction->wide_inputs : NONE_WIDE,
                         .outputs = reduction->outputs,
                         .outputs_end = reduction->outputs + reduction->output_count};
}

#define UNROLLED(u) _Pragma("GCC unroll 4") for (size_t u = 0; u < pass->unroll; u++)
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
