#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/sized.h"
#include "base/types.h"
#include "reducer/reducer.h"

static double seconds(int64_t ns) { return (double)ns / NS_PER_S; }

void stats_add(struct reducer_counters *counters, const struct collective_timing *timing, int ranks) {
    gsync_reducer_stats *totals = &counters->totals;
    counters->latencies_s[totals->operations++ % LATENCIES_KEPT] =
        (float)seconds(timing->end - timing->start);
    counters->communication_ns += timing->end - timing->start;
    counters->bus_bytes += (double)timing->bytes_before * 2 * (ranks - 1) / ranks;
    totals->pending_operations--;
    totals->bytes_before += timing->bytes_before;
    totals->bytes_after += timing->bytes_after;
    totals->sent_bytes += timing->sent_bytes;
    totals->algorithm = timing->algorithm;
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static void summarise(struct reducer_counters *counters, gsync_reducer_stats *stats) {
    stats->communication_seconds = seconds(counters->communication_ns);
    stats->hidden_seconds = seconds(counters->hidden_ns);
    if (counters->communication_ns == 0) return;
    stats->latency_mean_seconds = stats->communication_seconds / (double)stats->operations;
    stats->algorithm_bandwidth = (double)stats->bytes_before / stats->communication_seconds;
    stats->bus_bandwidth = counters->bus_bytes / stats->communication_seconds;

    size_t kept = min_size(stats->operations, LATENCIES_KEPT);
    qsort(counters->latencies_s, kept, sizeof *counters->latencies_s, compare_floats);
    stats->latency_p50_seconds = counters->latencies_s[divide_up(kept * 50, 100) - 1];
    stats->latency_p99_seconds = counters->latencies_s[divide_up(kept * 99, 100) - 1];
}

gsync_status gsync_reducer_get_stats(gsync_reducer *reducer, gsync_reducer_stats *stats) {
    TRY(reducer_check(reducer));

    pthread_mutex_lock(&reducer->mutex);
    struct reducer_counters counters = reducer->stats;
    gsync_reducer_stats ours = counters.totals;
    ours.size = sizeof ours;
    ours.steps = reducer->steps;
    gsync_group_stats group = GSYNC_INIT(gsync_group_stats);
    gsync_status status = gsync_group_get_stats(reducer->group, &group);
    pthread_mutex_unlock(&reducer->mutex);
    ours.slowest_rank = status == GSYNC_OK ? group.most_awaited_rank : NO_RANK;
    ours.slowest_wait_seconds = group.most_awaited_seconds;

    summarise(&counters, &ours);
    struct compression in_use = {counters.compressor, .parameter = reducer->settings.compression.parameter};
    compression_format(&in_use, ours.compression);
    return sized_write("gsync_reducer_stats", &ours, sizeof ours, stats);
}

gsync_status gsync_reducer_find_straggler(gsync_reducer *reducer, gsync_straggler *straggler) {
    TRY(reducer_check_idle(reducer));
    if (reducer->use != USE_OPTIMIZER) TRY(async_wait(reducer));
    if (!step_is_idle(reducer))
        return FAIL(GSYNC_ERR_STATE, "the optimizer has a step in flight: call gsync_optimizer_drain first");
    return gsync_group_find_straggler(reducer->group, straggler);
}

static int format_json(const gsync_reducer_stats *stats, char text[GSYNC_MAX_STATS_JSON_BYTES]) {
    return snprintf(
        text, GSYNC_MAX_STATS_JSON_BYTES,
        "{\"steps\": %" PRIu64 ", \"operations\": %" PRIu64 ", \"pending_operations\": %" PRIu64
        ", \"bytes_before\": %" PRIu64 ", \"bytes_after\": %" PRIu64 ", \"sent_bytes\": %" PRIu64
        ", \"latency_mean_seconds\": %.6g, \"latency_p50_seconds\": %.6g, \"latency_p99_seconds\": %.6g"
        ", \"algorithm_bandwidth\": %.6g, \"bus_bandwidth\": %.6g"
        ", \"communication_seconds\": %.6g, \"hidden_seconds\": %.6g, \"algorithm\": \"%s\""
        ", \"slowest_rank\": %d, \"slowest_wait_seconds\": %.6g"
        ", \"compression\": \"%s\", \"device_path\": \"%s\"}",
        stats->steps, stats->operations, stats->pending_operations, stats->bytes_before, stats->bytes_after,
        stats->sent_bytes, stats->latency_mean_seconds, stats->latency_p50_seconds,
        stats->latency_p99_seconds, stats->algorithm_bandwidth, stats->bus_bandwidth,
        stats->communication_seconds, stats->hidden_seconds, gsync_algorithm_name(stats->algorithm),
        stats->slowest_rank, stats->slowest_wait_seconds, stats->compression,
        gsync_device_path_name(stats->device_path));
}

gsync_status gsync_reducer_get_stats_json(gsync_reducer *reducer, char *json, size_t capacity) {
    gsync_reducer_stats stats = GSYNC_INIT(gsync_reducer_stats);
    TRY(gsync_reducer_get_stats(reducer, &stats));

    /* The program's locale may write a comma for the decimal point. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return FAIL_MEMORY("a locale");
    locale_t callers = uselocale(plain);
    char text[GSYNC_MAX_STATS_JSON_BYTES];
    size_t bytes = (size_t)format_json(&stats, text) + 1;
    uselocale(callers);
    freelocale(plain);

    if (!json || capacity < bytes)
        return FAIL(GSYNC_ERR_ARGUMENT, "the statistics need %zu bytes, but the buffer has %zu", bytes,
                    json ? capacity : 0);
    memcpy(json, text, bytes);
    return GSYNC_OK;
}
