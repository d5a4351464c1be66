/* The records of all ranks in one file, which rank 0 writes and reads. They travel a chunk of each at a time,
 * so rank 0 allocates little more than the others. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file_limit.h"
#include "base/types.h"
#include "optimizer/optimizer.h"
#include "os/fd.h"

enum { ALL_CHUNKS_BYTES = 8 << 20, LEAST_CHUNK_BYTES = 4096 };

struct courier {
    gsync_optimizer *optimizer;
    bool is_root;
    size_t ranks, chunk_bytes;
    char *mine; /* this rank's records, with room for a whole chunk past them */
    uint64_t bytes;

    /* Rank 0's. */
    uint64_t *sizes; /* of each rank's records */
    char *chunks;
    int fd;
    char *target;    /* saving: the file that is replaced, if there is one */
    char *temporary; /* and the name until the new one is whole */
    size_t mapped_bytes;
    char *mapped;          /* loading: the file */
    struct range *records; /* by the rank that saved them */
    size_t record_count;
};

static gsync_status courier_init(struct courier *courier, gsync_optimizer *optimizer, const char *path) {
    size_t ranks = (size_t)optimizer->channel.ranks;
    *courier = (struct courier){optimizer, optimizer->channel.rank == 0, ranks,
                                max_size(ALL_CHUNKS_BYTES / ranks, LEAST_CHUNK_BYTES), .fd = -1};
    sync_land(optimizer);
    if (!courier->is_root) return GSYNC_OK;
    if (!path) return FAIL(GSYNC_ERR_ARGUMENT, "the path is NULL");
    courier->sizes = calloc(ranks, sizeof *courier->sizes);
    courier->chunks = calloc(ranks, courier->chunk_bytes);
    return courier->sizes && courier->chunks ? GSYNC_OK : FAIL_MEMORY("the saved state");
}

static void courier_release(struct courier *courier) {
    if (courier->temporary && courier->fd >= 0) unlink(courier->temporary);
    fd_close(&courier->fd);
    if (courier->mapped) munmap(courier->mapped, courier->mapped_bytes);
    free(courier->mine);
    free(courier->sizes);
    free(courier->chunks);
    free(courier->target);
    free(courier->temporary);
    free(courier->records);
}

static gsync_status make_room(struct courier *courier) {
    courier->mine = calloc(courier->bytes + courier->chunk_bytes, 1);
    return courier->mine ? GSYNC_OK : FAIL_MEMORY("the saved state");
}

/* Collective. Gives all ranks the failure of the highest rank that has one, or else the most bytes that any
 * has. */
static gsync_status share(struct courier *courier, gsync_status status, uint64_t *longest) {
    const struct channel *channel = &courier->optimizer->channel;
    const uint64_t FAILED = UINT64_C(1) << 63;
    struct saved_error error = {0};
    error_save(status, &error);
    struct report total = {.step = status == GSYNC_OK ? courier->bytes : FAILED | (uint64_t)channel->rank};
    TRY(backend_total(courier->optimizer, &total));
    if (longest) *longest = total.step;
    if (!(total.step & FAILED)) return status;
    TRY(channel->broadcast(channel->context, &error, sizeof error, (int)(total.step & ~FAILED)));
    return error_restore(&error);
}

/* Where this rank's chunk is: past its last, anywhere will do. */
static char *chunk_at(const struct courier *courier, size_t offset) {
    return courier->mine + min_size(offset, courier->bytes);
}

static const char *target_of(const struct courier *courier, const char *path) {
    return courier->target ? courier->target : path;
}

/* As if the old file were written over, a link to it is followed, and it keeps its permissions.
 * Only `stat` has the kernel refuse a link that a stranger planted. */
static gsync_status open_temporary(struct courier *courier, const char *path) {
    struct stat old;
    bool replaces = lstat(path, &old) == 0;
    if (replaces && (stat(path, &old) != 0 || !(courier->target = realpath(path, NULL))))
        return FAIL_ERRNO("cannot write %s", path);
    if (replaces && !S_ISREG(old.st_mode))
        return FAIL(GSYNC_ERR_ARGUMENT, "cannot write %s: it is not a file", path);
    if (asprintf(&courier->temporary, "%s.%016llx.partial", target_of(courier, path),
                 (unsigned long long)process_token()) < 0) {
        courier->temporary = NULL;
        return FAIL_MEMORY("the saved state");
    }
    mode_t mode = replaces ? old.st_mode & 0777 : 0666;
    courier->fd = FD_OPEN(open(courier->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (courier->fd < 0) return FAIL_ERRNO("cannot write %s", path);
    if (replaces) fchmod(courier->fd, mode); /* past the umask, where the file system can */
    return GSYNC_OK;
}

static gsync_status begin_saving(struct courier *courier, const char *path) {
    size_t bytes;
    TRY(checkpoint_save(courier->optimizer, NULL, 0, &bytes));
    courier->bytes = bytes;
    TRY(make_room(courier));
    TRY(checkpoint_save(courier->optimizer, courier->mine, bytes, &bytes));
    return courier->is_root ? open_temporary(courier, path) : GSYNC_OK;
}

static bool exceeds_file_limit(const struct courier *courier) {
    uint64_t bytes = 0;
    for (size_t rank = 0; courier->is_root && rank < courier->ranks; rank++) bytes += courier->sizes[rank];
    return is_past_file_limit(bytes);
}

/* Returns 0, or the errno. */
static int write_chunks(const struct courier *courier, size_t offset, size_t chunk_bytes) {
    for (size_t rank = 0, start = 0; rank < courier->ranks; start += courier->sizes[rank++]) {
        size_t end = min_size(offset + chunk_bytes, courier->sizes[rank]);
        for (size_t at = offset; at < end;) {
            const char *data = courier->chunks + rank * chunk_bytes + (at - offset);
            ssize_t written = pwrite(courier->fd, data, end - at, (off_t)(start + at));
            if (written < 0 && errno != EINTR) return errno;
            if (written > 0) at += (size_t)written;
        }
    }
    return 0;
}

static gsync_status finish_saving(struct courier *courier, const char *path, int write_error) {
    errno = write_error;
    if (write_error || fsync(courier->fd) != 0 || rename(courier->temporary, target_of(courier, path)) != 0)
        return FAIL_ERRNO("cannot write %s", path);
    fd_close(&courier->fd);
    /* The new name lasts only once its folder is on the disk. Not every file system can say so. */
    int folder = FD_OPEN(open(dirname(courier->temporary), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (folder >= 0) fsync(folder);
    fd_close(&folder);
    return GSYNC_OK;
}

static gsync_status save(struct courier *courier, gsync_status status, const char *path) {
    const struct channel *channel = &courier->optimizer->channel;
    uint64_t longest;
    TRY(share(courier, status == GSYNC_OK ? begin_saving(courier, path) : status, &longest));
    TRY(channel->gather(channel->context, &courier->bytes, courier->sizes, sizeof courier->bytes, 0));
    int write_error = exceeds_file_limit(courier) ? EFBIG : 0;
    for (size_t offset = 0; offset < longest; offset += courier->chunk_bytes) {
        size_t bytes = min_size(courier->chunk_bytes, longest - offset);
        TRY(channel->gather(channel->context, chunk_at(courier, offset), courier->chunks, bytes, 0));
        if (courier->is_root && !write_error) write_error = write_chunks(courier, offset, bytes);
    }
    return share(courier, courier->is_root ? finish_saving(courier, path, write_error) : GSYNC_OK, NULL);
}

static gsync_status map_file(struct courier *courier, const char *path) {
    struct stat file;
    courier->fd = FD_OPEN(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (courier->fd < 0 || fstat(courier->fd, &file) != 0) return FAIL_ERRNO("cannot read %s", path);
    if (!S_ISREG(file.st_mode)) return FAIL(GSYNC_ERR_ARGUMENT, "cannot read %s: it is not a file", path);
    if (file.st_size == 0) return FAIL(GSYNC_ERR_CORRUPT, "%s is empty", path);
    void *mapped = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, courier->fd, 0);
    if (mapped == MAP_FAILED) return FAIL_ERRNO("cannot read %s", path);
    courier->mapped = mapped;
    courier->mapped_bytes = (size_t)file.st_size;
    return GSYNC_OK;
}

/* A rank that inherits nothing still needs one record, for the step and the shapes. */
static size_t first_record(const struct courier *courier, size_t rank) {
    return rank < courier->record_count ? rank : courier->record_count - 1;
}

static gsync_status begin_loading(struct courier *courier, const char *path) {
    TRY(map_file(courier, path));
    struct state_selection all;
    gsync_status status =
        state_select(courier->mapped, courier->mapped_bytes, STATE_OF_OPTIMIZER, 0, 1, &all);
    if (status != GSYNC_OK) return FAIL(status, "%s: %s", path, gsync_last_error());
    courier->record_count = all.header.ranks;
    courier->records = calloc(courier->record_count, sizeof *courier->records);
    if (!courier->records) return FAIL_MEMORY("the saved state");
    struct state_header header;
    for (size_t at = 0; at < courier->mapped_bytes; at += header.bytes) {
        TRY(state_record_size(courier->mapped + at, courier->mapped_bytes - at, &header));
        courier->records[header.rank] = (struct range){at, header.bytes};
    }
    for (size_t rank = 0; rank < courier->ranks; rank++)
        for (size_t i = first_record(courier, rank); i < courier->record_count; i += courier->ranks)
            courier->sizes[rank] += courier->records[i].count;
    return GSYNC_OK;
}

static void read_chunks(const struct courier *courier, size_t offset, size_t chunk_bytes) {
    for (size_t rank = 0; rank < courier->ranks; rank++) {
        size_t start = 0;
        for (size_t i = first_record(courier, rank); i < courier->record_count; i += courier->ranks) {
            struct range record = courier->records[i];
            size_t first = max_size(start, offset),
                   end = min_size(start + record.count, offset + chunk_bytes);
            if (first < end)
                memcpy(courier->chunks + rank * chunk_bytes + (first - offset),
                       courier->mapped + record.start + (first - start), end - first);
            start += record.count;
        }
    }
}

static gsync_status load(struct courier *courier, gsync_status status, const char *path) {
    gsync_optimizer *optimizer = courier->optimizer;
    TRY(share(courier, status == GSYNC_OK && courier->is_root ? begin_loading(courier, path) : status, NULL));
    TRY(backend_scatter(optimizer, courier->sizes, &courier->bytes, sizeof courier->bytes));
    uint64_t longest;
    TRY(share(courier, make_room(courier), &longest));
    for (size_t offset = 0; offset < longest; offset += courier->chunk_bytes) {
        size_t bytes = min_size(courier->chunk_bytes, longest - offset);
        if (courier->is_root) read_chunks(courier, offset, bytes);
        TRY(backend_scatter(optimizer, courier->chunks, chunk_at(courier, offset), bytes));
    }
    struct state_selection selection;
    TRY(share(courier, checkpoint_select(optimizer, courier->mine, courier->bytes, &selection), NULL));
    return checkpoint_restore(optimizer, &selection);
}

static gsync_status carry(gsync_optimizer *optimizer, const char *path,
                          gsync_status (*errand)(struct courier *, gsync_status, const char *)) {
    struct courier courier;
    gsync_status status = courier_init(&courier, optimizer, path);
    status = errand(&courier, status, path);
    courier_release(&courier);
    return status;
}

gsync_status gsync_optimizer_save_file(gsync_optimizer *optimizer, const char *path) {
    LOCKED(optimizer, carry(optimizer, path, save));
}

gsync_status gsync_optimizer_load_file(gsync_optimizer *optimizer, const char *path) {
    LOCKED(optimizer, carry(optimizer, path, load));
}
