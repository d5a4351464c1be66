#include "common/report.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

enum { BAR_WIDTH = 24, LOG_LINES = 10 };

static const char ERASE_LINE[] = "\r\033[K";
static bool bar_showing;

static void erase_bar(void) {
    if (bar_showing) fputs(ERASE_LINE, stderr);
    bar_showing = false;
}

static void print_line(FILE *stream, const char *format, va_list arguments) {
    erase_bar();
    vfprintf(stream, format, arguments);
    fputc('\n', stream);
    fflush(stream);
}

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(stderr, format, arguments);
    va_end(arguments);
    exit(1);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(stdout, format, arguments);
    va_end(arguments);
}

void check(gsync_status status) {
    if (status != GSYNC_OK) die("%s", gsync_last_error());
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) die("out of memory");
    return memory;
}

long number_option(const char *option, const char *text, long least, long most) {
    char *end;
    errno = 0;
    long number = strtol(text, &end, 10);
    if (errno || end == text || *end || number < least || number > most)
        die("%s \"%s\": expected a whole number from %ld to %ld", option, text, least, most);
    return number;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static bool redraw_is_due(size_t done, size_t total, bool terminal) {
    static double drawn_at;
    if (!terminal) return done * LOG_LINES / total != (done - 1) * LOG_LINES / total;
    if (done < total && seconds_now() - drawn_at < 0.1) return false;
    drawn_at = seconds_now();
    return true;
}

void progress(size_t done, size_t total, const char *format, ...) {
    bool terminal = isatty(STDERR_FILENO);
    if (done == 0 || done > total || !redraw_is_due(done, total, terminal)) return;

    char bar[BAR_WIDTH + 1] = "", text[128];
    memset(bar, '.', BAR_WIDTH);
    memset(bar, '#', done * BAR_WIDTH / total);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    bar_showing = terminal && done < total;
    fprintf(stderr, "%s[%s] %3zu%%  %s%s", terminal ? ERASE_LINE : "", bar, done * 100 / total, text,
            bar_showing ? "" : "\n");
}

uint64_t agreed_weights_hash(gsync_group *group, const void *weights, size_t bytes) {
    uint64_t hash = XXH3_64bits(weights, bytes);
    uint64_t *hashes = allocate(gsync_world_size(group), sizeof *hashes);
    check(gsync_allgather(group, &hash, hashes, 1, GSYNC_U64));
    for (int rank = 0; rank < gsync_world_size(group); rank++)
        if (hashes[rank] != hash) die("rank %d and rank %d hold different weights", gsync_rank(group), rank);
    free(hashes);
    return hash;
}

void say_result(double accuracy, uint64_t weights_hash, uint64_t sent_bytes, double seconds) {
    say("accuracy=%.4f weights=%016" PRIx64 " sent_bytes=%" PRIu64 " seconds=%.2f", accuracy, weights_hash,
        sent_bytes, seconds);
}
