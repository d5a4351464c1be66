/* How the program reports errors and exits. Unlike the library, it may do both. */
#ifndef CLI_FAILURE_H
#define CLI_FAILURE_H

#include "base/error.h"

enum { EXIT_USAGE = 2 };

/* Returns `text` with each control character written as \xNN, so that a host's name or a setting cannot start
 * a line or command the terminal. The result holds until the next call. */
const char *printable(const char *text);

/* Prints "gradsync: " and the message, as a line on standard error. */
PRINTF_LIKE(1, 2) void complain(const char *format, ...);

/* These print the message and exit: with status 1, or with EXIT_USAGE for a bad command line. */
PRINTF_LIKE(1, 2) _Noreturn void die(const char *format, ...);
PRINTF_LIKE(1, 2) _Noreturn void die_of_usage(const char *format, ...);

/* Exits with the library's message unless `status` is GSYNC_OK. */
void check(gsync_status status);

/* Returns zeroed memory, or exits with an error. */
void *allocate(size_t count, size_t size);

#endif
