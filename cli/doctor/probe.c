#include "doctor/probe.h"

#include <gradsync/collectives.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "bench/pattern.h"
#include "failure.h"

/* Messages grow until one takes a while, so that a slow link is not tested for long. */
enum {
    TAG = 0,
    SMALL_BYTES = 8,
    FIRST_BYTES = 64 << 10,
    MOST_BYTES = 4 << 20,
    SMALL_TRIPS = 10,
    LARGE_TRIPS = 3
};
#define LONG_ENOUGH_NS (50 * NS_PER_MS)

/* A message crosses the link three times, as RTS, CTS and data, and an echo is two messages. */
enum { ROUND_TRIPS_OF_AN_ECHO = 3 };

struct link_probe {
    gsync_group *group;
    int peer;
    struct pattern pattern;
    char *out, *back;
};

static void expect_link(const struct link_probe *probe, gsync_status status) {
    if (status != GSYNC_OK)
        die("the link from rank %d to rank %d failed: %s", gsync_rank(probe->group), probe->peer,
            gsync_last_error());
}

static void send_bytes(const struct link_probe *probe, const void *data, size_t bytes) {
    expect_link(probe, gsync_send(probe->group, data, bytes, GSYNC_U8, probe->peer, TAG));
}

static void receive_bytes(const struct link_probe *probe, void *data, size_t bytes) {
    expect_link(probe, gsync_recv(probe->group, data, bytes, GSYNC_U8, probe->peer, TAG, NULL));
}

/* Returns how long this thread has waited in the run queue, or 0 if the kernel does not say. */
static int64_t queued_ns(void) {
    char line[128] = "", *second;
    FILE *file = fopen("/proc/thread-self/schedstat", "re");
    if (!file) return 0;
    if (!fgets(line, sizeof line, file)) *line = '\0';
    fclose(file);
    strtoll(line, &second, 10);
    return strtoll(second, NULL, 10);
}

/* Each message is announced by its size. Size 0 ends them. */
static void echo_messages(const struct link_probe *probe) {
    for (;;) {
        uint64_t bytes = 0;
        receive_bytes(probe, &bytes, sizeof bytes);
        if (bytes == 0 || bytes > MOST_BYTES) return;
        receive_bytes(probe, probe->back, bytes);
        send_bytes(probe, probe->back, bytes);
    }
}

static void echo(const struct link_probe *probe) {
    int64_t before = queued_ns();
    echo_messages(probe);
    int64_t queued = queued_ns() - before;
    send_bytes(probe, &queued, sizeof queued);
}

/* The fastest of several trips shows the link itself, since other load only adds time. */
static double best_echo_ns(const struct link_probe *probe, uint64_t bytes, int trips) {
    double best = INFINITY;
    for (int trip = 0; trip < trips; trip++) {
        pattern_fill(&probe->pattern, 0, trip, bytes, probe->out);
        send_bytes(probe, &bytes, sizeof bytes);
        int64_t begin = clock_ns();
        send_bytes(probe, probe->out, bytes);
        receive_bytes(probe, probe->back, bytes);
        best = fmin(best, (double)(clock_ns() - begin));
        if (!pattern_matches(&probe->pattern, 0, trip, bytes, probe->back))
            die("the link from rank %d to rank %d changed the data", gsync_rank(probe->group), probe->peer);
    }
    return best;
}

static struct link_speed time_echoes(const struct link_probe *probe) {
    int64_t begin = clock_ns(), before = queued_ns(), peer_queued = 0;
    double small_ns = best_echo_ns(probe, SMALL_BYTES, SMALL_TRIPS), large_ns;
    uint64_t bytes = FIRST_BYTES, end = 0;
    while ((large_ns = best_echo_ns(probe, bytes, LARGE_TRIPS)) < small_ns + LONG_ENOUGH_NS &&
           bytes < MOST_BYTES)
        bytes *= 4;
    send_bytes(probe, &end, sizeof end);
    receive_bytes(probe, &peer_queued, sizeof peer_queued);
    bool starved = queued_ns() - before + peer_queued > (clock_ns() - begin) / 2;
    /* The bandwidth leaves out the trips, unless noise has made them seem nearly all of the time. */
    double moving_ns = fmax(large_ns - small_ns, large_ns / 10);
    return (struct link_speed){small_ns / ROUND_TRIPS_OF_AN_ECHO / NS_PER_US,
                               2 * (double)bytes / moving_ns * NS_PER_S, starved};
}

struct link_speed probe_link(gsync_group *group, int peer) {
    struct link_probe probe = {group, peer, .out = allocate(MOST_BYTES, 1), .back = allocate(MOST_BYTES, 1)};
    pattern_init(GSYNC_U8, 1, &probe.pattern);
    struct link_speed speed = {0};
    if (gsync_rank(group) < peer) speed = time_echoes(&probe);
    else echo(&probe);
    free(probe.out);
    free(probe.back);
    return speed;
}
