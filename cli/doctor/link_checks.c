#include "doctor/link_checks.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "doctor/probe.h"
#include "failure.h"
#include "group/group.h"
#include "order.h"

/* A link is slow if the bar for its kind is so many times faster, in each of its tests. Past ALL_PAIRS_MAX
 * ranks, only the links whose ranks differ in one bit are tested, which are those that an all-reduce uses. */
static const double SLOW_FACTOR = 4, SLOW_LATENCY_US = 5000;
enum { ALL_PAIRS_MAX = 32, RETEST_ROUNDS = 3, RETESTS_MAX = 128, ROWS_MAX = 32 };

enum kind { WITHIN_HOST, BETWEEN_HOSTS, KINDS };

struct pair {
    int low, high;
    enum kind kind;
    struct link_speed speed; /* the best of its tests */
};

struct census {
    gsync_group *group;
    int rank, ranks;
    struct pair *pairs;
    int count;
    struct link_speed bars[KINDS];
};

static int host_of(const gsync_group *group, int rank) {
    const struct health *health = group_health(group);
    return job_member(health->job, health->members[rank])->host;
}

/* Every rank meets the one whose number differs from its own in the bits of `mask`. */
static void test_matching(struct census *census, int mask) {
    struct link_speed own = {0}, *speeds = allocate(census->ranks, sizeof *speeds);
    if ((census->rank ^ mask) < census->ranks) own = probe_link(census->group, census->rank ^ mask);
    check(gsync_allgather(census->group, &own, speeds, sizeof own, GSYNC_U8));
    for (int low = 0; low < census->ranks; low++) {
        int high = low ^ mask;
        if (high < low || high >= census->ranks) continue;
        bool together = host_of(census->group, low) == host_of(census->group, high);
        census->pairs[census->count++] =
            (struct pair){low, high, together ? WITHIN_HOST : BETWEEN_HOSTS, speeds[low]};
    }
    free(speeds);
}

static int most_links_of_a_host(const struct census *census, enum kind kind) {
    int most = 0, *links = allocate(census->ranks, sizeof *links);
    for (const struct pair *pair = census->pairs; pair < census->pairs + census->count; pair++) {
        if (pair->kind != kind) continue;
        int low = host_of(census->group, pair->low), high = host_of(census->group, pair->high);
        if (++links[low] > most) most = links[low];
        if (high != low && ++links[high] > most) most = links[high];
    }
    free(links);
    return most;
}

/* On busy cores a few links are lucky, so the best quarter is passed over; but fewer if that would leave only
 * the links of one host, which may be the slow one. */
static void set_bar(struct census *census, enum kind kind) {
    double *trips = allocate(census->count, sizeof *trips), *rates = allocate(census->count, sizeof *rates);
    int count = 0;
    for (const struct pair *pair = census->pairs; pair < census->pairs + census->count; pair++) {
        if (pair->kind != kind) continue;
        trips[count] = pair->speed.round_trip_us;
        rates[count++] = pair->speed.bytes_a_second;
    }
    qsort(trips, count, sizeof *trips, ascending);
    qsort(rates, count, sizeof *rates, ascending);
    int lucky = count / 4, elsewhere = count - most_links_of_a_host(census, kind);
    if (elsewhere > 0 && lucky >= elsewhere) lucky = elsewhere - 1;
    if (count)
        census->bars[kind] = (struct link_speed){trips[lucky], .bytes_a_second = rates[count - 1 - lucky]};
    free(trips);
    free(rates);
}

static void set_bars(struct census *census) {
    for (int kind = 0; kind < KINDS; kind++) set_bar(census, kind);
}

static bool looks_slow(const struct census *census, const struct pair *pair) {
    const struct link_speed *bar = &census->bars[pair->kind];
    return pair->speed.bytes_a_second * SLOW_FACTOR < bar->bytes_a_second ||
           pair->speed.round_trip_us > bar->round_trip_us * SLOW_FACTOR + SLOW_LATENCY_US;
}

static bool is_slow(const struct census *census, const struct pair *pair) {
    return looks_slow(census, pair) && !pair->speed.starved;
}

static void retest(const struct census *census, struct pair *pair) {
    struct link_speed speed = {0};
    if (census->rank == pair->low || census->rank == pair->high)
        speed = probe_link(census->group, pair->low + pair->high - census->rank);
    check(gsync_broadcast(census->group, &speed, sizeof speed, GSYNC_U8, pair->low));
    pair->speed.round_trip_us = fmin(pair->speed.round_trip_us, speed.round_trip_us);
    pair->speed.bytes_a_second = fmax(pair->speed.bytes_a_second, speed.bytes_a_second);
    pair->speed.starved &= speed.starved;
}

/* Pairs that are tested at once share cores and wires, and other load comes and goes, so one that looks slow
 * gets turns alone. What they show may raise the bar for the rest. */
static void retest_slow_links(struct census *census) {
    for (int round = 0, retests = 0; round < RETEST_ROUNDS; round++) {
        for (int i = 0; i < census->count && retests < RETESTS_MAX; i++)
            if (looks_slow(census, &census->pairs[i])) retest(census, &census->pairs[i]), retests++;
        set_bars(census);
    }
}

static int slowest_first(const void *left, const void *right) {
    return ascending(&((const struct pair *)left)->speed.bytes_a_second,
                     &((const struct pair *)right)->speed.bytes_a_second);
}

static void print_table(const struct census *census) {
    printf("  %6s %6s  %-14s %14s %10s\n", "rank", "rank", "where", "round trip us", "MB/s");
    for (int i = 0; i < census->count && i < ROWS_MAX; i++) {
        const struct pair *pair = &census->pairs[i];
        const char *mark = pair->speed.starved ? "  busy cores" : "  SLOW";
        printf("  %6d %6d  %-14s %14.1f %10.1f%s\n", pair->low, pair->high,
               pair->kind == WITHIN_HOST ? "within a host" : "between hosts", pair->speed.round_trip_us,
               pair->speed.bytes_a_second / 1e6, looks_slow(census, pair) ? mark : "");
    }
    if (census->count > ROWS_MAX) printf("  and %d faster links\n", census->count - ROWS_MAX);
}

/* A rank is to blame if it has several links of a kind, and all are slow. */
static void print_verdict(const struct census *census) {
    struct tally {
        int links, slow;
    }(*tallies)[KINDS] = allocate(census->ranks, sizeof *tallies);
    int slow_links = 0;
    for (const struct pair *pair = census->pairs; pair < census->pairs + census->count; pair++) {
        bool slow = is_slow(census, pair);
        struct tally *low = &tallies[pair->low][pair->kind], *high = &tallies[pair->high][pair->kind];
        low->links++, low->slow += slow;
        high->links++, high->slow += slow;
        slow_links += slow;
    }
    printf("All %d ranks are reachable. Links tested: %d; slow: %d.\n", census->ranks, census->count,
           slow_links);
    for (int rank = 0; rank < census->ranks; rank++)
        for (int kind = 0; kind < KINDS; kind++) {
            char who[RANK_TEXT_MAX];
            if (tallies[rank][kind].links > 1 && tallies[rank][kind].slow == tallies[rank][kind].links)
                printf("%s is slow on all its links %s.\n",
                       health_describe(group_health(census->group), rank, who),
                       kind == WITHIN_HOST ? "within its host" : "to other hosts");
        }
    free(tallies);
}

void links_test(gsync_group *group) {
    struct census census = {group, gsync_rank(group), .ranks = gsync_world_size(group)};
    census.pairs = allocate((size_t)census.ranks * ALL_PAIRS_MAX / 2, sizeof *census.pairs);
    for (int mask = 1; mask < 2 * census.ranks; mask += census.ranks <= ALL_PAIRS_MAX ? 1 : mask)
        test_matching(&census, mask);
    set_bars(&census);
    retest_slow_links(&census);
    if (census.rank == 0) {
        qsort(census.pairs, census.count, sizeof *census.pairs, slowest_first);
        print_table(&census);
        print_verdict(&census);
    }
    free(census.pairs);
}
