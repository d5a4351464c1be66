#include "support/calls.h"

#include <stdio.h>
#include <stdlib.h>

#include "kernels/reference.h"

enum kind {
    BARRIER,
    BROADCAST,
    ALLREDUCE,
    REDUCE,
    ALLGATHER,
    GATHER,
    REDUCE_SCATTER,
    SCATTER,
    ALLTOALL,
    KINDS
};
enum { RANKS_MAX = 256, GUARD_BYTES = 64, GUARD = 0x5a };

/* What all ranks agree on. */
struct trial {
    const struct calls *calls;
    uint64_t seed;
    enum kind kind;
    gsync_dtype dtype;
    gsync_op op;
    int rank, size, root;
    bool uneven, symmetric;
    size_t count;
};

static uint64_t mix(uint64_t seed, uint64_t a, uint64_t b) {
    seed = random_next(&seed) + a;
    seed = random_next(&seed) + b;
    return random_next(&seed);
}

static uint64_t input_bits(const struct trial *trial, int rank, size_t index) {
    uint64_t random = mix(trial->seed, rank, index);
    if (!dtype_is_float(trial->dtype)) return get_bits(&random, trial->dtype, 0);
    if (trial->calls->any_order)
        return bits_of(trial->op == GSYNC_PROD ? (random & 1 ? -1 : 1) : (double)(random % 17) - 8,
                       trial->dtype);
    return bits_of(ldexp(random_real(&random), (int)(random % 7) - 3), trial->dtype);
}

/* Elements in the part that `from` passes to `to`. Only an all-to-all depends on `from`. */
static size_t part_count(const struct trial *trial, int from, int to) {
    if (!trial->uneven) return trial->count;
    if (trial->kind != ALLTOALL) from = -1;
    uint64_t random =
        trial->symmetric && from > to ? mix(~trial->seed, to, from) : mix(~trial->seed, from, to);
    return random % 4 == 0 ? 0 : random / 4 % (trial->count + 1);
}

static size_t part_start(const struct trial *trial, int from, int to) {
    size_t start = 0;
    for (int rank = 0; rank < to; rank++) start += part_count(trial, from, rank);
    return start;
}

static int64_t integer_of(uint64_t bits, gsync_dtype dtype) {
    int spare = 64 - 8 * (int)dtype_size(dtype);
    return (int64_t)(bits << spare) >> spare;
}

static bool is_signed(gsync_dtype dtype) {
    return dtype == GSYNC_I8 || dtype == GSYNC_I16 || dtype == GSYNC_I32 || dtype == GSYNC_I64;
}

/* Floats come and go as the bits of the wide type. Double has enough digits to round float's results once. */
static uint64_t combine(const struct trial *trial, uint64_t a, uint64_t b) {
    gsync_dtype type = dtype_wide(trial->dtype);
    bool real = dtype_is_float(type);
    double x = real ? real_of(a, type) : 0, y = real ? real_of(b, type) : 0;
    bool less = real              ? x < y || (x == y && signbit(x))
                : is_signed(type) ? integer_of(a, type) < integer_of(b, type)
                                  : a < b;
    switch (trial->op) {
    case GSYNC_MIN: return less ? a : b;
    case GSYNC_MAX: return less ? b : a;
    case GSYNC_BAND: return a & b;
    case GSYNC_BOR: return a | b;
    case GSYNC_BXOR: return a ^ b;
    case GSYNC_PROD: return real ? bits_of(x * y, type) : a * b;
    default: return real ? bits_of(x + y, type) : a + b;
    }
}

/* Neighbours pair up, level by level, and an odd one out waits: the same tree as the promised splitting. */
static uint64_t fold(const struct trial *trial, uint64_t *values, int count) {
    for (int distance = 1; distance < count; distance *= 2)
        for (int i = 0; i + distance < count; i += 2 * distance)
            values[i] = combine(trial, values[i], values[i + distance]);
    return values[0];
}

static uint64_t reduced_bits(const struct trial *trial, size_t index) {
    gsync_dtype dtype = trial->dtype, wide = dtype_wide(dtype);
    const int *hosts = trial->calls->hosts;
    uint64_t host_sums[RANKS_MAX] = {0}, values[RANKS_MAX];
    bool counted[RANKS_MAX] = {0};
    int host_count = 0;
    for (int first = 0; first < trial->size; first++) {
        int count = 0;
        for (int rank = first; rank < trial->size && !(count == 0 && counted[first]); rank++) {
            if (hosts && hosts[rank] != hosts[first]) continue;
            uint64_t bits = input_bits(trial, rank, index);
            if (trial->op == GSYNC_AVG && is_signed(dtype)) bits = (uint64_t)integer_of(bits, dtype);
            values[count++] = wide == dtype ? bits : bits_of(real_of(bits, dtype), wide);
            counted[rank] = true;
        }
        if (count > 0) host_sums[host_count++] = fold(trial, values, count);
    }
    uint64_t sum = fold(trial, host_sums, host_count);
    int divisor = trial->op == GSYNC_AVG ? trial->size : 1;
    if (dtype_is_float(dtype))
        return bits_of(real_of(bits_of(real_of(sum, wide) / divisor, wide), wide), dtype);
    sum = is_signed(dtype) ? (uint64_t)((int64_t)sum / divisor) : sum / (uint64_t)divisor;
    return get_bits(&sum, dtype, 0);
}

static bool gathers(const struct trial *trial) { return trial->kind == ALLGATHER || trial->kind == GATHER; }
static bool scatters(const struct trial *trial) {
    return trial->kind == REDUCE_SCATTER || trial->kind == SCATTER;
}

/* What this rank passes. */
struct arguments {
    size_t send_counts[RANKS_MAX], recv_counts[RANKS_MAX];
    size_t send_count, recv_count;
    char *send, *recv;
};

static void count_elements(const struct trial *trial, struct arguments *arguments) {
    size_t sent = 0, received = 0, own = part_count(trial, trial->rank, trial->rank);
    for (int peer = 0; peer < trial->size; peer++) {
        sent += arguments->send_counts[peer] = part_count(trial, trial->rank, peer);
        received += arguments->recv_counts[peer] = part_count(trial, peer, trial->rank);
    }
    bool is_root = trial->rank == trial->root;
    arguments->send_count = trial->kind == SCATTER && !is_root           ? 0
                            : scatters(trial) || trial->kind == ALLTOALL ? sent
                                                                         : own;
    arguments->recv_count = trial->kind == ALLTOALL ? received : gathers(trial) ? sent : own;
    if ((trial->kind == REDUCE || trial->kind == GATHER) && !is_root) arguments->recv_count = 0;
    if (trial->kind == BARRIER) arguments->send_count = arguments->recv_count = 0;
}

static void check_bits(const struct trial *trial, const char *array, size_t index, uint64_t expected) {
    uint64_t got = get_bits(array, trial->dtype, index);
    if (got == expected) return;
    char text[256];
    snprintf(text, sizeof text,
             "seed %#llx, kind %d, uneven %d, %zu x %s, %s, root %d: element %zu is %#llx, not %#llx",
             (unsigned long long)trial->seed, trial->kind, trial->uneven, trial->count,
             gsync_dtype_name(trial->dtype), gsync_op_name(trial->op), trial->root, index,
             (unsigned long long)got, (unsigned long long)expected);
    rank_failed(__FILE__, __LINE__, text, "none");
}

static void check_result(const struct trial *trial, const struct arguments *arguments) {
    if (arguments->recv_count == 0) return;
    if (gathers(trial) || trial->kind == ALLTOALL) {
        for (size_t source = 0, at = 0; source < (size_t)trial->size; source++) {
            size_t start = gathers(trial) ? 0 : part_start(trial, (int)source, trial->rank);
            size_t count = (gathers(trial) ? arguments->send_counts : arguments->recv_counts)[source];
            for (size_t i = 0; i < count; i++)
                check_bits(trial, arguments->recv, at++, input_bits(trial, (int)source, start + i));
        }
        return;
    }
    size_t start = scatters(trial) ? part_start(trial, 0, trial->rank) : 0;
    bool copies = trial->kind == BROADCAST || trial->kind == SCATTER;
    for (size_t i = 0; i < arguments->recv_count; i++)
        check_bits(trial, arguments->recv, i,
                   copies ? input_bits(trial, trial->root, start + i) : reduced_bits(trial, start + i));
}

#define CALL(name, ...) (request ? gsync_i##name(__VA_ARGS__, request) : gsync_##name(__VA_ARGS__))
#define PARTS(name, ...)                                                                 \
    (trial->uneven ? CALL(name##v, group, a->send, a->recv, a->send_counts, __VA_ARGS__) \
                   : CALL(name, group, a->send, a->recv, trial->count, __VA_ARGS__))

static gsync_status make_call(gsync_group *group, const struct trial *trial, const struct arguments *a,
                              gsync_request **request) {
    gsync_dtype dtype = trial->dtype;
    switch (trial->kind) {
    case BARRIER: return CALL(barrier, group);
    case BROADCAST: return CALL(broadcast, group, a->recv, trial->count, dtype, trial->root);
    case ALLREDUCE: return CALL(allreduce, group, a->send, a->recv, trial->count, dtype, trial->op);
    case REDUCE: return CALL(reduce, group, a->send, a->recv, trial->count, dtype, trial->op, trial->root);
    case ALLGATHER: return PARTS(allgather, dtype);
    case GATHER: return PARTS(gather, dtype, trial->root);
    case REDUCE_SCATTER: return PARTS(reduce_scatter, dtype, trial->op);
    case SCATTER: return PARTS(scatter, dtype, trial->root);
    default:
        if (trial->uneven)
            return CALL(alltoallv, group, a->send, a->send_counts, a->recv, a->recv_counts, dtype);
        return CALL(alltoall, group, a->send, a->recv, trial->count, dtype);
    }
}

/* Memory from malloc or gsync_alloc, at a random offset and between guards. */
struct buffer {
    char *memory, *data;
    size_t bytes;
    bool shared;
};

static struct buffer allocate(gsync_group *group, size_t bytes, size_t element, uint64_t *choices) {
    size_t lead = GUARD_BYTES + random_below(choices, 16) * element;
    struct buffer buffer = {.bytes = bytes, .shared = random_below(choices, 2)};
    void *memory = NULL;
    if (buffer.shared) CHECK_OK(gsync_alloc(group, lead + bytes + GUARD_BYTES, &memory));
    else memory = malloc(lead + bytes + GUARD_BYTES);
    CHECK(memory);
    buffer.memory = memset(memory, GUARD, lead + bytes + GUARD_BYTES);
    buffer.data = buffer.memory + lead;
    return buffer;
}

static void release(gsync_group *group, struct buffer buffer) {
    for (int i = 0; i < GUARD_BYTES; i++)
        CHECK(buffer.data[-1 - i] == GUARD && buffer.data[buffer.bytes + i] == GUARD);
    if (buffer.shared) gsync_free(group, buffer.memory);
    else free(buffer.memory);
}

static struct trial draw_trial(gsync_group *group, struct calls *calls) {
    uint64_t *seed = &calls->seed;
    struct trial trial = {.calls = calls,
                          .seed = random_next(seed),
                          .rank = gsync_rank(group),
                          .size = gsync_world_size(group)};
    trial.kind = random_below(seed, 4) == 0 ? ALLREDUCE : random_below(seed, KINDS);
    trial.dtype = random_below(seed, random_below(seed, 2) ? GSYNC_BF16 + 1 : DTYPE_COUNT);
    trial.op = random_below(seed, random_below(seed, 2)         ? GSYNC_AVG + 1
                                  : dtype_is_float(trial.dtype) ? GSYNC_MAX + 1
                                                                : OP_COUNT);
    trial.root = (int)random_below(seed, trial.size);
    trial.uneven = trial.kind >= ALLGATHER && random_below(seed, 2);
    trial.symmetric = random_below(seed, 2);
    trial.count = random_below(seed, (calls->largest_count >> 3 * random_below(seed, 5)) + 2);
    if (trial.kind >= ALLGATHER) trial.count = divide_up(trial.count, trial.size);
    return trial;
}

gsync_status random_call(gsync_group *group, struct calls *calls) {
    struct trial trial = draw_trial(group, calls);
    struct arguments arguments;
    count_elements(&trial, &arguments);
    uint64_t choices = mix(trial.seed, ~(uint64_t)trial.rank, 0);
    size_t element = dtype_size(trial.dtype), own_offset = part_start(&trial, 0, trial.rank) * element;
    bool can_be_in_place = arguments.send_count > 0 && arguments.recv_count > 0 &&
                           (trial.kind != ALLTOALL || !trial.uneven || trial.symmetric);
    bool in_place = trial.kind == BROADCAST || (can_be_in_place && random_below(&choices, 2));

    struct buffer first = allocate(
        group,
        (in_place ? max_size(arguments.send_count, arguments.recv_count) : arguments.send_count) * element,
        element, &choices);
    struct buffer second = allocate(group, in_place ? 0 : arguments.recv_count * element, element, &choices);
    char *input = first.data + (in_place && gathers(&trial) ? own_offset : 0);
    for (size_t i = 0; i < arguments.send_count; i++)
        put_bits(input, trial.dtype, i, input_bits(&trial, trial.rank, i));
    bool by_part = in_place && random_below(&choices, 2);
    arguments.send = arguments.send_count == 0 ? NULL : by_part ? input : first.data;
    arguments.recv = arguments.recv_count == 0 ? NULL
                     : !in_place               ? second.data
                                               : first.data + (by_part && scatters(&trial) ? own_offset : 0);

    gsync_request *request = NULL;
    gsync_status status =
        make_call(group, &trial, &arguments, random_below(&choices, 4) == 0 ? &request : NULL);
    if (request) status = gsync_request_wait(request);
    if (status == GSYNC_OK) check_result(&trial, &arguments);
    for (size_t i = 0; !in_place && i < arguments.send_count; i++)
        check_bits(&trial, input, i, input_bits(&trial, trial.rank, i));
    release(group, first);
    release(group, second);
    return status;
}
