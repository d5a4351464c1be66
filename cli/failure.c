#include "failure.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static void print_complaint(const char *format, va_list arguments) {
    char text[ERROR_TEXT_MAX];
    vsnprintf(text, sizeof text, format, arguments);
    fflush(stdout);
    fprintf(stderr, "gradsync: %s\n", text);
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
