#include "collective/schedule/select.h"

/* If two schedules cost the same, the earlier one is chosen. */
static const struct schedule *const SCHEDULES[] = {&DOUBLING, &HALVING, &TREE,  &DISSEMINATION,
                                                   &BINOMIAL, &RING,    &CHAIN, &HIERARCHICAL,
                                                   &PAIRWISE, &ONE_SHOT};

/* These model loopback TCP and 10 Gbit/s Ethernet. */
const struct network_model LOOPBACK_MODEL = {
    .latency = 1500, .overhead = 4500, .per_byte = 0.2, .per_sum = 0.011};
const struct network_model ETHERNET_MODEL = {
    .latency = 20000, .overhead = 5000, .per_byte = 0.8, .per_sum = 0.2};

/* Costs that differ by less than this factor count as equal, so that a thread's rounding mode cannot break a
 * tie. */
static const double TIE = 1 + 1e-9;

/* With more ranks than this, only schedules that need O(log p) connections are chosen, if the kind has
 * one. */
enum { ALL_PAIRS_RANKS_MAX = 32 };

static const double LONG_TRIP_NS = 500000;

static bool serves(const struct schedule *schedule, enum call_kind kind) {
    return schedule->kinds >> kind & 1;
}

const struct schedule *schedule_named(gsync_algorithm algorithm, enum call_kind kind) {
    if (algorithm == GSYNC_ALGORITHM_AUTO || algorithm == GSYNC_ALGORITHM_DIRECT) return NULL;
    for (size_t i = 0; i < COUNT_OF(SCHEDULES); i++)
        if (SCHEDULES[i]->algorithm == algorithm && serves(SCHEDULES[i], kind)) return SCHEDULES[i];
    return NULL;
}

/* Short calls do not measure the bandwidth, so a limit keeps a wrong estimate of it from costing much. */
static bool suits_one_shot(const struct schedule_args *params, const struct network_model *network) {
    enum { HOST_BYTES_MAX = 32 << 10 };
    const struct topology *topology = params->topology;
    return network->delay >= LONG_TRIP_NS && topology->hosts > 2 && topology->size <= ALL_PAIRS_RANKS_MAX &&
           schedule_bytes(params) * topology->max_local_size * (topology->size - 1) <= HOST_BYTES_MAX;
}

static bool is_eligible(const struct schedule *schedule, const struct schedule_args *params,
                        const struct network_model *network) {
    enum call_kind kind = params->args->kind;
    if (!serves(schedule, kind)) return false;
    if (schedule == &RING) return !args_reduces(params->args);
    if (schedule == &ONE_SHOT) return suits_one_shot(params, network);
    /* A barrier is worth a connection to every host only if that saves long trips. */
    if (schedule == &HIERARCHICAL && kind == CALL_BARRIER && network->delay < LONG_TRIP_NS) return false;
    return schedule != &HIERARCHICAL || kind == CALL_REDUCE_SCATTER ||
           params->topology->size <= ALL_PAIRS_RANKS_MAX;
}

const struct schedule *schedule_cheapest(const struct schedule_args *params,
                                         const struct network_model *network) {
    const struct schedule *best = NULL;
    double least = 0;
    for (size_t i = 0; i < COUNT_OF(SCHEDULES); i++) {
        if (!is_eligible(SCHEDULES[i], params, network)) continue;
        double cost = SCHEDULES[i]->cost(params, network);
        if (!best || cost * TIE < least) best = SCHEDULES[i], least = cost;
    }
    return best;
}
