#include "doctor/link_checks.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "doctor/probe.h"
#include "failure.h"
#include "group/group.h"
#include "order.h"

/* A link is slow if the baseline for its kind is so many times faster, in each of its tests. Past
 * ALL_PAIRS_MAX ranks, only the links whose ranks differ in one bit are tested, which are those that an
 * all-reduce uses. */
static const double SLOW_FACTOR = 4, SLOW_LATENCY_US = 5000;
enum { ALL_PAIRS_MAX = 32, RETEST_ROUNDS = 3, RETESTS_MAX = 128, ROWS_MAX = 32 };

enum link_locality { WITHIN_HOST, BETWEEN_HOSTS, KINDS };

struct tested_link {
    int low, high;
    enum link_locality kind;
    struct link_speed speed; /* the best of its tests */
};

struct link_report {
    gsync_group *group;
    int rank, ranks;
    struct tested_link *pairs;
    int count;
    struct link_speed baselines[KINDS];
};

static int host_of(const gsync_group *group, int rank) {
    const struct health *health = group_health(group);
    return job_member(health->job, health->members[rank])->host;
}

/* Every rank tests its link to the rank whose number differs from its own in the bits of `mask`. */
static void test_matching(struct link_report *report, int mask) {
    struct link_speed own = {0}, *speeds = allocate(report->ranks, sizeof *speeds);
    if ((report->rank ^ mask) < report->ranks) own = probe_link(report->group, report->rank ^ mask);
    check(gsync_allgather(report->group, &own, speeds, sizeof own, GSYNC_U8));
    for (int low = 0; low < report->ranks; low++) {
        int high = low ^ mask;
        if (high < low || high >= report->ranks) continue;
        bool together = host_of(report->group, low) == host_of(report->group, high);
        report->pairs[report->count++] =
            (struct tested_link){low, high, together ? WITHIN_HOST : BETWEEN_HOSTS, speeds[low]};
    }
    free(speeds);
}

static int most_links_of_a_host(const struct link_report *report, enum link_locality kind) {
    int most = 0, *links = allocate(report->ranks, sizeof *links);
    for (const struct tested_link *pair = report->pairs; pair < report->pairs + report->count; pair++) {
        if (pair->kind != kind) continue;
        int low = host_of(report->group, pair->low), high = host_of(report->group, pair->high);
        if (++links[low] > most) most = links[low];
        if (high != low && ++links[high] > most) most = links[high];
    }
    free(links);
    return most;
}

/* The baseline is the upper quartile, because on busy cores a few links are fast by chance. Fewer are passed
 * over if that would leave only the links of one host, which may be the slow one. */
static void set_baseline(struct link_report *report, enum link_locality kind) {
    double *trips = allocate(report->count, sizeof *trips), *rates = allocate(report->count, sizeof *rates);
    int count = 0;
    for (const struct tested_link *pair = report->pairs; pair < report->pairs + report->count; pair++) {
        if (pair->kind != kind) continue;
        trips[count] = pair->speed.round_trip_us;
        rates[count++] = pair->speed.bytes_a_second;
    }
    qsort(trips, count, sizeof *trips, ascending);
    qsort(rates, count, sizeof *rates, ascending);
    int outliers = count / 4, elsewhere = count - most_links_of_a_host(report, kind);
    if (elsewhere > 0 && outliers >= elsewhere) outliers = elsewhere - 1;
    if (count)
        report->baselines[kind] =
            (struct link_speed){trips[outliers], .bytes_a_second = rates[count - 1 - outliers]};
    free(trips);
    free(rates);
}

static void set_baselines(struct link_report *report) {
    for (int kind = 0; kind < KINDS; kind++) set_baseline(report, kind);
}

static bool looks_slow(const struct link_report *report, const struct tested_link *pair) {
    const struct link_speed *baseline = &report->baselines[pair->kind];
    return pair->speed.bytes_a_second * SLOW_FACTOR < baseline->bytes_a_second ||
           pair->speed.round_trip_us > baseline->round_trip_us * SLOW_FACTOR + SLOW_LATENCY_US;
}

static bool is_slow(const struct link_report *report, const struct tested_link *pair) {
    return looks_slow(report, pair) && !pair->speed.starved;
}

static void retest(const struct link_report *report, struct tested_link *pair) {
    struct link_speed speed = {0};
    if (report->rank == pair->low || report->rank == pair->high)
        speed = probe_link(report->group, pair->low + pair->high - report->rank);
    check(gsync_broadcast(report->group, &speed, sizeof speed, GSYNC_U8, pair->low));
    pair->speed.round_trip_us = fmin(pair->speed.round_trip_us, speed.round_trip_us);
    pair->speed.bytes_a_second = fmax(pair->speed.bytes_a_second, speed.bytes_a_second);
    pair->speed.starved &= speed.starved;
}

/* Pairs that are tested at once share cores and wires, and other load comes and goes, so one that looks slow
 * is tested again alone. The new result may raise the baseline for the rest. */
static void retest_slow_links(struct link_report *report) {
    for (int round = 0, retests = 0; round < RETEST_ROUNDS; round++) {
        for (int i = 0; i < report->count && retests < RETESTS_MAX; i++)
            if (looks_slow(report, &report->pairs[i])) retest(report, &report->pairs[i]), retests++;
        set_baselines(report);
    }
}

static int slowest_first(const void *left, const void *right) {
    return ascending(&((const struct tested_link *)left)->speed.bytes_a_second,
                     &((const struct tested_link *)right)->speed.bytes_a_second);
}

static void print_table(const struct link_report *report) {
    printf("  %6s %6s  %-14s %14s %10s\n", "rank", "rank", "where", "round trip us", "MB/s");
    for (int i = 0; i < report->count && i < ROWS_MAX; i++) {
        const struct tested_link *pair = &report->pairs[i];
        const char *mark = pair->speed.starved ? "  busy cores" : "  SLOW";
        printf("  %6d %6d  %-14s %14.1f %10.1f%s\n", pair->low, pair->high,
               pair->kind == WITHIN_HOST ? "within a host" : "between hosts", pair->speed.round_trip_us,
               pair->speed.bytes_a_second / 1e6, looks_slow(report, pair) ? mark : "");
    }
    if (report->count > ROWS_MAX) printf("  and %d faster links\n", report->count - ROWS_MAX);
}

/* A rank is to blame if it has several links of a kind, and all are slow. */
static void print_verdict(const struct link_report *report) {
    struct slow_count {
        int links, slow;
    }(*counts)[KINDS] = allocate(report->ranks, sizeof *counts);
    int slow_links = 0;
    for (const struct tested_link *pair = report->pairs; pair < report->pairs + report->count; pair++) {
        bool slow = is_slow(report, pair);
        struct slow_count *low = &counts[pair->low][pair->kind], *high = &counts[pair->high][pair->kind];
        low->links++, low->slow += slow;
        high->links++, high->slow += slow;
        slow_links += slow;
    }
    printf("All %d ranks are reachable. Links tested: %d; slow: %d.\n", report->ranks, report->count,
           slow_links);
    for (int rank = 0; rank < report->ranks; rank++)
        for (int kind = 0; kind < KINDS; kind++) {
            char who[RANK_TEXT_MAX];
            if (counts[rank][kind].links > 1 && counts[rank][kind].slow == counts[rank][kind].links)
                printf("%s is slow on all its links %s.\n",
                       printable(health_describe(group_health(report->group), rank, who)),
                       kind == WITHIN_HOST ? "within its host" : "to other hosts");
        }
    free(counts);
}

void link_checks_run(gsync_group *group) {
    struct link_report report = {group, gsync_rank(group), .ranks = gsync_world_size(group)};
    report.pairs = allocate((size_t)report.ranks * ALL_PAIRS_MAX / 2, sizeof *report.pairs);
    for (int mask = 1; mask < 2 * report.ranks; mask += report.ranks <= ALL_PAIRS_MAX ? 1 : mask)
        test_matching(&report, mask);
    set_baselines(&report);
    retest_slow_links(&report);
    if (report.rank == 0) {
        qsort(report.pairs, report.count, sizeof *report.pairs, slowest_first);
        print_table(&report);
        print_verdict(&report);
    }
    free(report.pairs);
}
