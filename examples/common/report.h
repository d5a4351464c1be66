/* What the examples say, and how they stop when something fails. */
#ifndef COMMON_REPORT_H
#define COMMON_REPORT_H

#include <gradsync.h>

/* Prints the message on standard error and exits with status 1. */
__attribute__((format(printf, 1, 2))) _Noreturn void die(const char *format, ...);

/* Dies with the library's message unless `status` is GSYNC_OK. */
void check(gsync_status status);

/* Zeroed memory, or death. */
void *allocate(size_t count, size_t size);

/* The whole number `text`, which was given for `option`. Dies unless it is from `least` to `most`. */
long number_option(const char *option, const char *text, long least, long most);

double seconds_now(void);

/* Shows a bar for `done` of `total` steps on standard error, followed by the formatted text. Call it after
 * every step: a terminal is redrawn ten times a second, and a log gets a line for each tenth of the work. */
__attribute__((format(printf, 3, 4))) void progress(size_t done, size_t total, const char *format, ...);

/* Prints a line on standard output, in place of the bar if one is showing. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

/* Collective. The hash of `weights`; dies unless every rank holds the same bits. */
uint64_t agreed_weights_hash(gsync_group *group, const void *weights, size_t bytes);

/* The last line of a training run. `accuracy` is a fraction. */
void say_result(double accuracy, uint64_t weights_hash, uint64_t sent_bytes, double seconds);

#endif
