/* The protocol of top-k, in which a rank sends about 2k entries however many ranks there are (as in Ok-Topk).
 *
 * Each rank selects the k largest of a chunk and sends each to the owner of its index. An owner sums what it
 * gets and passes the largest k / ranks on to all. Large gradients cluster, so owners take scattered indices
 * rather than ranges. That balances them without negotiating boundaries, and lets messages have a fixed size:
 * an owner's share and three standard deviations. Whatever does not fit goes back into the residual. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"
#include "compress/compression.h"
#include "compress/protocol.h"
#include "group/group.h"
#include "kernels/topk.h"

/* Followed by `capacity` indices and then as many values. */
struct header {
    uint32_t count;
};

struct workspace {
    size_t capacity;         /* of a message */
    struct entries lists[2]; /* each has room for a message of every rank */
    size_t *starts;          /* of each rank's run in a list, and the end of the last */
    void *topk_scratch;
};

static int owner_of(int32_t index, int ranks) {
    uint32_t scattered = (uint32_t)index * UINT32_C(0x9e3779b1); /* 2^32 over the golden ratio */
    return (int)((uint64_t)scattered * (uint32_t)ranks >> 32);
}

static size_t message_capacity(const struct sync *sync, size_t count) {
    size_t share = divide_up(compression_k(sync->ratio, count), sync->ranks);
    return sync->ranks == 1 ? share : share + min_size((size_t)(3 * sqrt((double)share)), share / 4);
}

static size_t message_bytes(const struct sync *sync, size_t count) {
    return sizeof(struct header) + message_capacity(sync, count) * (sizeof(int32_t) + sizeof(float));
}

static size_t scratch_bytes(const struct sync *sync, size_t count) {
    size_t room = sync->ranks * message_capacity(sync, count);
    return (sync->ranks + 1) * sizeof(size_t) + 2 * room * (sizeof(int32_t) + sizeof(float)) +
           topk_scratch_bytes(max_size(count, room), room);
}

static struct workspace workspace_of(const struct sync *sync, const struct chunk *chunk) {
    struct workspace space = {.capacity = message_capacity(sync, chunk->count), .starts = sync->scratch};
    size_t room = sync->ranks * space.capacity;
    void *next = space.starts + sync->ranks + 1;
    for (int i = 0; i < 2; i++) {
        space.lists[i].indices = next;
        space.lists[i].values = (float *)(space.lists[i].indices + room);
        next = space.lists[i].values + room;
    }
    space.topk_scratch = next;
    return space;
}

static struct entries entries_in(char *message, size_t capacity) {
    int32_t *indices = (int32_t *)(message + sizeof(struct header));
    return (struct entries){((struct header *)message)->count, indices, (float *)(indices + capacity)};
}

static struct entries run_of(const struct entries *list, size_t first, size_t end) {
    return (struct entries){end - first, list->indices + first, list->values + first};
}

static void append(struct entries *list, const struct entries *more) {
    memcpy(list->indices + list->count, more->indices, more->count * sizeof *more->indices);
    memcpy(list->values + list->count, more->values, more->count * sizeof *more->values);
    list->count += more->count;
}

/* Moves the largest entries of `run` into `message`, and the rest into the residual. */
static gsync_status fill_message(const struct sync *sync, const struct chunk *chunk,
                                 const struct workspace *space, struct entries run, char *message) {
    memset(message, 0, chunk->message_bytes);
    struct entries sent = entries_in(message, space->capacity);
    ((struct header *)message)->count = (uint32_t)min_size(run.count, space->capacity);
    if (run.count <= space->capacity) {
        append(&sent, &run);
        return GSYNC_OK;
    }
    kernel_topk(run.values, run.count, GSYNC_F32, space->capacity, space->topk_scratch, sent.values,
                sent.indices);
    size_t left = 0, from = 0;
    for (size_t i = 0; i <= space->capacity; i++, from++) {
        size_t place = i < space->capacity ? (size_t)sent.indices[i] : run.count;
        for (; from < place; from++, left++) {
            run.indices[left] = run.indices[from];
            run.values[left] = run.values[from];
        }
        if (i < space->capacity) sent.indices[i] = run.indices[place];
    }
    run.count = left;
    return sync->source->calls->keep_sparse(sync->source, chunk->first, &run);
}

/* A counting sort, which keeps each owner's run ascending. */
static void sort_by_owner(const struct entries *from, int ranks, const struct entries *to, size_t *starts) {
    memset(starts, 0, (ranks + 1) * sizeof *starts);
    for (size_t i = 0; i < from->count; i++) starts[owner_of(from->indices[i], ranks)]++;
    for (int rank = 1; rank <= ranks; rank++) starts[rank] += starts[rank - 1];
    for (size_t i = from->count; i-- > 0;) {
        size_t place = --starts[owner_of(from->indices[i], ranks)];
        to->indices[place] = from->indices[i];
        to->values[place] = from->values[i];
    }
}

static gsync_status send(const struct sync *sync, const struct chunk *chunk) {
    struct workspace space = workspace_of(sync, chunk);
    struct entries *selected = &space.lists[0], *sorted = &space.lists[1];
    selected->count = compression_k(sync->ratio, chunk->count);
    TRY(sync->source->calls->select(sync->source, chunk->first, chunk->count, space.topk_scratch, selected));
    sort_by_owner(selected, sync->ranks, sorted, space.starts);
    for (int owner = 0; owner < sync->ranks; owner++) {
        struct entries run = run_of(sorted, space.starts[owner], space.starts[owner + 1]);
        TRY(fill_message(sync, chunk, &space, run, message_of(chunk, chunk->messages, owner)));
    }
    return GSYNC_OK;
}

static gsync_status check_entries(const struct sync *sync, const struct chunk *chunk,
                                  const struct entries *entries, size_t capacity, int sender, int owner) {
    char who[RANK_TEXT_MAX];
    const struct health *health = group_health(sync->group);
    if (entries->count > capacity)
        return FAIL_RANK(GSYNC_ERR_CORRUPT, sender,
                         "compressed sync: %s sent %zu entries, where at most %zu fit",
                         health_describe(health, sender, who), entries->count, capacity);
    for (size_t i = 0; i < entries->count; i++) {
        int32_t index = entries->indices[i];
        if (index < 0 || (size_t)index >= chunk->count)
            return FAIL_RANK(GSYNC_ERR_CORRUPT, sender,
                             "compressed sync: %s sent index %" PRId32 ", out of range for %zu elements",
                             health_describe(health, sender, who), index, chunk->count);
        if ((i > 0 && index <= entries->indices[i - 1]) || owner_of(index, sync->ranks) != owner)
            return FAIL_RANK(GSYNC_ERR_CORRUPT, sender,
                             "compressed sync: %s sent index %" PRId32 " out of its place",
                             health_describe(health, sender, who), index);
    }
    return GSYNC_OK;
}

/* Checks the messages in `buffer` and joins them, as runs, in the first list. */
static gsync_status unpack(const struct sync *sync, const struct chunk *chunk, char *buffer,
                           struct workspace *space) {
    for (int sender = 0; sender < sync->ranks; sender++) {
        struct entries entries = entries_in(message_of(chunk, buffer, sender), space->capacity);
        TRY(check_entries(sync, chunk, &entries, space->capacity, sender,
                          buffer == chunk->received ? sync->rank : sender));
        space->starts[sender] = space->lists[0].count;
        append(&space->lists[0], &entries);
    }
    space->starts[sync->ranks] = space->lists[0].count;
    return GSYNC_OK;
}

/* Which run comes next cannot be predicted, so the loop has no branch on it. */
static void append_sum(struct entries *list, struct entries a, struct entries b) {
    struct entries sum = *list;
    size_t i = 0, j = 0;
    while (i < a.count && j < b.count) {
        bool from_a = a.indices[i] <= b.indices[j], from_b = b.indices[j] <= a.indices[i];
        const float choices[] = {0, a.values[i], b.values[j], a.values[i] + b.values[j]};
        sum.indices[sum.count] = from_a ? a.indices[i] : b.indices[j];
        sum.values[sum.count++] = choices[from_a + 2 * from_b];
        i += from_a, j += from_b;
    }
    struct entries rest = i < a.count ? run_of(&a, i, a.count) : run_of(&b, j, b.count);
    append(&sum, &rest);
    *list = sum;
}

/* Sums the runs of the first list pairwise, until one is left. */
static struct entries sum_runs(const struct workspace *space, int runs) {
    struct entries from = space->lists[0], to = space->lists[1];
    size_t *starts = space->starts;
    for (; runs > 1; runs = (runs + 1) / 2) {
        to.count = 0;
        for (int run = 0; run < runs; run += 2) {
            size_t first = starts[run], middle = starts[run + 1],
                   end = run + 1 < runs ? starts[run + 2] : middle;
            starts[run / 2] = to.count;
            append_sum(&to, run_of(&from, first, middle), run_of(&from, middle, end));
        }
        starts[(runs + 1) / 2] = to.count;
        struct entries spent = from;
        from = to;
        to = spent;
    }
    return from;
}

/* A residual gathers about 1 / ratio gradients, which float16 may not hold. Calling that an overflow would
 * restore the same residual, and so again at every step. Instead the excess waits for a later one. */
static gsync_status defer_f16_excess(const struct sync *sync, const struct chunk *chunk, struct entries *sums,
                                     struct entries excess) {
    const float limit = 65504.0F * (float)sync->divisor;
    excess.count = 0;
    for (size_t i = 0; i < sums->count; i++) {
        float sum = sums->values[i];
        if (!isfinite(sum) || fabsf(sum) <= limit) continue;
        sums->values[i] = copysignf(limit, sum);
        excess.indices[excess.count] = sums->indices[i];
        excess.values[excess.count++] = sum - sums->values[i];
    }
    return excess.count ? sync->source->calls->keep_sparse(sync->source, chunk->first, &excess) : GSYNC_OK;
}

static gsync_status own(const struct sync *sync, const struct chunk *chunk) {
    struct workspace space = workspace_of(sync, chunk);
    TRY(unpack(sync, chunk, chunk->received, &space));
    char *message = message_of(chunk, chunk->messages, sync->rank);
    TRY(fill_message(sync, chunk, &space, sum_runs(&space, sync->ranks), message));
    struct entries result = entries_in(message, space.capacity);
    if (sync->source->dtype == GSYNC_F16) TRY(defer_f16_excess(sync, chunk, &result, space.lists[0]));
    divide_floats(result.values, result.count, sync->divisor);
    return GSYNC_OK;
}

static gsync_status receive(const struct sync *sync, const struct chunk *chunk, float *largest) {
    struct workspace space = workspace_of(sync, chunk);
    TRY(unpack(sync, chunk, chunk->messages, &space));
    const struct entries *result = &space.lists[0];
    float top = 0;
    for (size_t i = 0; i < result->count && isfinite(top); i++)
        if (!(fabsf(result->values[i]) <= top)) top = fabsf(result->values[i]);
    *largest = top;
    return sync->source->calls->scatter(sync->source, chunk->first, chunk->count, result);
}

const struct protocol SPARSE_PROTOCOL = {
    .chunk_count = 1 << 20,
    .shard_count = 1 << 16,
    .message_bytes = message_bytes,
    .scratch_bytes = scratch_bytes,
    .send = send,
    .own = own,
    .receive = receive,
};
