#include "os/ancestors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os/system.h"

enum { ENTRY_PATH_MAX = 64 };

/* "self" is right even where /proc belongs to another pid namespace than getpid does. */
static const char *entry_path(int pid, const char *entry, char path[ENTRY_PATH_MAX]) {
    if (pid == PROCESS_SELF) snprintf(path, ENTRY_PATH_MAX, "/proc/self/%s", entry);
    else snprintf(path, ENTRY_PATH_MAX, "/proc/%d/%s", pid, entry);
    return path;
}

int process_parent(int pid) {
    char path[ENTRY_PATH_MAX];
    return (int)system_read_number(entry_path(pid, "status", path), "PPid:");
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
    char path[ENTRY_PATH_MAX];
    FILE *environment = fopen(entry_path(pid, "environ", path), "re");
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
