/* Draws a job, a network and faults from the seed, and works out what must hold under them. */
#include <inttypes.h>

#include "base/deadline.h"
#include "world.h"

static const int64_t DEFAULT_SILENCE_NS = 25 * NS_PER_S, LAN_DELAY_NS = 50 * NS_PER_US;

int64_t schedule_forming_ns(const struct schedule *schedule) {
    return 8 * schedule->longest_delay_ns + 50 * NS_PER_MS;
}

int64_t schedule_commit_ns(const struct schedule *schedule) {
    return 4 * schedule->longest_delay_ns + 20 * NS_PER_MS;
}

static int draw(struct world *world, int low, int high) { return (int)world_between(world, low, high); }

static uint64_t first_bits(int count) { return count == 64 ? UINT64_MAX : bit(count) - 1; }

/* Returns a time between two percentages of the silence limit. */
static int64_t part_of_limit(struct world *world, int low, int high) {
    return world_between(world, world->schedule.silence_ns * low / 100,
                         world->schedule.silence_ns * high / 100);
}

static uint64_t draw_subset(struct world *world, uint64_t set, int count) {
    uint64_t subset = 0;
    for (int index = 0, left = count_of_set(set); left > 0; index++)
        if (set & bit(index) && draw(world, 1, left--) <= count - count_of_set(subset)) subset |= bit(index);
    return subset;
}

static uint64_t draw_few(struct world *world, uint64_t set) {
    return draw_subset(world, set, world_chance(world, 0.6) ? 1 : draw(world, 1, count_of_set(set) / 2 + 1));
}

static uint64_t processes_on(const struct schedule *schedule, uint64_t hosts) {
    uint64_t processes = 0;
    for (int id = 0; id < schedule->processes; id++)
        if (hosts & bit(schedule->host_of[id])) processes |= bit(id);
    return processes;
}

/* Most jobs are small, since those are quick to run and have the closest votes. */
static void draw_job(struct world *world) {
    struct schedule *schedule = &world->schedule;
    int kind = draw(world, 1, 100);
    schedule->size = kind <= 78   ? draw(world, 2, 8)
                     : kind <= 95 ? draw(world, 9, 16)
                     : kind <= 99 ? draw(world, 17, 32)
                                  : draw(world, 33, 64);
    schedule->processes = schedule->size;
    schedule->hosts = world_chance(world, 0.3) ? schedule->size : draw(world, 2, schedule->size);
    bool in_blocks = world_chance(world, 0.6);
    for (int id = 0; id < schedule->size; id++)
        schedule->host_of[id] = in_blocks              ? id * schedule->hosts / schedule->size
                                : id < schedule->hosts ? id
                                                       : draw(world, 0, schedule->hosts - 1);
    schedule->silence_ns = world_chance(world, 0.8) ? DEFAULT_SILENCE_NS
                                                    : world_between(world, 2 * NS_PER_S, DEFAULT_SILENCE_NS);
    schedule->think_ns = world_chance(world, 0.7) ? 20 * NS_PER_MS : part_of_limit(world, 1, 50);
}

/* The longest delay, one way, is a second at the default limit, and less in proportion at a shorter one. */
static void draw_network(struct world *world) {
    struct schedule *schedule = &world->schedule;
    int64_t most = schedule->silence_ns / 25;
    int kind = draw(world, 1, 10);
    schedule->longest_delay_ns = kind <= 4    ? 2 * LAN_DELAY_NS
                                 : kind == 10 ? most
                                              : world_between(world, NS_PER_MS, kind <= 7 ? most / 10 : most);
    bool uniform = world_chance(world, 0.5);
    for (int host = 0; host < schedule->hosts; host++)
        schedule->delay_ns[host] =
            uniform || world_chance(world, 0.3) ? schedule->longest_delay_ns / 2 : LAN_DELAY_NS;
    if (schedule->silence_ns == DEFAULT_SILENCE_NS && world_chance(world, 0.25))
        schedule->loss = draw(world, 1, kind <= 7 ? 10 : 2) / 100.0;
}

static struct fault *add_fault(struct world *world, enum fault_kind kind, int64_t start, int64_t ns,
                               uint64_t from) {
    struct schedule *schedule = &world->schedule;
    struct fault *fault = &schedule->faults[schedule->fault_count++];
    *fault = (struct fault){kind, start, min_ns(start + ns, NEVER), .from = from};
    int64_t last = fault->end == NEVER ? start : fault->end;
    if (last > schedule->quiet_at) schedule->quiet_at = last;
    return fault;
}

static struct fault *add_cut(struct world *world, int64_t start, int64_t ns, uint64_t hosts,
                             uint64_t others) {
    bool outwards = world_chance(world, 0.5);
    struct fault *cut = add_fault(world, FAULT_CUT, start, ns, outwards ? hosts : others);
    cut->to = outwards ? others : hosts;
    cut->one_way = world_chance(world, 0.25);
    return cut;
}

static uint64_t all_hosts(const struct world *world) { return first_bits(world->schedule.hosts); }
static uint64_t all_processes(const struct world *world) { return first_bits(world->schedule.processes); }

static uint64_t draw_side(struct world *world) {
    return draw_subset(world, all_hosts(world), draw(world, 1, world->schedule.hosts / 2));
}

/* Half of all outages end near the limit. */
static int64_t draw_length(struct world *world) {
    int kind = draw(world, 1, 10);
    if (kind <= 5)
        return part_of_limit(world, 85, 115) + world_between(world, 0, 8 * world->schedule.longest_delay_ns);
    return kind <= 8 ? part_of_limit(world, 1, 100) : part_of_limit(world, 100, 200);
}

/* One fault that lasts, which must be named on time. */
static void add_single_fault(struct world *world, int64_t start) {
    struct schedule *schedule = &world->schedule;
    uint64_t side = draw_side(world), victim = draw_subset(world, all_processes(world), 1);
    int kind = draw(world, 1, 3);
    if (kind == 1) add_fault(world, FAULT_KILL, start, 0, victim);
    else if (kind == 2) add_cut(world, start, NEVER, side, all_hosts(world) & ~side);
    else add_fault(world, FAULT_PAUSE, start, part_of_limit(world, 220, 250), victim);
    if (schedule->loss > 0) return;
    int64_t delay_ns = schedule->longest_delay_ns;
    schedule->named_by = start + (kind == 1 ? schedule->silence_ns / 25 + 50 * NS_PER_MS + 6 * delay_ns
                                            : schedule->silence_ns * 115 / 100 + 24 * delay_ns);
    if (kind == 1) schedule->must_go_on = all_processes(world) & ~victim;
}

/* Up to three outages, each of several cuts and pauses within 90% of the limit. Lost packets lengthen an
 * outage, so with loss it is at most half the limit. */
static void add_short_outages(struct world *world, int64_t start) {
    struct schedule *schedule = &world->schedule;
    for (int outages = draw(world, 1, 3); outages > 0; outages--) {
        int64_t ns = schedule->loss > 0 ? part_of_limit(world, 1, 50)
                                        : part_of_limit(world, world_chance(world, 0.6) ? 85 : 1, 90);
        for (int faults = draw(world, 1, 3), i = 0; i < faults; i++) {
            int64_t late = i == 0 ? 0 : world_between(world, 0, ns),
                    lasts = i == 0 ? ns : world_between(world, 0, ns - late);
            uint64_t side = draw_side(world);
            if (world_chance(world, 0.25))
                add_fault(world, FAULT_PAUSE, start + late, lasts, draw_few(world, all_processes(world)));
            else
                add_cut(world, start + late, lasts, side, all_hosts(world) & ~side)->refuses =
                    world_chance(world, 0.1);
        }
        start +=
            ns + part_of_limit(world, schedule->loss > 0 ? 50 : 10, 60) + 16 * schedule->longest_delay_ns;
    }
    schedule->nobody_lost = true;
    schedule->must_go_on = all_processes(world);
}

/* The ranks learn that the new job has formed at about the time `commit`. */
static void add_join(struct world *world, int64_t commit) {
    struct schedule *schedule = &world->schedule;
    uint64_t joining = 0;
    for (int count = draw(world, 1, 4); count > 0 && schedule->processes < PROCESSES_MAX; count--) {
        schedule->host_of[schedule->processes] = draw(world, 0, schedule->hosts - 1);
        joining |= bit(schedule->processes++);
    }
    int64_t start =
        commit - schedule_forming_ns(schedule) - world_between(world, 0, schedule_commit_ns(schedule));
    if (joining) add_fault(world, FAULT_JOIN, start, schedule_forming_ns(schedule), joining);
}

/* A host loses power: nothing more comes from it, until it may boot again and answer with resets. */
static void add_power_loss(struct world *world, int64_t start, uint64_t hosts) {
    int64_t ns = world_chance(world, 0.5) ? NEVER : draw_length(world);
    add_fault(world, FAULT_CUT, start, ns, hosts)->to = all_hosts(world) & ~hosts;
    add_fault(world, FAULT_KILL, start + 1, 0, processes_on(&world->schedule, hosts));
}

/* `weak` are the hosts whose links may fail, and `frail` the processes that may stop or end. */
static void add_any_fault(struct world *world, int64_t start, uint64_t weak, uint64_t frail) {
    uint64_t side = draw_few(world, weak), others = all_hosts(world) & ~side;
    int kind = draw(world, 1, 100);
    if (kind <= 40 && others)
        add_cut(world, start, world_chance(world, 0.15) ? NEVER : draw_length(world), side, others);
    else if (kind <= 46 && others) add_cut(world, start, draw_length(world), side, draw_few(world, others));
    else if (kind <= 52) add_power_loss(world, start, side);
    else if (kind <= 66) add_fault(world, FAULT_PAUSE, start, draw_length(world), draw_few(world, frail));
    else if (kind <= 86) add_fault(world, FAULT_KILL, start, 0, draw_few(world, frail));
    else if (kind <= 92) add_fault(world, FAULT_LEAVE, start, 0, draw_few(world, frail));
    else add_fault(world, FAULT_ABORT, start, 0, draw_subset(world, all_processes(world), 1));
}

/* A later fault tends to come with an earlier one, or at its end, or while the ranks recover from it. */
static int64_t draw_next_start(struct world *world) {
    const struct schedule *schedule = &world->schedule;
    const struct fault *earlier = &schedule->faults[draw(world, 0, schedule->fault_count - 1)];
    int64_t soon = world_between(world, 0, 10 * schedule->longest_delay_ns + 30 * NS_PER_MS);
    int64_t start = earlier->kind == FAULT_JOIN ? earlier->end : earlier->start;
    switch (draw(world, 1, 5)) {
    case 1: return start + soon;
    case 2: return (earlier->end == NEVER ? start : earlier->end) + soon;
    case 3: return start + part_of_limit(world, 98, 110) + soon;
    default: return start + part_of_limit(world, 0, 130);
    }
}

static void add_many_faults(struct world *world, int64_t start) {
    bool anywhere = world_chance(world, 0.3);
    uint64_t weak = anywhere ? all_hosts(world) : draw_few(world, draw_side(world));
    uint64_t frail =
        processes_on(&world->schedule, weak) | draw_subset(world, all_processes(world), draw(world, 0, 1));
    for (int faults = draw(world, 1, 6), joins = 0; faults > 0; faults--) {
        if (joins < 2 && world_chance(world, 0.2)) add_join(world, start), joins++;
        add_any_fault(world, start, weak, anywhere ? all_processes(world) : frail);
        start = draw_next_start(world);
    }
}

/* A cut spoils the links of its smaller side, or of both sides if some hosts still reach both. */
static uint64_t spoilt_by(const struct world *world, const struct fault *fault) {
    const struct schedule *schedule = &world->schedule;
    if (fault->kind == FAULT_ABORT) return 0;
    if (fault->kind != FAULT_CUT) return fault->from;
    uint64_t from = processes_on(schedule, fault->from), to = processes_on(schedule, fault->to);
    if ((fault->from | fault->to) != all_hosts(world)) return from | to;
    int excess = count_of_set(from) - count_of_set(to);
    return excess > 0 || (excess == 0 && from & 1) ? to : from;
}

/* Ranks that join count against the majority, and so do those that end, since the proof may be cut off. */
static uint64_t find_majority(const struct world *world) {
    const struct schedule *schedule = &world->schedule;
    uint64_t good = all_processes(world);
    for (int i = 0; i < schedule->fault_count; i++) good &= ~spoilt_by(world, &schedule->faults[i]);
    int excess = 2 * count_of_set(good) - schedule->processes;
    return excess > 0 || (excess == 0 && good & 1 && schedule->processes == schedule->size) ? good : 0;
}

void schedule_generate(struct world *world) {
    struct schedule *schedule = &world->schedule;
    draw_job(world);
    draw_network(world);
    schedule->named_by = NEVER;
    int64_t start = 3 * schedule_forming_ns(schedule) + part_of_limit(world, schedule->loss > 0 ? 30 : 0, 40);
    int kind = draw(world, 1, 100);
    uint64_t side = draw_side(world);
    if (kind <= 8) add_single_fault(world, start);
    else if (kind <= 25) add_short_outages(world, start);
    else if (kind <= 45) add_cut(world, start, draw_length(world), side, all_hosts(world) & ~side);
    else add_many_faults(world, start);
    if (!schedule->must_go_on) schedule->must_go_on = find_majority(world);
}

void schedule_print(const struct world *world) {
    static const char *const NAMES[] = {"cut of hosts", "pause of", "kill of",
                                        "leaving of",   "abort by", "joining of"};
    const struct schedule *schedule = &world->schedule;
    FILE *out = world->trace;
    if (!out) return;
    fprintf(out, "%d ranks, silence limit %.2f s, delay up to %.4f s, loss %g%%. Sets are bit masks.\nhosts:",
            schedule->size, seconds_of(schedule->silence_ns), seconds_of(schedule->longest_delay_ns),
            100 * schedule->loss);
    for (int id = 0; id < schedule->processes; id++) fprintf(out, " %d", schedule->host_of[id]);
    fprintf(out, "\nmust go on: %#" PRIx64 "\n", schedule->must_go_on);
    for (const struct fault *fault = schedule->faults; fault < schedule->faults + schedule->fault_count;
         fault++) {
        fprintf(out, "at %.4f s: %s %#" PRIx64, seconds_of(fault->start), NAMES[fault->kind], fault->from);
        if (fault->kind == FAULT_CUT)
            fprintf(out, " %s %#" PRIx64 "%s", fault->one_way ? "towards" : "from", fault->to,
                    fault->refuses ? ", with refusals" : "");
        if (fault->end == NEVER) fputs(", for good", out);
        else if (fault->end > fault->start) fprintf(out, ", until %.4f s", seconds_of(fault->end));
        fputc('\n', out);
    }
}
