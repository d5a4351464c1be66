/* Exact top-k by magnitude, with a sampled threshold (as in Floyd-Rivest selection) and a radix select.
 * 1. A sample gives a bound that slightly more than k elements should reach.
 * 2. One vectorized pass collects the elements that reach it. If the list of candidates fills up, it is
 *    cut to its best k and the bound rises above the worst of those. A cut frees room in proportion to its
 *    cost.
 * 3. A radix select picks the best k candidates.
 *
 * If fewer than k elements reach the bound, the sample was misleading, and a second pass starts from a
 * bound of zero. So the usual input is read once, any input takes O(n) time, and the scratch is O(k).
 *
 * Elements are compared as integers, because floats without their sign bits are ordered as their bits are. */
#include "kernels/topk.h"

#include <math.h>
#include <string.h>

#include "kernels/isa.h"

enum {
    TILE_MARKS = 16,
    TOPK_TILE_COUNT = TILE_MARKS * MARK_COUNT,
    SPARE_CANDIDATES_MIN = 8192, /* beyond k; it also holds the sample */
    SAMPLE_MAX = 32768,
    SAMPLE_SPACING = 128,
    SAMPLE_MIN = 32,
    RADIX_BITS = 11,
    FEW_KEYS = 256,
};

struct topk_key_format {
    uint64_t magnitude_mask;
    uint64_t nan; /* the key of every NaN: one above that of infinity */
};

/* The candidates are in ascending order of index. */
struct topk_candidates {
    struct topk_key_format format;
    size_t count, limit; /* beyond the limit there is room for one more tile */
    uint64_t *bits;
    int32_t *indices;
};

/* The k-th largest key, and how many of the k largest equal it. */
struct topk_threshold {
    uint64_t key;
    size_t ties;
};

static const struct topk_key_format KEY_FORMATS[] = {
    [GSYNC_F32] = {INT32_MAX, 0x7f800001},
    [GSYNC_F64] = {INT64_MAX, UINT64_C(0x7ff0000000000001)},
    [GSYNC_F16] = {INT16_MAX, 0x7c01},
    [GSYNC_BF16] = {INT16_MAX, 0x7f81},
};

static inline uint64_t key_of(struct topk_key_format format, uint64_t bits) {
    uint64_t magnitude = bits & format.magnitude_mask;
    return magnitude < format.nan ? magnitude : format.nan;
}

/* `size` is a constant wherever speed matters. Both supported architectures are little-endian. */
static inline uint64_t bits_at(const void *values, size_t size, size_t index) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)values + index * size, size);
    return bits;
}

/* Finds the k-th largest key. Each pass builds a histogram of the range that holds it, and narrows that
 * range by RADIX_BITS. Once few keys are left in it, they are copied out, and later passes read only those.
 */
__attribute__((noinline)) static struct topk_threshold radix_select(const struct topk_candidates *list,
                                                                    size_t k) {
    struct topk_key_format format = list->format;
    uint64_t low = UINT64_MAX, high = 0;
    for (size_t i = 0; i < list->count; i++) {
        uint64_t key = key_of(format, list->bits[i]);
        low = key < low ? key : low;
        high = key > high ? key : high;
    }
    uint64_t few[FEW_KEYS + 1];
    const uint64_t *bits = list->bits;
    size_t count = list->count;
    for (uint64_t span = high - low; span > 0;) {
        int span_bits = 64 - __builtin_clzll(span),
            shift = span_bits > RADIX_BITS ? span_bits - RADIX_BITS : 0;
        uint32_t bins[1 << RADIX_BITS];
        size_t bin = span >> shift;
        memset(bins, 0, (bin + 1) * sizeof *bins);
        for (size_t i = 0; i < count; i++) {
            uint64_t above_low = key_of(format, bits[i]) - low;
            if (above_low <= span) bins[above_low >> shift]++;
        }
        for (; bin > 0 && bins[bin] < k; bin--) k -= bins[bin];
        low += (uint64_t)bin << shift;
        span = (UINT64_C(1) << shift) - 1;
        if (span == 0 || bins[bin] > FEW_KEYS || bits == few) continue;
        size_t left = 0;
        for (size_t i = 0; i < count && left <= FEW_KEYS; i++)
            if (key_of(format, bits[i]) - low <= span) few[left++] = bits[i];
        bits = few, count = left;
    }
    return (struct topk_threshold){low, k};
}

/* Cuts the list to its best k, and returns the least key among them. */
__attribute__((noinline)) static uint64_t keep_best(struct topk_candidates *list, size_t k) {
    struct topk_threshold threshold = radix_select(list, k);
    struct topk_candidates all = *list;
    size_t kept = 0;
    for (size_t i = 0; i < all.count; i++) {
        uint64_t key = key_of(all.format, all.bits[i]);
        bool tie = (key == threshold.key) & (threshold.ties > 0);
        threshold.ties -= tie;
        all.bits[kept] = all.bits[i];
        all.indices[kept] = all.indices[i];
        kept += (key > threshold.key) | tie;
    }
    list->count = kept;
    return threshold.key;
}

/* Estimates the bound from a stratified sample, with one element from a pseudo-random place in each
 * stretch so that no period of the data lines up with it. The bound is 3.5 standard deviations below the
 * expected k-th largest, in rank, so a second pass is rare. */
static inline uint64_t estimate_bound(struct topk_candidates list, const void *values, size_t count,
                                      size_t size, size_t k) {
    list.count = min_size(min_size(count / SAMPLE_SPACING, SAMPLE_MAX), list.limit);
    if (list.count < SAMPLE_MIN) return 0;
    double expected = (double)k * (double)list.count / (double)count;
    size_t rank = (size_t)(expected + 3.5 * sqrt(expected)) + 3, stretch = count / list.count;
    if (rank >= list.count) return 0;
    uint64_t random = 1;
    for (size_t i = 0; i < list.count; i++) {
        random = random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
        list.bits[i] = bits_at(values, size, i * stretch + ((random >> 32) * stretch >> 32));
    }
    return radix_select(&list, rank).key;
}

/* Lists at least those elements of a tile that reach `bound`. A double is two words, and is judged by its
 * upper one. */
static inline size_t list_likely(const void *tile, size_t count, size_t size, uint64_t bound,
                                 uint16_t *places) {
    size_t words_each = size == sizeof(double) ? 2 : 1, mark_count = count * words_each / MARK_COUNT;
    uint64_t marks[2 * TILE_MARKS];
    isa_current()->mark(tile, size == sizeof(uint16_t), mark_count,
                        (uint32_t)(words_each == 2 ? bound >> 32 : bound), marks);
    if (words_each == 2)
        for (size_t m = 0; m < mark_count; m++) marks[m] &= UINT64_C(0xaaaaaaaaaaaaaaaa);
    size_t listed = list_marked(marks, mark_count, places);
    for (size_t i = 0; i < listed; i++) places[i] = (uint16_t)(places[i] / words_each);
    for (size_t i = mark_count * MARK_COUNT / words_each; i < count; i++) places[listed++] = (uint16_t)i;
    return listed;
}

static inline void collect(struct topk_candidates *list, const char *values, size_t count, size_t size,
                           size_t k, uint64_t bound) {
    list->count = 0;
    for (size_t first = 0; first < count && bound <= list->format.nan; first += TOPK_TILE_COUNT) {
        uint16_t places[TOPK_TILE_COUNT + 1];
        size_t listed =
            list_likely(values + first * size, min_size(TOPK_TILE_COUNT, count - first), size, bound, places);
        struct topk_candidates grown = *list;
        for (size_t i = 0; i < listed; i++) {
            uint64_t bits = bits_at(values, size, first + places[i]);
            grown.bits[grown.count] = bits;
            grown.indices[grown.count] = (int32_t)(first + places[i]);
            grown.count += key_of(grown.format, bits) >= bound;
        }
        list->count = grown.count;
        /* Ties go to the lower index, so a later element must exceed the worst of the best k. */
        if (list->count > list->limit) bound = keep_best(list, k) + 1;
    }
}

static inline void select_sized(struct topk_candidates *list, const void *values, size_t count, size_t size,
                                size_t k, char *out) {
    collect(list, values, count, size, k, estimate_bound(*list, values, count, size, k));
    if (list->count < k) collect(list, values, count, size, k, 0);
    if (list->count > k) keep_best(list, k);
    for (size_t i = 0; i < k; i++) memcpy(out + i * size, &list->bits[i], size);
}

static size_t candidate_room(size_t count, size_t k) {
    return min_size(count, 2 * k + SPARE_CANDIDATES_MIN) + TOPK_TILE_COUNT;
}

size_t topk_scratch_bytes(size_t count, size_t k) {
    return candidate_room(count, k) * (sizeof(uint64_t) + sizeof(int32_t));
}

/* This is flattened, so that the compiler specializes the loops for each element size. */
__attribute__((flatten)) void kernel_topk(const void *values, size_t count, gsync_dtype dtype, size_t k,
                                          void *scratch, void *out_values, int32_t *out_indices) {
    if (k == 0) return;
    size_t room = candidate_room(count, k);
    struct topk_candidates list = {
        .format = KEY_FORMATS[dtype], .limit = room - TOPK_TILE_COUNT, .bits = scratch};
    list.indices = (int32_t *)(list.bits + room);
    switch (dtype) {
    case GSYNC_F32: select_sized(&list, values, count, sizeof(float), k, out_values); break;
    case GSYNC_F64: select_sized(&list, values, count, sizeof(double), k, out_values); break;
    default: select_sized(&list, values, count, sizeof(uint16_t), k, out_values); break;
    }
    memcpy(out_indices, list.indices, k * sizeof *out_indices);
}
