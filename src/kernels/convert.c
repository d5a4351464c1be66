/* Conversions between the float types. Each goes through float32, but avoids double rounding by rounding
 * to odd on the way. */
#include <math.h>
#include <string.h>

#include "base/types.h"
#include "kernels/float_mode.h"
#include "kernels/reduce.h"

enum { CONVERT_TILE_COUNT = 1024 };

/* A reduction of one input only converts it. */
static void convert_half(gsync_dtype half, bool widen, const void *from, size_t count, void *to) {
    bool wide_input = !widen;
    struct reduction reduction = {.dtype = half,
                                  .wide_output = widen,
                                  .input_count = 1,
                                  .output_count = 1,
                                  .inputs = &from,
                                  .wide_inputs = &wide_input,
                                  .outputs = &to};
    kernel_reduce(&reduction, count);
}

/* Rounding to odd truncates, and sets the last bit if anything was lost. A later rounding to fewer bits
 * can then tell a true tie from a near one. */
static float round_to_odd(double value) {
    float rounded = (float)value;
    if (rounded == value || isnan(value)) return rounded;
    uint32_t bits;
    memcpy(&bits, &rounded, sizeof bits);
    bits = (bits - (fabsf(rounded) > fabs(value))) | 1;
    memcpy(&rounded, &bits, sizeof bits);
    return rounded;
}

static void to_floats(const void *from, gsync_dtype type, size_t count, float *to) {
    const double *doubles = from;
    if (dtype_is_half(type)) convert_half(type, true, from, count, to);
    else
        for (size_t i = 0; i < count; i++) to[i] = (float)doubles[i];
}

static void from_floats(const float *from, size_t count, void *to, gsync_dtype type) {
    double *doubles = to;
    if (dtype_is_half(type)) convert_half(type, false, from, count, to);
    else
        for (size_t i = 0; i < count; i++) doubles[i] = from[i];
}

static void convert_by_tiles(const char *from, gsync_dtype from_type, size_t count, char *to,
                             gsync_dtype to_type) {
    for (size_t first = 0; first < count; first += CONVERT_TILE_COUNT) {
        size_t length = min_size(CONVERT_TILE_COUNT, count - first);
        const void *source = from + first * dtype_size(from_type);
        float tile[CONVERT_TILE_COUNT];
        if (from_type == GSYNC_F64)
            for (size_t i = 0; i < length; i++) tile[i] = round_to_odd(((const double *)source)[i]);
        else to_floats(source, from_type, length, tile);
        from_floats(tile, length, to + first * dtype_size(to_type), to_type);
    }
}

void kernel_convert(const void *from, gsync_dtype from_type, size_t count, void *to, gsync_dtype to_type) {
    if (count == 0) return;
    float_mode callers = float_mode_enter();
    if (from_type == to_type) memcpy(to, from, count * dtype_size(to_type));
    else if (to_type == GSYNC_F32) to_floats(from, from_type, count, to);
    else if (from_type == GSYNC_F32) from_floats(from, count, to, to_type);
    else convert_by_tiles(from, from_type, count, to, to_type);
    float_mode_leave(callers);
}
