#include "os/cpu.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Reads up to two numbers from a file. What is missing or not a number ("max") becomes 0. */
static void read_numbers(const char *mount, const char *group, const char *file, double numbers[2]) {
    char path[2 * PATH_MAX], line[128] = "";
    snprintf(path, sizeof path, "%s%s/%s", mount, group, file);
    FILE *stream = fopen(path, "re");
    if (stream) {
        if (!fgets(line, sizeof line, stream)) line[0] = '\0';
        fclose(stream);
    }
    char *rest;
    numbers[0] = (double)strtoll(line, &rest, 10);
    numbers[1] = (double)strtoll(rest, NULL, 10);
}

static double quota_of(const char *mount, const char *group, bool unified) {
    double quota[2], period[2];
    if (unified) {
        read_numbers(mount, group, "cpu.max", quota);
    } else {
        char controller[PATH_MAX];
        snprintf(controller, sizeof controller, "%s/cpu", mount);
        read_numbers(controller, group, "cpu.cfs_quota_us", quota);
        read_numbers(controller, group, "cpu.cfs_period_us", period);
        quota[1] = period[0];
    }
    return quota[0] > 0 && quota[1] > 0 ? quota[0] / quota[1] : INFINITY;
}

/* A quota on any ancestor binds too. Inside a container only the root may exist. */
static double tightest_quota(const char *mount, char *group, bool unified) {
    double tightest = quota_of(mount, group, unified);
    for (char *slash; (slash = strrchr(group, '/'));) {
        *slash = '\0';
        tightest = fmin(tightest, quota_of(mount, group, unified));
    }
    return tightest;
}

static bool lists_cpu(char *controllers) {
    for (char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, "cpu") == 0) return true;
    return false;
}

double cpu_quota_in(const char *mount, const char *list) {
    double tightest = INFINITY;
    FILE *stream = fopen(list, "re");
    if (!stream) return tightest;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, stream)) { /* ID:CONTROLLERS:GROUP */
        line[strcspn(line, "\n")] = '\0';
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group) continue;
        bool unified = !*controllers;
        if (unified || lists_cpu(controllers))
            tightest = fmin(tightest, tightest_quota(mount, group, unified));
    }
    fclose(stream);
    return tightest;
}

double cpu_quota(void) { return cpu_quota_in("/sys/fs/cgroup", "/proc/self/cgroup"); }

int cpu_usable(void) {
    cpu_set_t allowed;
    int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
    return (int)fmax(1, fmin(cores, cpu_quota()));
}
