/* Reading a command's options. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include <getopt.h>
#include <stddef.h>

/* Works like getopt_long, but stops at the first word that is not an option. It prints `usage` and exits
 * for --help, which `options` must list as 'h', and exits with an error for an unknown or abbreviated option
 * or a missing value. */
int next_option(int argc, char **argv, const char *letters, const struct option *options, const char *usage);

/* Exits with an error if words are left after the options. */
void expect_no_arguments(int argc, char **argv);

/* These parse the value `text` of `option`, or exit with an error. Sizes may end in K, M or G, which are
 * powers of 1024. */
int option_number(const char *option, const char *text, int least, int most);
size_t option_bytes(const char *option, const char *text);

/* Returns the index of `text` among the names that `name` gives for 0 to count - 1, or exits with an error.
 */
int option_choice(const char *option, const char *text, const char *(*name)(int), int count);

#endif
