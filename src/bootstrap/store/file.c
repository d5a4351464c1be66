/* A store that is one file on a shared disk. The file appears atomically, by a rename, so it needs no lock,
 * which many network file systems lack. Only its owner can read it, because the unique id holds the token. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/path.h"
#include "bootstrap/store/store.h"
#include "os/fd.h"

static const char SETTING[] = "GRADSYNC_STORE_FILE", FILE_MAGIC[16] = "gradsync store\n";

struct store_file_contents {
    char magic[sizeof FILE_MAGIC];
    struct unique_id unique_id;
};

/* An NFS client caches that a file was missing, until the folder is opened again. */
static void refresh_folder(const char *path) {
    char folder[SETTING_TEXT_MAX];
    path_folder(path, folder, sizeof folder);
    int fd = FD_OPEN(open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    fd_close(&fd);
}

static gsync_status refuse(const char *path) {
    return FAIL(GSYNC_ERR_ARGUMENT, "%s: %s holds something else: name a file that does not exist", SETTING,
                path);
}

static gsync_status read_file(struct store *store, struct unique_id *unique_id) {
    const char *path = store->config->file;
    struct stat file;
    refresh_folder(path);
    struct store_file_contents contents;
    if (stat(path, &file) == 0 && S_ISREG(file.st_mode) && file.st_size != sizeof contents)
        return file.st_size ? refuse(path) : GSYNC_OK; /* mktemp leaves it empty */
    size_t bytes;
    /* Some shared disks cannot keep a file private. We accept them if the job has a secret, since the token
     * alone then admits nobody. */
    unsigned rules = FILE_OPTIONAL | (store->config->secrecy == SECRET_MISSING ? FILE_PRIVATE : 0);
    TRY(secret_read_file(SETTING, path, rules, &contents, sizeof contents, &bytes));
    if (bytes == 0) return GSYNC_OK;
    if (bytes == sizeof contents && memcmp(contents.magic, FILE_MAGIC, sizeof FILE_MAGIC) == 0 &&
        store_parse_id(&contents.unique_id, sizeof contents.unique_id, unique_id))
        return GSYNC_OK;
    return refuse(path);
}

static gsync_status publish_file(struct store *store, const struct unique_id *unique_id) {
    const char *path = store->config->file;
    struct store_file_contents contents = {.unique_id = *unique_id};
    struct unique_id stale;
    TRY(read_file(store, &stale)); /* never replace a file of the user's */
    memcpy(contents.magic, FILE_MAGIC, sizeof FILE_MAGIC);

    char temporary[SETTING_TEXT_MAX + 32];
    snprintf(temporary, sizeof temporary, "%s.%016" PRIx64, path,
             secret_digest(unique_id, sizeof *unique_id));
    int fd = FD_OPEN(open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
    if (fd < 0) return FAIL_ERRNO("%s: cannot create %s", SETTING, path);
    errno = ENOSPC; /* what a short write means */
    bool written = write(fd, &contents, sizeof contents) == sizeof contents;
    fd_close(&fd);
    store->published = written && rename(temporary, path) == 0;
    if (store->published) return GSYNC_OK;
    gsync_status status = FAIL_ERRNO("%s: cannot write %s", SETTING, path);
    unlink(temporary);
    return status;
}

static void remove_file(struct store *store) {
    if (store->published) unlink(store->config->file);
}

const struct store_calls STORE_IN_FILE = {publish_file, read_file, remove_file};
