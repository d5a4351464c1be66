/* Resolves a user's config against the environment and the defaults. */
#include "base/settings.h"
#include "base/sized.h"
#include "group/state.h"
#include "kernels/reduce.h"

/* The fields that all ranks must share come first, and then the timeouts. */
static const struct {
    enum setting_id setting;
    const char *name;
} FIELDS[SHARED_FIELDS + 2] = {
    {SETTING_TRANSPORT, "config.transport"},
    {SETTING_ALGORITHM, "config.algorithm"},
    {SETTING_LOCAL_GROUP_SIZE, "config.local_group_size"},
    {SETTING_PIPELINE_DEPTH, "config.pipeline_depth"},
    {SETTING_CHUNK_BYTES, "config.chunk_bytes"},
    {SETTING_CONNECTIONS, "config.connections"},
    {SETTING_CHECKSUM, "config.checksum"},
    {SETTING_TIMEOUT_MS, "config.timeout_ms"},
    {SETTING_SILENCE_MS, "config.silence_ms"},
};

const char *config_shared_field_name(int field) { return FIELDS[field].name; }

void config_shared_fields(const gsync_group_config *config, int64_t values[SHARED_FIELDS]) {
    const int64_t fields[SHARED_FIELDS] = {config->transport,
                                           config->algorithm,
                                           config->local_group_size,
                                           config->pipeline_depth,
                                           (int64_t)config->chunk_bytes,
                                           config->connections,
                                           config->checksum};
    memcpy(values, fields, sizeof fields);
}

static void get_fields(const gsync_group_config *config, int64_t values[COUNT_OF(FIELDS)]) {
    config_shared_fields(config, values);
    values[SHARED_FIELDS] = config->timeout_ms;
    values[SHARED_FIELDS + 1] = config->silence_ms;
}

static void set_fields(const int64_t *values, gsync_group_config *config) {
    config->transport = (gsync_transport)*values++;
    config->algorithm = (gsync_algorithm)*values++;
    config->local_group_size = (int)*values++;
    config->pipeline_depth = (int)*values++;
    config->chunk_bytes = (size_t)*values++;
    config->connections = (int)*values++;
    config->checksum = *values++;
    config->timeout_ms = *values++;
    config->silence_ms = *values;
}

gsync_status config_inherit(const gsync_group_config *given, const gsync_group_config *parent,
                            gsync_group_config *resolved) {
    gsync_group_config config;
    int64_t values[COUNT_OF(FIELDS)], inherited[COUNT_OF(FIELDS)];
    TRY(sized_read("gsync_group_config", given, &config, sizeof config));
    get_fields(&config, values);
    if (parent) get_fields(parent, inherited);
    for (size_t i = 0; i < COUNT_OF(FIELDS); i++) {
        if (parent && values[i] == 0) values[i] = inherited[i];
        else TRY(setting_resolve(FIELDS[i].setting, FIELDS[i].name, values[i], &values[i]));
    }
    set_fields(values, &config);
    *resolved = config;
    return GSYNC_OK;
}

gsync_status group_resolve_config(const gsync_group_config *given, gsync_group_config *resolved) {
    TRY(settings_check_environment());
    TRY(kernels_init());
    return config_inherit(given, NULL, resolved);
}
