#include "campaign/recovery/scenario.h"

#include "base/clock.h"
#include "support/test.h"

const char *const KIND_NAMES[] = {"short outage",   "healed outage", "kill in an outage", "long link",
                                  "kill in shrink", "kill in move",  "kill in catch-up",  "kill in admit"};

enum { OUTAGE_SILENCE_MS = 3000 };

static int draw_between(uint64_t *seed, int least, int most) {
    return least + (int)random_below(seed, (uint64_t)(most - least) + 1);
}

/* The ranks of the other two hosts are always a majority, also when one of them is killed. */
static void draw_outage(struct scenario *scenario, uint64_t *seed) {
    static const int SIZES[] = {3, 5, 6};
    int percent = scenario->kind == SHORT_OUTAGE ? draw_between(seed, 30, 85) : draw_between(seed, 85, 160);
    scenario->size = scenario->kind == KILL_IN_OUTAGE ? RANKS_MAX : SIZES[random_below(seed, 3)];
    if (scenario->kind == KILL_IN_OUTAGE) scenario->victim = draw_between(seed, 0, scenario->size - 1);
    scenario->cut_host = draw_between(seed, 0, NEAR_HOSTS - 1);
    scenario->config.silence_ms = OUTAGE_SILENCE_MS;
    scenario->outage_ns = OUTAGE_SILENCE_MS * NS_PER_MS * percent / 100;
}

/* The long round trips make slow runs, so they come in turn, with a short one for the first seeds. */
static void draw_long_link(struct scenario *scenario, uint64_t *seed) {
    static const int ROUND_TRIPS_MS[] = {200, 50, 400, 100, 1000};
    scenario->size = draw_between(seed, 3, 4);
    scenario->victim = draw_between(seed, 0, scenario->size - 1);
    scenario->round_trip_ns = ROUND_TRIPS_MS[scenario->seed / KINDS % 5] * NS_PER_MS;
}

static void draw_two_kills(struct scenario *scenario, uint64_t *seed) {
    enum kind kind = scenario->kind;
    scenario->size = draw_between(seed, 3, RANKS_MAX);
    scenario->victim = draw_between(seed, 0, scenario->size - 1);
    scenario->on_return = kind == KILL_IN_MOVE ? random_below(seed, 2) : kind != KILL_IN_SHRINK;
    bool may_be_same = scenario->on_return && kind != KILL_IN_ADMIT;
    scenario->second_victim =
        (scenario->victim + draw_between(seed, !may_be_same, scenario->size - 1)) % scenario->size;
    scenario->fuse_ns = draw_between(seed, 1, 100 << draw_between(seed, 0, 7)) * NS_PER_US;
}

struct scenario scenario_draw(uint64_t seed) {
    struct scenario scenario = {.seed = seed,
                                .kind = seed % KINDS,
                                .victim = -1,
                                .second_victim = -1,
                                .cut_host = -1,
                                .config = {.size = sizeof scenario.config, .timeout_ms = 120000},
                                .reducer = {.size = sizeof scenario.reducer}};
    if (scenario.kind <= KILL_IN_OUTAGE) draw_outage(&scenario, &seed);
    else if (scenario.kind == LONG_LINK) draw_long_link(&scenario, &seed);
    else draw_two_kills(&scenario, &seed);
    int first_host = draw_between(&seed, 0, NEAR_HOSTS - 1);
    for (int rank = 0; rank < scenario.size; rank++) {
        int host = (first_host + rank) % NEAR_HOSTS;
        scenario.host_of[rank] = scenario.kind == LONG_LINK && host == NEAR_HOSTS - 1 ? FAR_HOST : host;
    }
    scenario.start_ns =
        draw_between(&seed, 0, 100) * NS_PER_MS + scenario.round_trip_ns * draw_between(&seed, 0, 4);
    if (random_below(&seed, 2)) scenario.config.transport = GSYNC_TRANSPORT_TCP;
    scenario.reducer.async_updates = random_below(&seed, 3) == 0;
    if (random_below(&seed, 3) == 0) scenario.reducer.compression = "int8";
    return scenario;
}
