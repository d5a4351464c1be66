#ifndef BASE_PATH_H
#define BASE_PATH_H

#include <stdio.h>
#include <string.h>

/* Writes the folder that holds `path`, as "a/b/." or ".". That needs at most one byte more than `path` does.
 */
static inline void path_folder(const char *path, char *folder, size_t size) {
    const char *slash = strrchr(path, '/');
    snprintf(folder, size, "%.*s.", slash ? (int)(slash - path + 1) : 0, path);
}

#endif
