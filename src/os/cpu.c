#include "os/cpu.h"

#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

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

void cpu_affinity(struct cpu_mask *mask) {
    if (sched_getaffinity(0, sizeof mask->set, &mask->set) != 0) memset(mask, 0xff, sizeof *mask);
}

void cpu_mask_merge(struct cpu_mask *mask, const struct cpu_mask *other) {
    CPU_OR(&mask->set, &mask->set, &other->set);
}

int cpu_count(const struct cpu_mask *mask, double quota) {
    return (int)fmax(1, fmin(CPU_COUNT(&mask->set), quota));
}

int cpu_usable(void) {
    struct cpu_mask mask;
    cpu_affinity(&mask);
    return cpu_count(&mask, cpu_quota());
}

gsync_status cpu_pin(pthread_t thread, int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (pthread_setaffinity_np(thread, sizeof set, &set) == 0) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "cannot pin a thread to core %d: this process has no such core", cpu);
}

void cpu_request_short_slices(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {0};
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 ||
        attributes.policy != SCHED_OTHER)
        return;
    attributes.runtime = 300 * NS_PER_US;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}
