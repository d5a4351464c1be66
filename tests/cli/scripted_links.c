/* The doctor's link test on real ranks, with scripted measurements in place of probe.c. The argument
 * 0-2=900,10 makes the first round trip between ranks 0 and 2 take 900 us, and all later ones 10. Bandwidth
 * is in inverse proportion. A minus sign marks a test in which the ranks were starved of cores. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "doctor/link_checks.h"
#include "doctor/probe.h"
#include "failure.h"

static const double USUAL_US = 8000;

static char **script;

static double next_round_trip_us(int rank, int peer) {
    char pair[32];
    int length = snprintf(pair, sizeof pair, "%d-%d=", rank, peer);
    for (char **line = script; *line; line++) {
        if (strncmp(*line, pair, length) != 0) continue;
        char *first = *line + length, *rest;
        double us = strtod(first, &rest);
        if (*rest) memmove(first, rest + 1, strlen(rest + 1) + 1);
        return us;
    }
    return USUAL_US;
}

struct link_speed probe_link(gsync_group *group, int peer) {
    double us = next_round_trip_us(gsync_rank(group), peer);
    return (struct link_speed){fabs(us), 1e12 / fabs(us), .starved = us < 0};
}

int main(__attribute__((unused)) int argc, char **argv) {
    script = argv + 1;
    gsync_group *group;
    check(gsync_group_create(NULL, &group));
    link_checks_run(group);
    gsync_group_destroy(group);
    return EXIT_SUCCESS;
}
