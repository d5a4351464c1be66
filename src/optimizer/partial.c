#include "optimizer/partial.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "os/fd.h"

static const char SUFFIX[] = ".partial";

/* On a file system without locks, a file counts as abandoned once it has not been written for this long. */
enum { ABANDONED_AFTER_S = 3600, TOKEN_DIGITS = 16 };

char *partial_name(const char *target) {
    char *name;
    return asprintf(&name, "%s.%0*" PRIx64 "%s", target, TOKEN_DIGITS, process_token(), SUFFIX) < 0 ? NULL
                                                                                                    : name;
}

/* Another job may take the new file for abandoned before it is locked, so we then start again. */
int partial_create(const char *name, mode_t mode) {
    for (;;) {
        int fd = FD_OPEN(open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
        if (fd < 0) return -1;
        bool is_taken = flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
        if (!is_taken && !(access(name, F_OK) != 0 && errno == ENOENT)) return fd;
        unlink(name);
        fd_close(&fd);
    }
}

static bool is_partial_of(const char *entry, const char *base) {
    size_t length = strlen(base);
    if (strncmp(entry, base, length) != 0 || entry[length] != '.') return false;
    const char *token = entry + length + 1;
    return strspn(token, "0123456789abcdef") == TOKEN_DIGITS && strcmp(token + TOKEN_DIGITS, SUFFIX) == 0;
}

static void remove_if_abandoned(int folder, const char *entry) {
    struct stat info;
    int fd = FD_OPEN(openat(folder, entry, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    if (fd >= 0 && fstat(fd, &info) == 0 && S_ISREG(info.st_mode) &&
        (flock(fd, LOCK_SH | LOCK_NB) == 0 ||
         (errno != EWOULDBLOCK && time(NULL) - info.st_mtime > ABANDONED_AFTER_S)))
        unlinkat(folder, entry, 0);
    fd_close(&fd);
}

void partial_remove_abandoned(const char *target) {
    const char *slash = strrchr(target, '/'), *base = slash ? slash + 1 : target;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s.", (int)(base - target), target);
    DIR *folder = opendir(path);
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (is_partial_of(entry->d_name, base)) remove_if_abandoned(dirfd(folder), entry->d_name);
    closedir(folder);
}
