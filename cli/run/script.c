#include "run/script.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "failure.h"

/* Opens the file that execvp would run. */
static FILE *open_command(const char *command) {
    if (strchr(command, '/')) return fopen(command, "re");
    for (const char *folder = getenv("PATH"); folder && *folder; folder += *folder == ':') {
        char path[PATH_MAX];
        int length = (int)strcspn(folder, ":");
        snprintf(path, sizeof path, "%.*s%s%s", length, folder, length ? "/" : "", command);
        if (access(path, X_OK) == 0) return fopen(path, "re");
        folder += length;
    }
    return NULL;
}

void script_explain_failure(const char *command, bool not_found) {
    char line[PATH_MAX];
    FILE *file = open_command(command);
    if (!file) return;
    if (!fgets(line, sizeof line, file)) *line = '\0';
    fclose(file);
    if (strncmp(line, "\xef\xbb\xbf#!", 5) == 0)
        complain("%s has a byte order mark before its #!: save it as UTF-8 without one", command);
    if (!not_found || strncmp(line, "#!", 2) != 0) return;
    bool has_crlf = strchr(line, '\r');
    const char *interpreter = strtok(line + 2, " \t\n");
    if (has_crlf) complain("%s has Windows (CRLF) line ends: convert it with dos2unix", command);
    else if (interpreter && access(interpreter, F_OK) != 0)
        complain("%s exists, but its interpreter %s does not", command, interpreter);
}
