/* The sparse all-reduce of top-k, after Ok-Topk (Li and Hoefler, 2022). A rank sends about 2k elements
 * however many ranks there are, where an all-gather of the selections would send (N - 1) k.
 *
 *  1. Each rank selects the k largest elements of a chunk, and sends each to the rank that owns its index.
 *  2. Each owner sums what it receives, and all-gathers the largest k / N or so of the sums.
 *
 * Ok-Topk gives each owner a range of indices, and moves the boundaries because large gradients cluster. We
 * hash indices to owners instead. That balances the owners without communication, and lets a message have a
 * fixed size: an owner's expected share plus three standard deviations, but at most a quarter more. What does
 * not fit returns to the residual. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"
#include "compress/device/pipeline.h"
#include "group/group.h"
#include "kernels/topk.h"

enum { TILE_COUNT = 4096 };

/* A sparse vector in coordinate form. Its indices count from the start of the chunk. */
struct sparse_vector {
    size_t count;
    int32_t *indices;
    float *values;
};

/* A message is this header, then `capacity` indices, then as many values. */
struct sparse_header {
    uint32_t count;
};

struct sparse_scratch {
    size_t capacity;               /* of a message */
    struct sparse_vector lists[2]; /* each has room for a message of every rank */
    size_t *starts;                /* of each rank's run in a list, and the end of the last */
    void *topk_scratch;
};

/* Fibonacci hashing: the multiplier is 2^32 divided by the golden ratio. select.kernel does the same. */
static int owner_of(int32_t index, int ranks) {
    uint32_t scattered = (uint32_t)index * UINT32_C(0x9e3779b1);
    return (int)((uint64_t)scattered * (uint32_t)ranks >> 32);
}

size_t sparse_message_capacity(const struct compressed_sync *sync, size_t count) {
    size_t share = divide_up(compression_k(sync->parameter, count), sync->ranks);
    return sync->ranks == 1 ? share : share + min_size((size_t)(3 * sqrt((double)share)), share / 4);
}

static size_t message_bytes(const struct compressed_sync *sync, size_t count) {
    return sizeof(struct sparse_header) +
           sparse_message_capacity(sync, count) * (sizeof(int32_t) + sizeof(float));
}

static size_t scratch_bytes(const struct compressed_sync *sync, size_t count) {
    size_t list_capacity = sync->ranks * sparse_message_capacity(sync, count);
    return (sync->ranks + 1) * sizeof(size_t) + 2 * list_capacity * (sizeof(int32_t) + sizeof(float)) +
           topk_scratch_bytes(max_size(count, list_capacity), list_capacity);
}

static struct sparse_scratch scratch_of(const struct compression_chunk *chunk) {
    const struct compressed_sync *sync = chunk->sync;
    struct sparse_scratch scratch = {.capacity = sparse_message_capacity(sync, chunk->count),
                                     .starts = sync->scratch};
    size_t list_capacity = sync->ranks * scratch.capacity;
    void *next = scratch.starts + sync->ranks + 1;
    for (int i = 0; i < 2; i++) {
        scratch.lists[i].indices = next;
        scratch.lists[i].values = (float *)(scratch.lists[i].indices + list_capacity);
        next = scratch.lists[i].values + list_capacity;
    }
    scratch.topk_scratch = next;
    return scratch;
}

static struct sparse_vector sparse_in(char *message, size_t capacity) {
    int32_t *indices = (int32_t *)(message + sizeof(struct sparse_header));
    return (struct sparse_vector){((struct sparse_header *)message)->count, indices,
                                  (float *)(indices + capacity)};
}

static struct sparse_vector run_of(const struct sparse_vector *list, size_t first, size_t end) {
    return (struct sparse_vector){end - first, list->indices + first, list->values + first};
}

static void append(struct sparse_vector *list, const struct sparse_vector *more) {
    memcpy(list->indices + list->count, more->indices, more->count * sizeof *more->indices);
    memcpy(list->values + list->count, more->values, more->count * sizeof *more->values);
    list->count += more->count;
}

/* Adds to the new residual, saturating at the largest finite float. */
static void keep(const struct compression_chunk *chunk, int32_t index, float error) {
    float *residual = operand_residual_at(chunk->sync->operand, chunk->first + index),
          sum = *residual + error;
    *residual = fabsf(sum) > FLT_MAX ? copysignf(FLT_MAX, sum) : sum;
}

/* Moves the largest entries of `run` into `message`, and the rest into the residual. */
static void fill_message(const struct compression_chunk *chunk, const struct sparse_scratch *scratch,
                         struct sparse_vector run, char *message) {
    memset(message, 0, chunk->message_bytes);
    struct sparse_vector sent = sparse_in(message, scratch->capacity);
    ((struct sparse_header *)message)->count = (uint32_t)min_size(run.count, scratch->capacity);
    if (run.count <= scratch->capacity) {
        append(&sent, &run);
        return;
    }
    kernel_topk(run.values, run.count, GSYNC_F32, scratch->capacity, scratch->topk_scratch, sent.values,
                sent.indices);
    for (size_t i = 0; i < scratch->capacity; i++) {
        int32_t *index = &run.indices[sent.indices[i]];
        sent.indices[i] = *index;
        *index = -1;
    }
    /* The rest is gathered first, without a branch, so that its cache misses in the residual overlap. */
    size_t left = 0;
    for (size_t i = 0; i < run.count; i++) {
        run.indices[left] = run.indices[i];
        run.values[left] = run.values[i];
        left += run.indices[left] >= 0;
    }
    for (size_t i = 0; i < left; i++) keep(chunk, run.indices[i], run.values[i]);
}

/* A counting sort, which keeps each owner's run ascending. */
static void sort_by_owner(const struct sparse_vector *from, int ranks, const struct sparse_vector *to,
                          size_t *starts) {
    memset(starts, 0, (ranks + 1) * sizeof *starts);
    for (size_t i = 0; i < from->count; i++) starts[owner_of(from->indices[i], ranks)]++;
    for (int rank = 1; rank <= ranks; rank++) starts[rank] += starts[rank - 1];
    for (size_t i = from->count; i-- > 0;) {
        size_t position = --starts[owner_of(from->indices[i], ranks)];
        to->indices[position] = from->indices[i];
        to->values[position] = from->values[i];
    }
}

/* Writes the corrected gradient, and zeroes the result. That is usually the gradient, so each tile is zeroed
 * while it is still in the cache. */
static void correct_and_clear(const struct compression_chunk *chunk, float *sum) {
    const struct compression_operand *operand = chunk->sync->operand;
    for (size_t at = 0; at < chunk->count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, chunk->count - at);
        operand_correct(operand, chunk->first + at, length, sum + at);
        memset(operand_result_at(operand, chunk->first + at), 0, length * dtype_size(operand->dtype));
    }
}

static void compress(const struct compression_chunk *chunk) {
    const struct compressed_sync *sync = chunk->sync;
    struct sparse_scratch scratch = scratch_of(chunk);
    struct sparse_vector *selected = &scratch.lists[0], *sorted = &scratch.lists[1];
    selected->count = compression_k(sync->parameter, chunk->count);
    float *sum = operand_residual_at(sync->operand, chunk->first);
    correct_and_clear(chunk, sum);
    kernel_topk(sum, chunk->count, GSYNC_F32, selected->count, scratch.topk_scratch, selected->values,
                selected->indices);
    for (size_t i = 0; i < selected->count; i++) sum[selected->indices[i]] = 0;
    sort_by_owner(selected, sync->ranks, sorted, scratch.starts);
    for (int owner = 0; owner < sync->ranks; owner++) {
        struct sparse_vector run = run_of(sorted, scratch.starts[owner], scratch.starts[owner + 1]);
        fill_message(chunk, &scratch, run, message_of(chunk, chunk->messages, owner));
    }
}

static gsync_status check_sparse(const struct compression_chunk *chunk, const struct sparse_vector *sparse,
                                 size_t capacity, int sender, int owner) {
    const struct compressed_sync *sync = chunk->sync;
    char who[RANK_TEXT_MAX];
    const struct health *health = group_health(sync->group);
    if (sparse->count > capacity)
        return FAIL_RANK(GSYNC_ERR_CORRUPT, sender,
                         "compressed sync: %s sent %zu entries, where at most %zu fit",
                         health_describe(health, sender, who), sparse->count, capacity);
    for (size_t i = 0; i < sparse->count; i++) {
        int32_t index = sparse->indices[i];
        if (index < 0 || (size_t)index >= chunk->count)
            return FAIL_RANK(GSYNC_ERR_CORRUPT, sender,
                             "compressed sync: %s sent index %" PRId32 ", out of range for %zu elements",
                             health_describe(health, sender, who), index, chunk->count);
        if ((i > 0 && index <= sparse->indices[i - 1]) || owner_of(index, sync->ranks) != owner)
            return FAIL_RANK(GSYNC_ERR_CORRUPT, sender,
                             "compressed sync: %s sent index %" PRId32 " out of its place",
                             health_describe(health, sender, who), index);
    }
    return GSYNC_OK;
}

/* Validates the messages in `buffer`, and concatenates them in the first list, as one run for each sender. */
static gsync_status unpack(const struct compression_chunk *chunk, char *buffer,
                           struct sparse_scratch *scratch) {
    const struct compressed_sync *sync = chunk->sync;
    for (int sender = 0; sender < sync->ranks; sender++) {
        struct sparse_vector sparse = sparse_in(message_of(chunk, buffer, sender), scratch->capacity);
        TRY(check_sparse(chunk, &sparse, scratch->capacity, sender,
                         buffer == chunk->received ? sync->rank : sender));
        scratch->starts[sender] = scratch->lists[0].count;
        append(&scratch->lists[0], &sparse);
    }
    scratch->starts[sync->ranks] = scratch->lists[0].count;
    return GSYNC_OK;
}

/* Merges two ascending runs, adding values of equal index. The processor cannot predict which run comes next,
 * so the loop does not branch on that. */
static void append_sum(struct sparse_vector *list, struct sparse_vector a, struct sparse_vector b) {
    struct sparse_vector sum = *list;
    size_t i = 0, j = 0;
    while (i < a.count && j < b.count) {
        bool from_a = a.indices[i] <= b.indices[j], from_b = b.indices[j] <= a.indices[i];
        const float choices[] = {0, a.values[i], b.values[j], a.values[i] + b.values[j]};
        sum.indices[sum.count] = from_a ? a.indices[i] : b.indices[j];
        sum.values[sum.count++] = choices[from_a + 2 * from_b];
        i += from_a, j += from_b;
    }
    struct sparse_vector rest = i < a.count ? run_of(&a, i, a.count) : run_of(&b, j, b.count);
    append(&sum, &rest);
    *list = sum;
}

/* Sums the runs of the first list pairwise, until one is left. */
static struct sparse_vector sum_runs(const struct sparse_scratch *scratch, int runs) {
    struct sparse_vector from = scratch->lists[0], to = scratch->lists[1];
    size_t *starts = scratch->starts;
    for (; runs > 1; runs = (runs + 1) / 2) {
        to.count = 0;
        for (int run = 0; run < runs; run += 2) {
            size_t first = starts[run], middle = starts[run + 1],
                   end = run + 1 < runs ? starts[run + 2] : middle;
            starts[run / 2] = to.count;
            append_sum(&to, run_of(&from, first, middle), run_of(&from, middle, end));
        }
        starts[(runs + 1) / 2] = to.count;
        struct sparse_vector spent = from;
        from = to;
        to = spent;
    }
    return from;
}

/* A residual accumulates about 1 / ratio gradients, which may exceed the range of float16. Reporting an
 * overflow would discard the step and restore the same residual, so every later step would overflow too.
 * Instead the sum is clamped, and the excess stays in the residual. */
static void defer_f16_excess(const struct compression_chunk *chunk, struct sparse_vector *sums) {
    const float limit = F16_LARGEST * (float)chunk->sync->divisor;
    for (size_t i = 0; i < sums->count; i++) {
        float sum = sums->values[i];
        if (!isfinite(sum) || fabsf(sum) <= limit) continue;
        sums->values[i] = copysignf(limit, sum);
        keep(chunk, sums->indices[i], sum - sums->values[i]);
    }
}

static gsync_status reduce(const struct compression_chunk *chunk) {
    const struct compressed_sync *sync = chunk->sync;
    struct sparse_scratch scratch = scratch_of(chunk);
    TRY(unpack(chunk, chunk->received, &scratch));
    char *message = message_of(chunk, chunk->messages, sync->rank);
    fill_message(chunk, &scratch, sum_runs(&scratch, sync->ranks), message);
    struct sparse_vector result = sparse_in(message, scratch.capacity);
    if (sync->operand->dtype == GSYNC_F16) defer_f16_excess(chunk, &result);
    divide_floats(result.values, result.count, sync->divisor);
    return GSYNC_OK;
}

/* Writes `result`, whose indices are distinct but in no order, among the zeros that compress has left. */
static void scatter(const struct compression_chunk *chunk, const struct sparse_vector *result) {
    const struct compression_operand *operand = chunk->sync->operand;
    size_t size = dtype_size(operand->dtype);
    char *dense = operand_result_at(operand, chunk->first);
    for (size_t at = 0; at < result->count; at += TILE_COUNT) {
        size_t length = min_size(TILE_COUNT, result->count - at);
        double tile[TILE_COUNT];
        kernel_convert(result->values + at, GSYNC_F32, length, tile, operand->dtype);
        for (size_t i = 0; i < length; i++) {
            char *to = dense + result->indices[at + i] * size, *from = (char *)tile + i * size;
            if (size == sizeof(float)) memcpy(to, from, sizeof(float));
            else memcpy(to, from, size);
        }
    }
}

static gsync_status decompress(const struct compression_chunk *chunk, float *largest) {
    struct sparse_scratch scratch = scratch_of(chunk);
    TRY(unpack(chunk, chunk->messages, &scratch));
    const struct sparse_vector *result = &scratch.lists[0];
    *largest = 0;
    for (size_t i = 0; i < result->count; i++) raise_largest(largest, fabsf(result->values[i]));
    scatter(chunk, result);
    return GSYNC_OK;
}

const struct compression_protocol SPARSE_PROTOCOL = {
    .chunk_count = 1 << 20,
    .shard_count = 1 << 16,
    .alignment = BLOCK_COUNT,
    .message_bytes = message_bytes,
    .scratch_bytes = scratch_bytes,
    .compress = compress,
    .reduce = reduce,
    .decompress = decompress,
    .device = &SPARSE_DEVICE_STAGES,
};
