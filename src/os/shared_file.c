#include "os/shared_file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file_limit.h"
#include "base/types.h"
#include "os/pages.h"
#include "os/process_lock.h"

struct shared_file {
    struct shared_file *next;
    dev_t device;
    ino_t inode;
    int fd, references;
    void *mapping;
    size_t mapped;
};

static struct process_lock lock;
static struct shared_file *files;

static void lock_files(void) {
    if (process_lock(&lock)) files = NULL;
}

/* Takes a reference to the file's entry, and adds one with `fd` if there is none. Returns NULL if memory ran
 * out. */
static struct shared_file *find_or_add(int fd, const struct stat *about) {
    lock_files();
    struct shared_file *file = files;
    while (file && (file->inode != about->st_ino || file->device != about->st_dev)) file = file->next;
    if (!file && (file = malloc(sizeof *file))) {
        *file = (struct shared_file){files, about->st_dev, about->st_ino, .fd = fd};
        files = file;
    }
    if (file) file->references++;
    process_unlock(&lock);
    return file;
}

gsync_status shared_file_adopt(int fd, struct shared_file **file) {
    struct stat about;
    struct shared_file *found = fstat(fd, &about) == 0 ? find_or_add(fd, &about) : NULL;
    if (!found || found->fd != fd) fd_close(&fd);
    if (!found) return FAIL_ERRNO("cannot take over shared memory");
    *file = found;
    return GSYNC_OK;
}

gsync_status shared_file_create(size_t bytes, struct shared_file **file) {
    int fd = FD_OPEN(memfd_create("gradsync", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0) return FAIL_ERRNO("cannot create shared memory");
    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);
    struct shared_file *created;
    TRY(shared_file_adopt(fd, &created));
    gsync_status status = shared_file_grow(created, bytes);
    if (status == GSYNC_OK) *file = created;
    else shared_file_release(created);
    return status;
}

void shared_file_release(struct shared_file *file) {
    if (!file) return;
    lock_files();
    bool last = --file->references == 0;
    for (struct shared_file **at = &files; last && *at; at = &(*at)->next) {
        if (*at != file) continue;
        *at = file->next;
        break;
    }
    process_unlock(&lock);
    if (!last) return;
    if (file->mapping) munmap(file->mapping, file->mapped);
    fd_close(&file->fd);
    free(file);
}

int shared_file_descriptor(const struct shared_file *file) { return file->fd; }

gsync_status shared_file_grow(struct shared_file *file, uint64_t bytes) {
    if (is_past_file_limit(bytes))
        return FAIL(GSYNC_ERR_MEMORY,
                    "shared memory would pass the limit on file size: raise it with ulimit -f");
    return ftruncate(file->fd, (off_t)bytes) == 0 ? GSYNC_OK : FAIL_ERRNO("cannot grow shared memory");
}

void shared_file_discard(const struct shared_file *file, uint64_t offset, size_t bytes) {
    fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)bytes);
}

static gsync_status fail_to_map(size_t bytes) {
    return FAIL_ERRNO("cannot map %zu bytes of shared memory, within ulimit -v and vm.max_map_count", bytes);
}

gsync_status shared_file_map_range(const struct shared_file *file, uint64_t offset, size_t bytes,
                                   void **address) {
    struct stat about;
    if (fstat(file->fd, &about) != 0 || offset > (uint64_t)about.st_size || bytes > about.st_size - offset)
        return FAIL(GSYNC_ERR_CORRUPT, "shared memory is shorter than its owner says");
    size_t slack = bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *room = mmap(NULL, bytes + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) return fail_to_map(bytes);
    size_t before = slack ? -(uintptr_t)room % HUGE_PAGE_BYTES : 0;
    if (mmap(room + before, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file->fd, (off_t)offset) ==
        MAP_FAILED) {
        gsync_status status = fail_to_map(bytes);
        munmap(room, bytes + slack);
        return status;
    }
    if (before > 0) munmap(room, before);
    if (slack > before) munmap(room + before + round_up(bytes, (size_t)getpagesize()), slack - before);
    *address = room + before;
    return GSYNC_OK;
}

gsync_status shared_file_map(struct shared_file *file, size_t bytes, void **address) {
    gsync_status status = GSYNC_OK;
    lock_files();
    if (!file->mapping) {
        status = shared_file_map_range(file, 0, bytes, &file->mapping);
        file->mapped = bytes;
        if (status == GSYNC_OK) pages_hide_from_children(file->mapping, bytes);
    }
    if (status == GSYNC_OK) *address = file->mapping;
    process_unlock(&lock);
    return status;
}
