#include "reducer/backend/host_vector.h"

#include <gradsync/tensor.h>
#include <string.h>

#include "base/types.h"
#include "kernels/float_mode.h"
#include "kernels/reduce.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

/* BLOCK elements pass through the stack at a time, and a sum of squares keeps LANES partial sums. */
enum { BLOCK = 1024, LANES = 16 };

/* The processor's own prefetching stops at the end of each page. */
enum { PREFETCH_BYTES = 2048 };

union vector_block {
    float f32[BLOCK];
    double f64[BLOCK];
};

static char *element(struct vector vector, size_t index) {
    return (char *)memory_pointer(vector.memory) + (vector.first + index) * dtype_size(vector.dtype);
}

static void copy_run(char *to, ptrdiff_t to_step, const char *from, ptrdiff_t from_step, size_t count,
                     size_t size) {
#define COPY_EACH(bytes) \
    for (ptrdiff_t i = 0; i < (ptrdiff_t)count; i++) memcpy(to + i * to_step, from + i * from_step, bytes)
    if (to_step == from_step && to_step == (ptrdiff_t)size) memcpy(to, from, count * size);
    else if (size == 2) COPY_EACH(2);
    else if (size == 4) COPY_EACH(4);
    else COPY_EACH(8);
#undef COPY_EACH
}

/* Copies between `count` elements of a strided vector, from `index` on, and the array `packed`. */
static void walk(struct vector strided, size_t index, size_t count, char *packed, bool unpack) {
    ptrdiff_t size = (ptrdiff_t)dtype_size(strided.dtype), offset = 0;
    int last = strided.dimensions - 1;
    int64_t at[GSYNC_MAX_DIMENSIONS] = {0}, rest = (int64_t)(strided.first + index);
    for (int d = last; d >= 0; rest /= strided.shape[d--]) {
        at[d] = rest % strided.shape[d];
        offset += at[d] * strided.strides[d];
    }
    while (count) {
        size_t run = min_size(count, (size_t)(strided.shape[last] - at[last]));
        char *spread = (char *)memory_pointer(strided.memory) + offset * size;
        if (unpack) copy_run(spread, strided.strides[last] * size, packed, size, run, (size_t)size);
        else copy_run(packed, size, spread, strided.strides[last] * size, run, (size_t)size);
        packed += run * (size_t)size;
        count -= run;
        offset += (ptrdiff_t)run * strided.strides[last];
        at[last] += (int64_t)run;
        for (int d = last; d > 0 && at[d] == strided.shape[d]; d--) {
            offset += strided.strides[d - 1] - at[d] * strided.strides[d];
            at[d] = 0;
            at[d - 1]++;
        }
    }
}

/* Each case has a loop of its own, so that the compiler vectorizes it and omits the operations that it does
 * not need. */
#define DEFINE_APPLY(name, type)                                                                           \
    static void name(type *to, const type *old, const type *from, size_t count, struct vector_step step) { \
        type factor = (type)step.factor, divisor = (type)step.divisor;                                     \
        if (old && divisor == 1)                                                                           \
            for (size_t i = 0; i < count; i++) to[i] = old[i] + from[i] * factor;                          \
        else if (old)                                                                                      \
            for (size_t i = 0; i < count; i++) to[i] = old[i] + from[i] * factor / divisor;                \
        else if (divisor == 1)                                                                             \
            for (size_t i = 0; i < count; i++) to[i] = from[i] * factor;                                   \
        else                                                                                               \
            for (size_t i = 0; i < count; i++) to[i] = from[i] * factor / divisor;                         \
    }

DEFINE_APPLY(apply_f32, float)
DEFINE_APPLY(apply_f64, double)

/* Returns the elements as a contiguous array of type `work`: in place if they already are one, and otherwise
 * in `block`. */
static const void *load(struct vector from, size_t index, size_t count, gsync_dtype work,
                        union vector_block *block) {
    union vector_block packed;
    char *elements = !from.strides ? element(from, index) : (char *)(from.dtype == work ? block : &packed);
    if (from.strides) walk(from, index, count, elements, false);
    if (from.dtype == work) return elements;
    kernel_convert(elements, from.dtype, count, block, work);
    return block;
}

static void store(struct vector to, size_t index, size_t count, gsync_dtype work, union vector_block *block) {
    union vector_block packed;
    if (to.dtype != work)
        kernel_convert(block, work, count, to.strides ? (void *)&packed : element(to, index), to.dtype);
    if (to.strides) walk(to, index, count, (char *)(to.dtype == work ? block : &packed), true);
}

static void compute(struct vector to, struct vector from, size_t count, struct vector_step step) {
    gsync_dtype work = to.dtype == GSYNC_F64 || from.dtype == GSYNC_F64 ? GSYNC_F64 : GSYNC_F32;
    bool direct = !to.strides && to.dtype == work;
    for (size_t done = 0; done < count; done += BLOCK) {
        size_t part = min_size(BLOCK, count - done);
        union vector_block from_block, to_block;
        const void *operand = load(from, done, part, work, &from_block);
        const void *old = step.add ? load(to, done, part, work, &to_block) : NULL;
        void *result = direct ? (void *)element(to, done) : &to_block;
        if (work == GSYNC_F32) apply_f32(result, old, operand, part, step);
        else apply_f64(result, old, operand, part, step);
        if (!direct) store(to, done, part, work, &to_block);
    }
}

void host_move(struct vector to, struct vector from, size_t count, struct vector_step step) {
    if (count == 0) return;
    if (step.add || step.factor != 1 || step.divisor != 1 || to.dtype != from.dtype) {
        float_mode callers = float_mode_enter();
        compute(to, from, count, step);
        float_mode_leave(callers);
    } else if (to.strides) {
        walk(to, 0, count, element(from, 0), true);
    } else if (from.strides) {
        walk(from, 0, count, element(to, 0), false);
    } else {
        memmove(element(to, 0), element(from, 0), count * dtype_size(to.dtype));
    }
}

#if defined(__x86_64__)
/* Writes whole cache lines with non-temporal stores. A plain store would first read each line from memory. */
static void store_uncached(float *to, const float *from, size_t count, struct vector_step step) {
    float_mode callers = float_mode_enter();
    __m128 factor = _mm_set1_ps((float)step.factor), divisor = _mm_set1_ps((float)step.divisor);
    bool multiplies = step.factor != 1, divides = step.divisor != 1;
    for (const float *end = from + count; from < end;) {
        __builtin_prefetch((const char *)from + PREFETCH_BYTES);
        for (size_t i = 0; i < CACHE_LINE / sizeof(__m128); i++, from += 4, to += 4) {
            __m128 values = _mm_loadu_ps(from);
            if (multiplies) values = _mm_mul_ps(values, factor);
            _mm_stream_ps(to, divides ? _mm_div_ps(values, divisor) : values);
        }
    }
    _mm_sfence();
    float_mode_leave(callers);
}

void host_move_uncached(struct vector to, struct vector from, size_t count, struct vector_step step) {
    if (count < BLOCK || step.add || to.strides || from.strides || to.dtype != GSYNC_F32 ||
        from.dtype != GSYNC_F32) {
        host_move(to, from, count, step);
        return;
    }
    size_t head = -(uintptr_t)element(to, 0) % CACHE_LINE / sizeof(float);
    size_t tail = (count - head) % (CACHE_LINE / sizeof(float));
    host_move(to, from, head, step);
    store_uncached((float *)element(to, head), (const float *)element(from, head), count - head - tail, step);
    to.first += count - tail;
    from.first += count - tail;
    host_move(to, from, tail, step);
}
#else
/* Arm processors detect a run of stores themselves, and then skip the read. */
void host_move_uncached(struct vector to, struct vector from, size_t count, struct vector_step step) {
    host_move(to, from, count, step);
}
#endif

/* A fixed number of partial sums lets the loop vectorise, and gives the same bits on every CPU. */
#define DEFINE_SQUARES(name, type)                                                             \
    static double name(const type *values, size_t count) {                                     \
        double lanes[LANES] = {0}, sum = 0;                                                    \
        for (; count >= LANES; count -= LANES, values += LANES) {                              \
            __builtin_prefetch((const char *)values + PREFETCH_BYTES);                         \
            for (int i = 0; i < LANES; i++) lanes[i] += (double)values[i] * (double)values[i]; \
        }                                                                                      \
        for (size_t i = 0; i < count; i++) lanes[i] += (double)values[i] * (double)values[i];  \
        for (int i = 0; i < LANES; i++) sum += lanes[i];                                       \
        return sum;                                                                            \
    }

DEFINE_SQUARES(squares_f32, float)
DEFINE_SQUARES(squares_f64, double)

double host_sum_squares(struct vector from, size_t count) {
    const void *values = element(from, 0);
    float_mode callers = float_mode_enter();
    double sum = from.dtype == GSYNC_F32 ? squares_f32(values, count) : squares_f64(values, count);
    float_mode_leave(callers);
    return sum;
}

/* Inf and NaN have every exponent bit set, so adding one to their exponent carries into the sign bit. */
#define DEFINE_FINITE(name, type)                                       \
    static bool name(const char *values, size_t count, type exponent) { \
        type carries = 0, lowest = exponent & (type)-exponent, bits;    \
        for (size_t i = 0; i < count; i++) {                            \
            memcpy(&bits, values + i * sizeof bits, sizeof bits);       \
            carries |= (type)((bits & exponent) + lowest);              \
        }                                                               \
        return !(carries >> (8 * sizeof bits - 1));                     \
    }

DEFINE_FINITE(finite_16, uint16_t)
DEFINE_FINITE(finite_32, uint32_t)
DEFINE_FINITE(finite_64, uint64_t)

bool host_is_finite(struct vector from, size_t count) {
    if (count == 0) return true;
    if (from.dtype == GSYNC_F64) return finite_64(element(from, 0), count, UINT64_C(0x7ff) << 52);
    if (from.dtype == GSYNC_F32) return finite_32(element(from, 0), count, UINT32_C(0xff) << 23);
    return finite_16(element(from, 0), count, from.dtype == GSYNC_F16 ? 0x1f << 10 : 0xff << 7);
}
