#include "reducer/config.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/settings.h"
#include "base/sized.h"
#include "base/types.h"
#include "group/group.h"

enum { DEFAULT_BUCKET_BYTES = 25 << 20, DEFAULT_ADAPT_INTERVAL = 1000, DEFAULT_MAX_TENSORS = 16384 };

static const char *const STRATEGIES[] = {"allreduce", "allgather", "reduce-scatter"};

const char *gsync_strategy_name(gsync_strategy strategy) {
    return (size_t)strategy < COUNT_OF(STRATEGIES) ? STRATEGIES[strategy] : "unknown";
}

static const char *skip_separators(const char *text) { return text + strspn(text, "-_ "); }

static bool spelt_alike(const char *given, const char *name) {
    for (;; given++, name++) {
        given = skip_separators(given);
        name = skip_separators(name);
        if (tolower((unsigned char)*given) != *name) return false;
        if (!*name) return true;
    }
}

gsync_status gsync_strategy_from_name(const char *name, gsync_strategy *strategy) {
    if (!name || !strategy) return FAIL(GSYNC_ERR_ARGUMENT, "the name or the strategy to set is NULL");
    for (size_t i = 0; i < COUNT_OF(STRATEGIES); i++) {
        if (!spelt_alike(name, STRATEGIES[i])) continue;
        *strategy = (gsync_strategy)i;
        return GSYNC_OK;
    }
    return FAIL(GSYNC_ERR_ARGUMENT, "strategy \"%.64s\": expected allreduce, allgather or reduce-scatter",
                name);
}

static gsync_status check_range(const char *field, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "the reducer's %s is %" PRId64 ": expected %" PRId64 " to %" PRId64,
                field, value, least, most);
}

static gsync_status check_as_setting(const char *field, int64_t value, enum setting_id id) {
    return check_range(field, value, setting_get(id)->least, setting_get(id)->most);
}

static gsync_status check(const gsync_reducer_config *config) {
    TRY(check_range("strategy", config->strategy, 0, COUNT_OF(STRATEGIES) - 1));
    TRY(check_range("bucket_bytes", (int64_t)config->bucket_bytes, sizeof(double), ELEMENTS_MAX));
    TRY(check_as_setting("algorithm", config->algorithm, SETTING_ALGORITHM));
    TRY(check_as_setting("local_group_size", config->local_group_size, SETTING_LOCAL_GROUP_SIZE));
    TRY(check_as_setting("pipeline_depth", config->pipeline_depth, SETTING_PIPELINE_DEPTH));
    TRY(check_as_setting("timeout_ms", config->timeout_ms, SETTING_TIMEOUT_MS));
    TRY(check_range("adapt_interval", config->adapt_interval, 1, INT32_MAX));
    TRY(check_range("warmup_steps", config->warmup_steps, 0, INT32_MAX));
    TRY(check_range("max_tensors", (int64_t)config->max_tensors, 1, TENSORS_MAX));
    TRY(check_range("element_size", (int64_t)config->element_size, 2, sizeof(double)));
    if (config->shard_only && config->strategy != GSYNC_STRATEGY_REDUCE_SCATTER)
        return FAIL(GSYNC_ERR_ARGUMENT, "shard_only needs the reduce-scatter strategy, not %s",
                    gsync_strategy_name(config->strategy));
    if (config->shard_only && config->async_updates)
        return FAIL(GSYNC_ERR_ARGUMENT, "shard_only and async_updates exclude each other: gathering the "
                                        "parameters would wait for the step in flight");
    if (config->on_gathered && config->strategy != GSYNC_STRATEGY_ALLGATHER)
        return FAIL(GSYNC_ERR_ARGUMENT, "on_gathered needs the allgather strategy, not %s",
                    gsync_strategy_name(config->strategy));
    return GSYNC_OK;
}

static void fill_in_defaults(gsync_reducer_config *config, const gsync_group_config *inherited) {
    if (!config->bucket_bytes) config->bucket_bytes = DEFAULT_BUCKET_BYTES;
    if (!config->algorithm) config->algorithm = inherited->algorithm;
    if (!config->local_group_size) config->local_group_size = inherited->local_group_size;
    if (!config->pipeline_depth) config->pipeline_depth = inherited->pipeline_depth;
    if (!config->checksum) config->checksum = inherited->checksum;
    if (!config->timeout_ms) config->timeout_ms = inherited->timeout_ms;
    if (!config->adapt_interval) config->adapt_interval = DEFAULT_ADAPT_INTERVAL;
    if (!config->max_tensors) config->max_tensors = DEFAULT_MAX_TENSORS;
    if (!config->element_size) config->element_size = sizeof(float);
}

gsync_status settings_resolve(const gsync_reducer_config *given, const gsync_group *group,
                              struct reducer_settings *settings) {
    gsync_reducer_config *config = &settings->config;
    TRY(sized_read("gsync_reducer_config", given, config, sizeof *config));
    fill_in_defaults(config, group_config(group));
    TRY(check(config));
    TRY(compression_parse(config->compression, &settings->compression));
    config->compression = compression_format(&settings->compression, settings->compression_text);
    return GSYNC_OK;
}

bool settings_fact(const void *settings, size_t index, char text[AGREE_RECORD_MAX]) {
    const gsync_reducer_config *config = &((const struct reducer_settings *)settings)->config;
    const struct {
        const char *field, *word;
        size_t number;
    } facts[] = {
        {"strategy", gsync_strategy_name(config->strategy), 0},
        {"sum", config->sum ? "on" : "off", 0},
        {"shard_only", config->shard_only ? "on" : "off", 0},
        {"async_updates", config->async_updates ? "on" : "off", 0},
        {"bucket_bytes", NULL, config->bucket_bytes},
        {"algorithm", gsync_algorithm_name(config->algorithm), 0},
        {"local_group_size", NULL, (size_t)config->local_group_size},
        {"pipeline_depth", NULL, (size_t)config->pipeline_depth},
        {"checksum", config->checksum ? "on" : "off", 0},
        {"adaptive", config->adaptive ? "on" : "off", 0},
        {"adapt_interval", NULL, (size_t)config->adapt_interval},
        {"compression", config->compression, 0},
        {"warmup_steps", NULL, (size_t)config->warmup_steps},
        {"dense_below", NULL, config->dense_below},
        {"exchange", config->exchange ? "set" : "NULL", 0},
    };
    if (index >= COUNT_OF(facts)) return false;
    if (facts[index].word) snprintf(text, AGREE_RECORD_MAX, "%s %s", facts[index].field, facts[index].word);
    else snprintf(text, AGREE_RECORD_MAX, "%s %zu", facts[index].field, facts[index].number);
    return true;
}
