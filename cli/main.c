#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/types.h"
#include "commands.h"
#include "failure.h"

static const struct command {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} COMMANDS[] = {
    {"run", "start ranks on this host", command_run},
    {"bench", "measure a collective, by size", command_bench},
    {"devices", "list the devices that can compute", command_devices},
    {"doctor", "describe this host, and test the links of a job", command_doctor},
};

static void print_usage(FILE *stream) {
    fputs("Usage: gradsync COMMAND [OPTION]...\n\n", stream);
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        fprintf(stream, "  %-9s%s\n", COMMANDS[i].name, COMMANDS[i].summary);
    fputs("\nEach command explains itself with --help. gradsync --version prints the version.\n", stream);
}

static int dispatch(int argc, char **argv) {
    for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
        if (strcmp(argv[0], COMMANDS[i].name) == 0) return COMMANDS[i].run(argc, argv);
    if (strcmp(argv[0], "--version") == 0) printf("gradsync %s\n", gsync_version());
    else if (strcmp(argv[0], "--help") == 0 || strcmp(argv[0], "-h") == 0) print_usage(stdout);
    else die_of_usage("\"%s\" is not a command; see gradsync --help", argv[0]);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    int status = dispatch(argc - 1, argv + 1);
    if (fflush(stdout) != 0 || ferror(stdout)) die("cannot write to standard output");
    return status;
}
