/* gradsync devices: what this host can compute on. */
#include <gradsync.h>
#include <inttypes.h>
#include <stdio.h>

#include "commands.h"
#include "failure.h"
#include "options.h"

static const char USAGE[] =
    "Usage: gradsync devices [--json]\n"
    "Lists the CUDA and OpenCL devices and the host, with their drivers' own figures.\n"
    "\n"
    "  --json  print an array of objects instead of a table\n";

static void print_text(const char *key, const char *text) {
    printf("\"%s\": \"", key);
    for (; *text; text++) {
        if (*text == '"' || *text == '\\' || *text < ' ' || *text > '~')
            printf("\\u%04x", (unsigned char)*text);
        else putchar(*text);
    }
    fputs("\", ", stdout);
}

static void print_object(const gsync_device_info *info) {
    fputs("  {", stdout);
    print_text("backend", gsync_device_backend_name(info->backend));
    print_text("name", info->name);
    print_text("driver", info->driver);
    printf("\"ordinal\": %d, \"uuid\": \"", info->ordinal);
    for (size_t i = 0; i < sizeof info->uuid; i++) printf("%02x", info->uuid[i]);
    printf("\", \"is_gpu\": %s, \"has_f64\": %s, \"compute_units\": %d, \"lanes\": %d, \"clock_mhz\": %d, "
           "\"memory_total\": %" PRIu64 ", \"memory_free\": ",
           info->is_gpu ? "true" : "false", info->has_f64 ? "true" : "false", info->compute_units,
           info->lanes, info->clock_mhz, info->memory_total);
    if (info->memory_free_known) printf("%" PRIu64, info->memory_free);
    else fputs("null", stdout);
    printf(", \"max_allocation\": %" PRIu64
           ", \"max_grid_size\": %zu, \"max_block_size\": %zu, \"max_shared_bytes\": %zu}",
           info->max_allocation, info->max_grid_size, info->max_block_size, info->max_shared_bytes);
}

static void print_row(const gsync_device_info *info) {
    char device[32], free_mib[32] = "-";
    snprintf(device, sizeof device, "%s:%d", gsync_device_backend_name(info->backend), info->ordinal);
    if (info->memory_free_known) snprintf(free_mib, sizeof free_mib, "%" PRIu64, info->memory_free >> 20);
    printf("%-10s %5d %5d %10" PRIu64 " %9s  %s\n", device, info->compute_units, info->clock_mhz,
           info->memory_total >> 20, free_mib, info->name);
}

int command_devices(int argc, char **argv) {
    static const struct option OPTIONS[] = {
        {"json", no_argument, NULL, 'j'}, {"help", no_argument, NULL, 'h'}, {0}};
    bool json = false;
    while (next_option(argc, argv, "", OPTIONS, USAGE) != -1) json = true;
    expect_no_arguments(argc, argv);

    puts(json ? "[" : "device     units   MHz  total MiB  free MiB  name");
    for (int i = 0, count = gsync_device_count(); i < count; i++) {
        gsync_device_info info = GSYNC_INIT(gsync_device_info);
        check(gsync_device_describe(i, &info));
        (json ? print_object : print_row)(&info);
        if (json) puts(i + 1 < count ? "," : "");
    }
    puts(json ? "]" : "");
    for (int backend = GSYNC_DEVICE_CUDA; backend >= GSYNC_DEVICE_HOST && !json; backend--)
        printf("%s: %s\n", gsync_device_backend_name(backend), gsync_device_backend_report(backend));
    return 0;
}
