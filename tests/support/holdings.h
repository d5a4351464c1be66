/* What a process holds that a group might fail to give back. */
#ifndef SUPPORT_HOLDINGS_H
#define SUPPORT_HOLDINGS_H

#include <dirent.h>
#include <stdio.h>

#include "base/clock.h"
#include "support/ranks.h"

struct holdings {
    int descriptors, threads, shared_mappings;
};

/* Without "." and "..". */
static inline int entries_in(const char *folder) {
    DIR *listing = opendir(folder);
    CHECK(listing);
    int count = 0;
    while (readdir(listing)) count++;
    closedir(listing);
    return count - 2;
}

static inline struct holdings holdings_now(void) {
    struct holdings held = {entries_in("/proc/self/fd"), entries_in("/proc/self/task"), 0};
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    for (char line[512]; fgets(line, sizeof line, maps);)
        held.shared_mappings += strstr(line, "memfd:gradsync") != NULL;
    fclose(maps);
    return held;
}

/* A joined thread stays listed for a moment. */
static inline bool holdings_return_to(struct holdings before) {
    for (int i = 0; i < 1000; i++, clock_sleep(NS_PER_MS)) {
        struct holdings now = holdings_now();
        if (memcmp(&now, &before, sizeof now) == 0) return true;
    }
    return false;
}

#endif
