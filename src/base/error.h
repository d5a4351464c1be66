/* Errors. A function returns a status, and each thread keeps its last message for gsync_last_error. */
#ifndef BASE_ERROR_H
#define BASE_ERROR_H

#include <gradsync/core.h>

#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

#define TRY(call)                                                   \
    do {                                                            \
        gsync_status tried_ = (call);                               \
        if (__builtin_expect(tried_ != GSYNC_OK, 0)) return tried_; \
    } while (0)

enum { ERROR_TEXT_MAX = 4096, NO_RANK = -1 };

/* Each records the message and evaluates to the status. They are macros so that the compiler and the
 * analyzer see that the result is not GSYNC_OK. Arguments may include gsync_last_error() itself. */
#define FAIL(status, ...) (error_set(NO_RANK, __VA_ARGS__), (status))
#define FAIL_RANK(status, rank, ...) (error_set(rank, __VA_ARGS__), (status))
#define FAIL_ERRNO(...) (error_set_errno(__VA_ARGS__) ? GSYNC_ERR_MEMORY : GSYNC_ERR_SYSTEM)
#define FAIL_MEMORY(what) FAIL(GSYNC_ERR_MEMORY, "out of memory for %s", what)

__attribute__((cold)) PRINTF_LIKE(2, 3) void error_set(int rank, const char *format, ...);

/* Appends the text of errno to the message. Returns whether errno says that memory ran out. */
__attribute__((cold)) PRINTF_LIKE(1, 2) bool error_set_errno(const char *format, ...);

/* A copy of a thread's last error, which another thread can report. */
struct saved_error {
    gsync_status status;
    int rank;
    char text[ERROR_TEXT_MAX];
};

void error_save(gsync_status status, struct saved_error *saved);

/* Makes `saved` this thread's last error, unless it is a success, and returns its status. */
gsync_status error_restore(const struct saved_error *saved);

#endif
