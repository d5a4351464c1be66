#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_text[ERROR_TEXT_MAX];
static _Thread_local int last_rank = NO_RANK;

const char *gsync_last_error(void) { return last_text; }

int gsync_last_error_rank(void) { return last_rank; }

/* The text is formatted in a buffer of its own, because an argument may be the last message itself. */
static void record(int rank, const char *format, va_list arguments) {
    char text[ERROR_TEXT_MAX];
    vsnprintf(text, sizeof text, format, arguments);
    memcpy(last_text, text, strlen(text) + 1);
    last_rank = rank;
}

void error_set(int rank, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(rank, format, arguments);
    va_end(arguments);
}

bool error_set_errno(const char *format, ...) {
    int cause = errno;
    va_list arguments;
    va_start(arguments, format);
    record(NO_RANK, format, arguments);
    va_end(arguments);
    errno = cause;
    size_t length = strlen(last_text);
    char words[128];
    snprintf(last_text + length, sizeof last_text - length, ": %s%s", strerror_r(cause, words, sizeof words),
             cause == EMFILE ? " (raise the limit with ulimit -n)" : "");
    return cause == ENOMEM;
}

void error_save(gsync_status status, struct saved_error *saved) {
    saved->status = status;
    saved->rank = status == GSYNC_OK ? NO_RANK : last_rank;
    snprintf(saved->text, sizeof saved->text, "%s", status == GSYNC_OK ? "" : last_text);
}

gsync_status error_restore(const struct saved_error *saved) {
    if (saved->status != GSYNC_OK) error_set(saved->rank, "%s", saved->text);
    return saved->status;
}
