/* The reduction kernel of one type, reduce_NAME. Included once for each, with:
 *   NAME       such as f32
 *   LANE       the type that it is combined in
 *   BITS       the unsigned type of that size
 *   QUIET_NAN  for floats, the bits of the one NaN that results may hold
 *   HALF       for 16-bit floats, which are widened as they are loaded
 *   UNSIGNED   for signed integers, the kernel that serves operations in which the sign plays no part */

typedef VECTOR_OF(LANE, VECTOR_BYTES) NAMED(lanes);
typedef VECTOR_OF(BITS, VECTOR_BYTES) NAMED(bits);
#define lanes NAMED(lanes)
#define bits NAMED(bits)
#define LANE_COUNT (sizeof(lanes) / sizeof(LANE))
#ifdef HALF
#define ELEMENT uint16_t
#define elements halves
#else
#define ELEMENT LANE
#define elements bits
#endif

INLINE lanes NAMED(extreme)(gsync_op op, lanes a, lanes b) {
    bits a_bits = BITS_AS(bits, a), a_wins = op == GSYNC_MIN ? MASK(bits, a < b) : MASK(bits, a > b);
    bits result = (bits)SELECT(a_wins, a_bits, BITS_AS(bits, b));
#ifdef QUIET_NAN
    /* Equal values differ only in the sign of zero. A NaN in b has been taken, and all ones is a NaN. */
    bits equal = MASK(bits, a == b);
    result = op == GSYNC_MIN ? result | (equal & a_bits) : result & (~equal | a_bits);
    result |= MASK(bits, IS_NAN(a));
#endif
    return BITS_AS(lanes, result);
}

INLINE lanes NAMED(combine)(gsync_op op, lanes a, lanes b) {
    switch (op) {
    case GSYNC_SUM: return (lanes)(a + b);
#ifdef QUIET_NAN
    case GSYNC_PROD: return a * b;
#else
    case GSYNC_PROD: return (lanes)(1U * a * b); /* narrow scalars would be promoted to int, and overflow */
    case GSYNC_BAND: return a & b;
    case GSYNC_BOR: return a | b;
    case GSYNC_BXOR: return a ^ b;
#endif
    default: return NAMED(extreme)(op, a, b);
    }
}

INLINE void NAMED(load)(const struct reduce_loop *loop, int input, size_t at, lanes *into) {
    const void *array = input < 2 ? loop->first_inputs[input] : loop->inputs[input];
#ifdef HALF
    if (!loop->wide_inputs[input]) {
        UNROLLED(u) {
            halves narrow;
            LOAD(narrow, (const uint16_t *)array + at + u * LANE_COUNT);
            into[u] = NAMED(widen)(narrow);
        }
        return;
    }
#endif
    UNROLLED(u) LOAD(into[u], (const LANE *)array + at + u * LANE_COUNT);
}

/* The sum tree is unrolled at compile time. Each level combines two results of the level below, or passes
 * one on if the inputs have run out. */
#define TREE_LEVEL(level, below, width)                                                           \
    INLINE void NAMED(level)(const struct reduce_loop *loop, int input, size_t at, lanes *into) { \
        NAMED(below)(loop, input, at, into);                                                      \
        if (input + (width) >= loop->input_count) return;                                         \
        lanes right[UNROLL_MAX];                                                                  \
        NAMED(below)(loop, input + (width), at, right);                                           \
        UNROLLED(u) into[u] = NAMED(combine)(loop->op, into[u], right[u]);                        \
    }
TREE_LEVEL(two, load, 1)
TREE_LEVEL(four, two, 2)
TREE_LEVEL(eight, four, 4)
#undef TREE_LEVEL

INLINE void NAMED(store)(const struct reduce_loop *loop, size_t at, const lanes *result) {
#ifdef HALF
    if (!loop->wide_output) {
        halves narrow[UNROLL_MAX];
        UNROLLED(u) narrow[u] = NAMED(narrow)(result[u]);
        STORE_EVERYWHERE(uint16_t, narrow);
        return;
    }
#endif
    STORE_EVERYWHERE(LANE, result);
}

#ifdef QUIET_NAN
INLINE void NAMED(finish)(const struct reduce_loop *loop, LANE reciprocal, lanes *result) {
    if (loop->divisor > 1) {
        if (loop->divisor & (loop->divisor - 1)) UNROLLED(u) result[u] /= (LANE)loop->divisor;
        else UNROLLED(u) result[u] *= reciprocal; /* exact for a power of two */
    }
    /* CPUs differ in which NaN an operation returns, so NaNs are made canonical. One sum of the results
     * tells whether any may hold one, which keeps that work off the common path. */
    lanes probe = result[0];
    UNROLLED(u) if (u > 0) probe += result[u];
    if (__builtin_expect(!ANY_LANE(IS_NAN(probe)), 1)) return;
    UNROLLED(u) {
        bits nan = MASK(bits, IS_NAN(result[u]));
        bits quiet = SELECT(nan, QUIET_NAN, BITS_AS(bits, result[u]));
        result[u] = BITS_AS(lanes, quiet);
    }
}
#endif

INLINE void NAMED(copy)(const struct reduce_loop *loop, int which, size_t at) {
    elements copied[UNROLL_MAX];
    UNROLLED(u) LOAD(copied[u], (const ELEMENT *)loop->copies.from[which] + at + u * LANE_COUNT);
    STORE_AT(ELEMENT, loop->copies.to[which], copied);
}

/* This repeats cache_fetch of base/cache.h on purpose: calling that instead changes the machine code of
 * the loops. */
INLINE void NAMED(prefetch)(const struct reduce_loop *loop, const void *array, size_t at) {
    for (size_t line = 0; line < loop->unroll * sizeof(elements); line += CACHE_LINE)
        __builtin_prefetch((const char *)array + at * sizeof(ELEMENT) + REDUCE_PREFETCH_BYTES + line);
}

/* Prefetches for writing, but never past `end`, since that would take cache lines from a core that is
 * working there. */
INLINE void NAMED(claim)(const struct reduce_loop *loop, size_t at, size_t end) {
    size_t ahead = at * sizeof(ELEMENT) + CLAIM_AHEAD_BYTES, step = loop->unroll * sizeof(elements);
    if (ahead + step > end * sizeof(ELEMENT)) return;
    cache_claim((const char *)loop->first_claims[0] + ahead, step);
    if (loop->claim_count > 1) cache_claim((const char *)loop->first_claims[1] + ahead, step);
    for (int i = 2; i < loop->claim_count; i++) cache_claim((const char *)loop->claims[i] + ahead, step);
}

/* Each caller sets some fields of `loop` to constants, so inlining gives it a specialized loop. The
 * remaining branches go the same way for every vector, and unrolling amortizes them. */
INLINE size_t NAMED(run)(struct reduce_loop loop, size_t unroll, size_t at, size_t end) {
    loop.unroll = unroll;
#ifdef QUIET_NAN
    LANE reciprocal = loop.divisor > 1 ? 1 / (LANE)loop.divisor : 1;
#endif
    for (; end - at >= unroll * LANE_COUNT; at += unroll * LANE_COUNT) {
        if (VECTOR_BYTES && loop.claim_count) NAMED(claim)(&loop, at, end);
        lanes result[UNROLL_MAX];
        NAMED(eight)(&loop, 0, at, result);
#ifdef QUIET_NAN
        NAMED(finish)(&loop, reciprocal, result);
#endif
        NAMED(store)(&loop, at, result);
        if (!loop.with_copies) continue;
        NAMED(copy)(&loop, 0, at);
        NAMED(copy)(&loop, 1, at);

        NAMED(prefetch)(&loop, loop.first_inputs[0], at);
        NAMED(prefetch)(&loop, loop.first_inputs[1], at);
        NAMED(prefetch)(&loop, loop.copies.from[0], at);
    }
    return at;
}

INLINE size_t NAMED(run_sum)(struct reduce_loop loop, size_t first, size_t end) {
#if defined(QUIET_NAN) && VECTOR_BYTES
    first = NAMED(run)(loop, UNROLL_MAX, first, end);
#endif
    return NAMED(run)(loop, 1, first, end);
}

__attribute__((noinline)) static size_t NAMED(reduce_any)(const struct reduction *reduction, size_t first,
                                                          size_t end) {
    switch (reduction->op) {
    case GSYNC_MIN: return NAMED(run)(loop_for(reduction, GSYNC_MIN), 1, first, end);
    case GSYNC_MAX: return NAMED(run)(loop_for(reduction, GSYNC_MAX), 1, first, end);
#ifdef UNSIGNED
    default: return UNSIGNED(reduction, first, end);
#else
    case GSYNC_PROD: return NAMED(run)(loop_for(reduction, GSYNC_PROD), 1, first, end);
#ifndef QUIET_NAN
    case GSYNC_BAND: return NAMED(run)(loop_for(reduction, GSYNC_BAND), 1, first, end);
    case GSYNC_BOR: return NAMED(run)(loop_for(reduction, GSYNC_BOR), 1, first, end);
    case GSYNC_BXOR: return NAMED(run)(loop_for(reduction, GSYNC_BXOR), 1, first, end);
#endif
    default: return NAMED(run_sum)(loop_for(reduction, GSYNC_SUM), first, end);
#endif
    }
}

static size_t NAMED(reduce)(const struct reduction *reduction, size_t first, size_t end) {
#ifdef QUIET_NAN
    if (is_plain_pair(reduction)) return NAMED(run_sum)(loop_for_pair(reduction), first, end);
#endif
    return NAMED(reduce_any)(reduction, first, end);
}

#ifdef QUIET_NAN
static size_t NAMED(reduce_and_copy)(const struct reduction *reduction, const struct copy_pair *copies,
                                     size_t first, size_t end) {
    struct reduce_loop loop = loop_for_pair(reduction);
    loop.claim_count = 0;
    loop.with_copies = true;
    loop.copies = *copies;

    return NAMED(run_sum)(loop, first, end);
}
#endif

#undef lanes
#undef bits
#undef ELEMENT
#undef elements
#undef LANE_COUNT
#undef NAME
#undef LANE
#undef BITS
#undef QUIET_NAN
#undef HALF
#undef UNSIGNED
