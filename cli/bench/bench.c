/* gradsync bench: latency and bandwidth of a collective, by size. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/types.h"
#include "bench/measure.h"
#include "bootstrap/launcher.h"
#include "commands.h"
#include "failure.h"
#include "kernels/reduce.h"
#include "options.h"
#include "run/launch.h"

static const char USAGE[] =
    "Usage: gradsync bench [OPTION]...\n"
    "Times a collective at several sizes, and checks its results. Under a launcher it measures that job;\n"
    "otherwise it starts its own ranks on this host.\n"
    "\n"
    "  -n, --ranks N      how many to start; 2 by default\n"
    "  --collective NAME  allreduce (the default), broadcast, reduce, allgather, gather, reduce-scatter,\n"
    "                     scatter, alltoall or barrier\n"
    "  --dtype NAME       f32 (the default), f64, f16, bf16, i8, u8, i16, u16, i32, u32, i64 or u64\n"
    "  --sizes LIST       bytes of the whole buffer, such as 8,64K,25M; by default 8 to 128M\n"
    "  --shared           take the buffers from gsync_alloc, not malloc\n"
    "  --time-ms MS       about how long to spend on each size; 200 by default\n"
    "  --json             print an array with one object for each size\n"
    "\n"
    "GRADSYNC_TRANSPORT, GRADSYNC_ALGORITHM and the other settings apply.\n";

enum { SIZES_MAX = 256, DEFAULT_RANKS = 2 };

struct bench {
    struct workload workload;
    size_t sizes[SIZES_MAX];
    int size_count;
    int ranks; /* 0 if not given */
    bool json;
};

static const char *dtype_name(int dtype) { return gsync_dtype_name((gsync_dtype)dtype); }

static void parse_sizes(const char *list, struct bench *bench) {
    char *copy = strdup(list), *rest = copy;
    for (bench->size_count = 0; rest; bench->size_count++) {
        if (bench->size_count == SIZES_MAX) die_of_usage("--sizes takes at most %d sizes", SIZES_MAX);
        bench->sizes[bench->size_count] = option_bytes("--sizes", strsep(&rest, ","));
    }
    free(copy);
}

static void parse_options(int argc, char **argv, struct bench *bench) {
    static const struct option OPTIONS[] = {
        {"ranks", required_argument, NULL, 'n'},
        {"collective", required_argument, NULL, 'c'},
        {"dtype", required_argument, NULL, 'd'},
        {"sizes", required_argument, NULL, 'z'},
        {"shared", no_argument, NULL, 's'},
        {"time-ms", required_argument, NULL, 't'},
        {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    struct workload *workload = &bench->workload;
    workload->budget_ns = 200 * NS_PER_MS;
    parse_sizes("8,32,128,512,2K,8K,32K,128K,512K,2M,8M,32M,128M", bench);
    for (int option; (option = next_option(argc, argv, "n:", OPTIONS, USAGE)) != -1;) {
        switch (option) {
        case 'n': bench->ranks = option_number("-n", optarg, 1, LAUNCH_RANKS_MAX); break;
        case 'c':
            workload->collective =
                option_choice("--collective", optarg, measure_collective_name, COLLECTIVE_COUNT);
            break;
        case 'd': workload->dtype = option_choice("--dtype", optarg, dtype_name, DTYPE_COUNT); break;
        case 'z': parse_sizes(optarg, bench); break;
        case 's': workload->shared = true; break;
        case 't': workload->budget_ns = option_number("--time-ms", optarg, 0, 3600000) * NS_PER_MS; break;
        default: bench->json = true;
        }
    }
    expect_no_arguments(argc, argv);
    if (workload->collective == COLLECTIVE_BARRIER) parse_sizes("0", bench);
}

static gsync_group_stats stats_of(const gsync_group *group) {
    gsync_group_stats stats = GSYNC_INIT(gsync_group_stats);
    check(gsync_group_get_stats(group, &stats));
    return stats;
}

static void print_heading(const gsync_group *group, const struct workload *workload) {
    gsync_group_stats stats = stats_of(group);
    printf("%s of %s in %s buffers; ranks %d, hosts %d, transport %s, instruction set %s\n\n",
           measure_collective_name(workload->collective), gsync_dtype_name(workload->dtype),
           workload->shared ? "shared" : "malloc", gsync_world_size(group), stats.hosts,
           gsync_transport_name(stats.transport), kernels_isa_name());
    printf("%12s %12s %12s %10s %10s  %-13s%s\n", "bytes", "median us", "p99 us", "GB/s", "bus GB/s",
           "algorithm", "check");
}

static void print_row(const struct measurement *row) {
    printf("%12zu %12.2f %12.2f %10.3f %10.3f  %-13sok\n", row->bytes, row->median_us, row->p99_us,
           row->algorithm_bandwidth / 1e9, row->bus_bandwidth / 1e9, gsync_algorithm_name(row->algorithm));
    fflush(stdout);
}

static void print_json(const gsync_group *group, const struct bench *bench, const struct measurement *rows) {
    const struct workload *workload = &bench->workload;
    gsync_group_stats stats = stats_of(group);
    for (int i = 0; i < bench->size_count; i++) {
        printf("%s{\"collective\": \"%s\", \"dtype\": \"%s\", \"shared\": %s, \"ranks\": %d, \"hosts\": %d, "
               "\"transport\": \"%s\", ",
               i ? ",\n " : "[", measure_collective_name(workload->collective),
               gsync_dtype_name(workload->dtype), workload->shared ? "true" : "false",
               gsync_world_size(group), stats.hosts, gsync_transport_name(stats.transport));
        printf("\"algorithm\": \"%s\", \"bytes\": %zu, \"calls\": %d, \"median_us\": %.3f, \"p99_us\": %.3f, "
               "\"algorithm_bandwidth\": %.0f, \"bus_bandwidth\": %.0f}",
               gsync_algorithm_name(rows[i].algorithm), rows[i].bytes, rows[i].calls, rows[i].median_us,
               rows[i].p99_us, rows[i].algorithm_bandwidth, rows[i].bus_bandwidth);
    }
    puts("]");
}

static void bench_as_rank(const struct bench *bench) {
    gsync_group *group;
    check(gsync_group_create(NULL, &group));
    bool leads = gsync_rank(group) == 0;
    struct measurement rows[SIZES_MAX];
    if (leads && !bench->json) print_heading(group, &bench->workload);
    for (int i = 0; i < bench->size_count; i++) {
        rows[i] = measure(group, &bench->workload, bench->sizes[i]);
        if (leads && !bench->json) print_row(&rows[i]);
    }
    if (leads && bench->json) print_json(group, bench, rows);
    gsync_group_destroy(group);
}

int command_bench(int argc, char **argv) {
    struct bench bench = {0};
    parse_options(argc, argv, &bench);
    struct launcher_info launch;
    check(launcher_read(&launch));
    if (launch.size == 0) return launch_self(bench.ranks ? bench.ranks : DEFAULT_RANKS, argc, argv);
    if (bench.ranks && bench.ranks != launch.size)
        die_of_usage("-n is %d, but this is a rank of a job of %d", bench.ranks, launch.size);
    bench_as_rank(&bench);
    return EXIT_SUCCESS;
}
