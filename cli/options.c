#include "options.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "failure.h"

/* getopt_long also takes the start of a name, which a later option could make ambiguous. */
static bool is_unknown_name(const char *word, const struct option *options) {
    if (!word || strncmp(word, "--", 2) != 0 || !word[2]) return false;
    size_t length = strcspn(word + 2, "=");
    for (; options->name; options++)
        if (strlen(options->name) == length && strncmp(options->name, word + 2, length) == 0) return false;
    return true;
}

int next_option(int argc, char **argv, const char *letters, const struct option *options, const char *usage) {
    char all_letters[32];
    snprintf(all_letters, sizeof all_letters, "+:h%s", letters);
    const char *word = argv[optind];
    int option = is_unknown_name(word, options) ? '?' : getopt_long(argc, argv, all_letters, options, NULL);
    if (option == '?')
        die_of_usage("%s is not an option of %s; see gradsync %s --help", word, argv[0], argv[0]);
    if (option == ':') die_of_usage("%s needs a value", word);
    if (option == 'h') {
        fputs(usage, stdout);
        exit(EXIT_SUCCESS);
    }
    return option;
}

void expect_no_arguments(int argc, char **argv) {
    if (optind < argc)
        die_of_usage("%s takes no \"%s\"; see gradsync %s --help", argv[0], argv[optind], argv[0]);
}

int option_number(const char *option, const char *text, int least, int most) {
    char *end;
    long number = strtol(text, &end, 10);
    if (end == text || *end || number < least || number > most)
        die_of_usage("%s \"%s\": expected a whole number from %d to %d", option, text, least, most);
    return (int)number;
}

size_t option_bytes(const char *option, const char *text) {
    static const char UNITS[] = "KMG";
    const size_t most = (size_t)1 << 40;
    char *end;
    size_t number = strtoull(text, &end, 10);
    const char *unit = *end ? strchr(UNITS, toupper((unsigned char)*end)) : NULL;
    int shift = unit ? 10 * (int)(unit - UNITS + 1) : 0;
    if (!isdigit((unsigned char)*text) || end[unit != NULL] || number > most >> shift)
        die_of_usage("%s \"%s\": expected a size up to 1024G, such as 4096, 64K or 25M", option, text);
    return number << shift;
}

int option_choice(const char *option, const char *text, const char *(*name)(int), int count) {
    char expected[256] = "";
    for (int i = 0; i < count; i++) {
        if (strcasecmp(text, name(i)) == 0) return i;
        size_t length = strlen(expected);
        snprintf(expected + length, sizeof expected - length, "%s%s", i ? ", " : "", name(i));
    }
    die_of_usage("%s \"%s\": expected one of %s", option, text, expected);
}
