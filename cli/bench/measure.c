#include "bench/measure.h"

#include <gradsync/collectives.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/types.h"
#include "bench/pattern.h"
#include "failure.h"
#include "order.h"

enum { ROOT = 0, WARMUP = 3, CALLS_LEAST = 5, CALLS_MOST = 10000 };

static const struct form {
    const char *name;
    bool sends_parts, receives_parts; /* the buffer holds a part for every rank */
    bool sums, in_place, to_root;
} FORMS[COLLECTIVE_COUNT] = {
    {"allreduce", .sums = true, .in_place = true},
    {"broadcast", .in_place = true},
    {"reduce", .sums = true, .to_root = true},
    {"allgather", .receives_parts = true},
    {"gather", .receives_parts = true, .to_root = true},
    {"reduce-scatter", .sends_parts = true, .sums = true},
    {"scatter", .sends_parts = true},
    {"alltoall", .sends_parts = true, .receives_parts = true},
    {"barrier", .in_place = true},
};

struct timed_collective {
    gsync_group *group;
    const struct workload *workload;
    const struct form *form;
    int rank, ranks;
    size_t count; /* of one part */
    int send_parts, recv_parts;
    char *send, *recv;
    struct pattern pattern;
};

const char *measure_collective_name(int collective) { return FORMS[collective].name; }

static gsync_status call(const struct timed_collective *trial) {
    gsync_group *group = trial->group;
    void *send = trial->send, *recv = trial->recv;
    size_t count = trial->count;
    gsync_dtype dtype = trial->workload->dtype;
    switch (trial->workload->collective) {
    case COLLECTIVE_ALLREDUCE: return gsync_allreduce(group, send, recv, count, dtype, GSYNC_SUM);
    case COLLECTIVE_BROADCAST: return gsync_broadcast(group, recv, count, dtype, ROOT);
    case COLLECTIVE_REDUCE: return gsync_reduce(group, send, recv, count, dtype, GSYNC_SUM, ROOT);
    case COLLECTIVE_ALLGATHER: return gsync_allgather(group, send, recv, count, dtype);
    case COLLECTIVE_GATHER: return gsync_gather(group, send, recv, count, dtype, ROOT);
    case COLLECTIVE_REDUCE_SCATTER: return gsync_reduce_scatter(group, send, recv, count, dtype, GSYNC_SUM);
    case COLLECTIVE_SCATTER: return gsync_scatter(group, send, recv, count, dtype, ROOT);
    case COLLECTIVE_ALLTOALL: return gsync_alltoall(group, send, recv, count, dtype);
    default: return gsync_barrier(group);
    }
}

static void verify(const struct timed_collective *trial, int shift) {
    const struct form *form = trial->form;
    if (form->to_root && trial->rank != ROOT) return;
    size_t first = shift + (form->sends_parts ? trial->rank * trial->count : 0);
    size_t part_bytes = trial->count * trial->pattern.element_size;
    for (int part = 0; part < trial->recv_parts; part++) {
        int source = form->sums ? PATTERN_SUM : form->receives_parts ? part : ROOT;
        if (!pattern_matches(&trial->pattern, source, first, trial->count, trial->recv + part * part_bytes))
            die("%s of %zu elements gave rank %d a wrong result", form->name, trial->count, trial->rank);
    }
}

/* The input is written afresh before each call, as a backward pass would leave it. */
static double timed_call_us(const struct timed_collective *trial, int shift) {
    pattern_fill(&trial->pattern, trial->rank, shift, trial->send_parts * trial->count, trial->send);
    check(gsync_barrier(trial->group));
    int64_t begin = clock_ns();
    check(call(trial));
    return (double)(clock_ns() - begin) / NS_PER_US;
}

static double largest(const struct timed_collective *trial, double value) {
    check(gsync_allreduce(trial->group, &value, &value, 1, GSYNC_F64, GSYNC_MAX));
    return value;
}

/* Warms up, and returns how many calls fit in the budget. */
static int warm_up(const struct timed_collective *trial, gsync_algorithm *algorithm) {
    int64_t cost = 0;
    for (int i = 0; i < WARMUP; i++) {
        int64_t begin = clock_ns();
        timed_call_us(trial, i);
        cost = clock_ns() - begin + 1;
        verify(trial, i);
    }
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    check(gsync_group_get_stats(trial->group, &stats));
    *algorithm = stats.algorithm;
    double fit = (double)trial->workload->budget_ns / largest(trial, (double)cost);
    return fit < (double)CALLS_LEAST ? CALLS_LEAST : fit > (double)CALLS_MOST ? CALLS_MOST : (int)fit;
}

/* Sorts `values`, and returns the one that `fraction` of them lie below. */
static double quantile(double *values, int count, double fraction) {
    qsort(values, count, sizeof *values, ascending);
    return values[(int)(fraction * count)];
}

static void time_calls(const struct timed_collective *trial, struct measurement *result) {
    result->calls = warm_up(trial, &result->algorithm);
    double *times = allocate(result->calls, sizeof *times);
    for (int i = 0; i < result->calls; i++) times[i] = timed_call_us(trial, i);
    verify(trial, result->calls - 1);
    result->median_us = largest(trial, quantile(times, result->calls, 0.5));
    result->p99_us = largest(trial, quantile(times, result->calls, 0.99));
    free(times);
}

/* Returns the factor from algorithm bandwidth to bus bandwidth, as nccl-tests defines it: the share of the
 * buffer that must cross the busiest link. */
static double bus_factor(const struct timed_collective *trial) {
    double others = (double)(trial->ranks - 1) / trial->ranks;
    if (trial->workload->collective == COLLECTIVE_ALLREDUCE) return 2 * others;
    return trial->form->sends_parts || trial->form->receives_parts ? others : 1;
}

static char *take_buffer(const struct timed_collective *trial, int parts) {
    size_t bytes = max_size(1, parts * trial->count * trial->pattern.element_size);
    if (!trial->workload->shared) return allocate(bytes, 1);
    void *buffer;
    check(gsync_alloc(trial->group, bytes, &buffer));
    return buffer;
}

static void return_buffer(const struct timed_collective *trial, char *buffer) {
    if (trial->workload->shared) gsync_free(trial->group, buffer);
    else free(buffer);
}

struct measurement measure(gsync_group *group, const struct workload *workload, size_t bytes) {
    const struct form *form = &FORMS[workload->collective];
    struct timed_collective trial = {group, workload, form, .rank = gsync_rank(group),
                                     .ranks = gsync_world_size(group)};
    trial.send_parts = form->sends_parts ? trial.ranks : 1;
    trial.recv_parts = form->receives_parts ? trial.ranks : 1;
    size_t unit = max_size(trial.send_parts, trial.recv_parts) * dtype_size(workload->dtype);
    trial.count = divide_up(bytes, unit);
    pattern_init(workload->dtype, trial.ranks, &trial.pattern);
    trial.send = take_buffer(&trial, trial.send_parts);
    trial.recv = form->in_place ? trial.send : take_buffer(&trial, trial.recv_parts);

    struct measurement result = {.bytes = trial.count * unit};
    time_calls(&trial, &result);
    result.algorithm_bandwidth = result.median_us > 0 ? (double)result.bytes / result.median_us * 1e6 : 0;
    result.bus_bandwidth = result.algorithm_bandwidth * bus_factor(&trial);

    if (trial.recv != trial.send) return_buffer(&trial, trial.recv);
    return_buffer(&trial, trial.send);
    return result;
}
