#include "failure.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

const char *printable(const char *text) {
    static char shown[4 * ERROR_TEXT_MAX];
    char *end = shown;
    for (const unsigned char *c = (const unsigned char *)text; *c && end < shown + sizeof shown - 4; c++) {
        if (*c == 0xc2 && c[1] >= 0x80 && c[1] < 0xa0)
            end += sprintf(end, "\\x%02x", *++c); /* C1, in UTF-8 */
        else if (*c < ' ' || *c == 0x7f) end += sprintf(end, "\\x%02x", *c);
        else *end++ = (char)*c;
    }
    *end = '\0';
    return shown;
}

static void print_complaint(const char *format, va_list arguments) {
    char text[ERROR_TEXT_MAX];
    vsnprintf(text, sizeof text, format, arguments);
    fflush(stdout);
    fprintf(stderr, "gradsync: %s\n", printable(text));
}

#define COMPLAIN_WITH(format)           \
    va_list arguments;                  \
    va_start(arguments, format);        \
    print_complaint(format, arguments); \
    va_end(arguments)

void complain(const char *format, ...) { COMPLAIN_WITH(format); }

void die(const char *format, ...) {
    COMPLAIN_WITH(format);
    exit(EXIT_FAILURE);
}

void die_of_usage(const char *format, ...) {
    COMPLAIN_WITH(format);
    exit(EXIT_USAGE);
}

void check(gsync_status status) {
    if (status != GSYNC_OK) die("%s", gsync_last_error());
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) die("out of memory for %zu items of %zu bytes", count, size);
    return memory;
}
