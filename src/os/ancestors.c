#include "os/ancestors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* "self" is right even where /proc belongs to another pid namespace than getpid does. */
static FILE *open_entry(int pid, const char *entry) {
    char path[64];
    if (pid == PROCESS_SELF) snprintf(path, sizeof path, "/proc/self/%s", entry);
    else snprintf(path, sizeof path, "/proc/%d/%s", pid, entry);
    return fopen(path, "re");
}

int process_parent(int pid) {
    static const char KEY[] = "PPid:";
    FILE *status = open_entry(pid, "status");
    if (!status) return 0;
    char line[256];
    long parent = 0;
    while (!parent && fgets(line, sizeof line, status))
        if (strncmp(line, KEY, strlen(KEY)) == 0) parent = strtol(line + strlen(KEY), NULL, 10);
    fclose(status);
    return (int)parent;
}

static bool holds_variable(FILE *environment, const char *name, const char *value) {
    char *entry = NULL;
    size_t capacity = 0, length = strlen(name);
    bool found = false;
    while (!found && getdelim(&entry, &capacity, '\0', environment) > 0)
        found =
            strncmp(entry, name, length) == 0 && entry[length] == '=' && !strcmp(entry + length + 1, value);
    free(entry);
    return found;
}

bool process_started_with(int pid, const char *const *names, size_t count) {
    FILE *environment = open_entry(pid, "environ");
    if (!environment) return false;
    bool same = true;
    for (size_t i = 0; i < count && same; i++) {
        const char *value = names[i] ? getenv(names[i]) : NULL;
        if (value)
            same = fseek(environment, 0, SEEK_SET) == 0 && holds_variable(environment, names[i], value);
    }
    fclose(environment);
    return same;
}
