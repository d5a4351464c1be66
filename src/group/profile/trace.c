#include "group/profile/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file_limit.h"
#include "base/log.h"
#include "base/settings.h"
#include "os/fd.h"

enum { BUFFER_BYTES = 64 << 10, EVENT_BYTES_MAX = 1024, ARGUMENTS_MAX = 256, TRACKS = 2 };

static const char ENDING[] = "\n]\n";

struct trace {
    int fd, process, first_track;
    int64_t to_wall_clock; /* which lines up the timelines of several hosts */
    int64_t written_at;
    size_t length;
    char buffer[BUFFER_BYTES];
};

/* A process numbers the tracks of its reducers from 1, and those of its groups from here. */
enum { FIRST_GROUP_TRACK = 1000000 };

static atomic_int reducers_begun, groups_begun;
static atomic_bool has_claimed;

gsync_status trace_open(struct trace **trace) {
    char path[SETTING_TEXT_MAX];
    *trace = NULL;
    TRY(setting_text(SETTING_TRACE_FILE, path));
    if (!path[0]) return GSYNC_OK;
    int fd = FD_OPEN(open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666));
    if (fd < 0) return FAIL_ERRNO("GRADSYNC_TRACE_FILE: cannot open %s", path);
    *trace = calloc(1, sizeof **trace);
    if (!*trace) {
        fd_close(&fd);
        return FAIL_MEMORY("the trace");
    }
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    (*trace)->to_wall_clock = wall.tv_sec * NS_PER_S + wall.tv_nsec - clock_ns();
    (*trace)->fd = fd;
    return GSYNC_OK;
}

/* Gives up after a second, since a rank that was stopped with the lock must not hold up training. */
static bool lock(int fd) {
    for (int attempt = 0; attempt < 1000; attempt++) {
        if (flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
        clock_sleep(NS_PER_MS);
    }
    return false;
}

static bool write_at(int fd, const char *data, size_t bytes, off_t offset) {
    errno = EFBIG;
    if (is_past_file_limit((uint64_t)offset + bytes)) return false;
    return pwrite(fd, data, bytes, offset) == (ssize_t)bytes;
}

/* Appends the buffered events by overwriting the closing bracket. A failure is only logged, and fails no
 * step. */
static void flush(struct trace *trace) {
    struct stat file;
    size_t bytes = trace->length + strlen(ENDING);
    memcpy(trace->buffer + trace->length, ENDING, sizeof ENDING);
    bool written = lock(trace->fd) && fstat(trace->fd, &file) == 0 &&
                   write_at(trace->fd, trace->buffer, bytes, file.st_size - (off_t)strlen(ENDING));
    if (!written) log_line(LOG_INFO, "GRADSYNC_TRACE_FILE: events were lost: %s", strerror(errno));
    flock(trace->fd, LOCK_UN);
    trace->length = 0;
    trace->written_at = clock_ns();
}

PRINTF_LIKE(2, 3) static void append(struct trace *trace, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(trace->buffer + trace->length, EVENT_BYTES_MAX, format, arguments);
    va_end(arguments);
    if (length > 0 && length < EVENT_BYTES_MAX) trace->length += (size_t)length;
}

/* The first line names the job, so whichever rank comes first can empty a file of an earlier job. */
static void claim_file(int fd, uint64_t job, bool continuing) {
    char opening[128], found[sizeof opening];
    int length =
        snprintf(opening, sizeof opening,
                 "[{\"name\":\"gradsync_job\",\"ph\":\"M\",\"pid\":0,\"args\":{\"id\":\"%016" PRIx64 "\"}}%s",
                 job, ENDING);
    size_t own = (size_t)length - strlen(ENDING);
    if (!lock(fd)) return;
    bool keep = pread(fd, found, own, 0) == (ssize_t)own && (continuing || memcmp(found, opening, own) == 0);
    if (!keep && (ftruncate(fd, 0) != 0 || !write_at(fd, opening, (size_t)length, 0)))
        log_line(LOG_INFO, "GRADSYNC_TRACE_FILE: cannot start the file: %s", strerror(errno));
    flock(fd, LOCK_UN);
}

static void name_track(struct trace *trace, const char *kind, int track, const char *name) {
    append(trace, ",\n{\"name\":\"%s_name\",\"ph\":\"M\",\"pid\":%d,\"tid\":%d,\"args\":{\"name\":\"%s\"}}",
           kind, trace->process, trace->first_track + track, name);
}

/* A process that has written to the file never empties it, even for another job. */
static void begin(struct trace *trace, uint64_t job, int process, const char *name, bool continuing) {
    claim_file(trace->fd, job, continuing || atomic_load(&has_claimed));
    atomic_store(&has_claimed, true);
    trace->process = process;
    name_track(trace, "process", 0, name);
}

void trace_begin(struct trace *trace, uint64_t job, int process, const char *name, bool continuing) {
    if (!trace) return;
    trace->first_track = 1 + atomic_fetch_add(&reducers_begun, 1) * TRACKS;
    begin(trace, job, process, name, continuing);
    name_track(trace, "thread", TRACK_CALLER, "caller");
    name_track(trace, "thread", TRACK_BUCKETS, "buckets");
    flush(trace);
}

void trace_begin_group(struct trace *trace, uint64_t job, int process, const char *name, const char *track,
                       bool continuing) {
    trace->first_track = FIRST_GROUP_TRACK + atomic_fetch_add(&groups_begun, 1);
    begin(trace, job, process, name, continuing);
    name_track(trace, "thread", TRACK_CALLER, track);
    flush(trace);
}

void trace_span(struct trace *trace, enum trace_track track, const char *name, int64_t start, int64_t end,
                const char *arguments, ...) {
    if (!trace) return;
    char inside[ARGUMENTS_MAX];
    va_list list;
    va_start(list, arguments);
    vsnprintf(inside, sizeof inside, arguments, list);
    va_end(list);
    int64_t start_us = (start + trace->to_wall_clock) / NS_PER_US,
            end_us = (end + trace->to_wall_clock) / NS_PER_US;
    append(trace,
           ",\n{\"name\":\"%s\",\"ph\":\"X\",\"pid\":%d,\"tid\":%d,\"ts\":%" PRId64 ",\"dur\":%" PRId64
           ",\"args\":{%s}}",
           name, trace->process, trace->first_track + (int)track, start_us, end_us - start_us, inside);
    /* A rank that is killed loses at most its last second. */
    if (trace->length > BUFFER_BYTES - 2 * EVENT_BYTES_MAX || end - trace->written_at > NS_PER_S)
        flush(trace);
}

void trace_close(struct trace *trace) {
    if (!trace) return;
    if (trace->length) flush(trace);
    fd_close(&trace->fd);
    free(trace);
}
