#include "support/test.h"

#include "collective/simulation.h"

/* Sanitizers are here for the memory accesses, which the small sizes already cover. */
#ifdef __SANITIZE_ADDRESS__
enum { EVERY_SIZE_UP_TO = 24, MANY = 256 };
#else
enum { EVERY_SIZE_UP_TO = 130, MANY = 4096 };
#endif

static const struct schedule *const SCHEDULES[] = {&DISSEMINATION, &DOUBLING, &HALVING, &TREE,
                                                   &BINOMIAL,      &RING,     &CHAIN,   &HIERARCHICAL,
                                                   &PAIRWISE,      &ONE_SHOT};

/* This schedule is never chosen for more ranks, and simulating it takes the square of their number. */
enum { ONE_SHOT_RANKS_MAX = 32 };

enum placement { ONE_HOST, RANK_A_HOST, EVEN_HOSTS, SCATTERED, PLACEMENTS };

static struct topology position(int size, enum placement placement, uint64_t *seed) {
    static int labels[MANY + 1];
    size_t hosts = 1 + random_below(seed, size);
    for (int rank = 0; rank < size; rank++)
        labels[rank] = placement == ONE_HOST      ? 0
                       : placement == RANK_A_HOST ? rank
                       : placement == EVEN_HOSTS  ? rank / 8
                                                  : (int)random_below(seed, hosts);
    struct topology topology;
    assert_ok(topology_create(labels, size, 0, &topology));
    return topology;
}

/* A large group has few parts that are not empty, so that its buffers stay small. */
static void draw_parts(struct scenario *scenario, uint64_t *seed) {
    static size_t starts[MANY + 1];
    int size = scenario->topology->size;
    struct collective_args *args = &scenario->args;
    args->count = args->kind == CALL_BARRIER ? 0 : size > 16 ? size <= 130 : random_below(seed, 9);
    if (args->kind == CALL_BARRIER || args->kind == CALL_ALLTOALL) return;
    args->starts = starts;
    args->count = 0;
    for (int rank = 0; rank < size; rank++) {
        size_t count = random_below(seed, size) < 8 ? random_below(seed, size > 16 ? 3 : 12) : 0;
        starts[rank + 1] = starts[rank] + count;
        args->count = max_size(args->count, count);
    }
}

static void simulate_form(const struct schedule *schedule, enum call_kind kind,
                          const struct topology *topology, uint64_t *seed) {
    int size = topology->size;
    struct scenario scenario = {
        .schedule = schedule, .topology = topology, .depth = (int)random_below(seed, 6)};
    scenario.args = (struct collective_args){.kind = kind,
                                             .dtype = random_below(seed, 2) ? GSYNC_BF16 : GSYNC_I64,
                                             .root = (int)random_below(seed, size)};
    scenario.chunk_bytes = size > 130 ? 128 : (size > 16 ? 128 : 8) << random_below(seed, 4);
    scenario.extra_ticks = random_below(seed, 2) ? random_below(seed, 6) : 0;
    scenario.in_place =
        (kind == CALL_ALLREDUCE || kind == CALL_REDUCE || kind == CALL_ALLTOALL) && random_below(seed, 2);
    if (args_is_whole(&scenario.args))
        scenario.args.count = size > 130 ? 16 : random_below(seed, size > 16 ? 150 : 400);
    else draw_parts(&scenario, seed);
    simulate(&scenario);
}

static void simulate_every_form(int size, enum placement placement, uint64_t *seed) {
    struct topology topology = position(size, placement, seed);
    for (size_t i = 0; i < COUNT_OF(SCHEDULES); i++)
        for (int kind = 0; kind <= CALL_ALLTOALL; kind++)
            if (SCHEDULES[i]->kinds >> kind & 1 && (SCHEDULES[i] != &ONE_SHOT || size <= ONE_SHOT_RANKS_MAX))
                simulate_form(SCHEDULES[i], kind, &topology, seed);
    topology_destroy(&topology);
}

/* A group of one has no schedule. */
TEST(every_schedule_is_right_for_every_size_up_to_130) {
    uint64_t seed = 1;
    for (int size = 2; size <= EVERY_SIZE_UP_TO; size++)
        for (int placement = 0; placement < PLACEMENTS; placement++)
            if (size <= 20 || placement == SCATTERED || placement == size % SCATTERED)
                simulate_every_form(size, placement, &seed);
}

TEST(every_schedule_is_right_for_4096_ranks) {
    uint64_t seed = 2;
    simulate_every_form(MANY, EVEN_HOSTS, &seed);
}

static struct traffic automatic_allreduce(int size, enum placement placement, size_t count,
                                          gsync_dtype dtype) {
    uint64_t seed = 3;
    struct topology topology = position(size, placement, &seed);
    struct traffic traffic =
        measure_traffic(&(struct scenario){.args = {.kind = CALL_ALLREDUCE, .dtype = dtype, .count = count},
                                           .topology = &topology,
                                           .chunk_bytes = 256 << 10});
    topology_destroy(&topology);
    return traffic;
}

TEST(an_allreduce_needs_few_connections) {
    for (size_t count = 1; count <= 1 << 22; count <<= 22) {
        assert_in_range(automatic_allreduce(MANY, RANK_A_HOST, count, GSYNC_F32).most_peers, 1, 12);
        assert_in_range(automatic_allreduce(MANY / 4 + 1, RANK_A_HOST, count, GSYNC_F32).most_peers, 1,
                        64 + 12);
    }
}

TEST(each_hosts_data_crosses_the_network_once) {
    const size_t count = 1 << 22, bytes = count * sizeof(float);
    for (int hosts = 2; hosts <= 8; hosts++) {
        size_t most = automatic_allreduce(8 * hosts, EVEN_HOSTS, count, GSYNC_F32).most_host_bytes;
        assert_in_range(most, 1,
                        hosts <= 4 || hosts == 8 ? 2 * bytes * (hosts - 1) / hosts + 4096 : 5 * bytes / 2);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_schedule_is_right_for_every_size_up_to_130),
        cmocka_unit_test(every_schedule_is_right_for_4096_ranks),
        cmocka_unit_test(an_allreduce_needs_few_connections),
        cmocka_unit_test(each_hosts_data_crosses_the_network_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
