/* Resolves a user's config against the environment and the defaults. */
#include "base/settings.h"
#include "base/sized.h"
#include "group/state.h"
#include "kernels/reduce.h"

/* The fields that all ranks must share come first, and then the timeouts. */
#define CONFIG_FIELDS(X)                                                                             \
    X(TRANSPORT, transport), X(ALGORITHM, algorithm), X(LOCAL_GROUP_SIZE, local_group_size),         \
        X(PIPELINE_DEPTH, pipeline_depth), X(CHUNK_BYTES, chunk_bytes), X(CONNECTIONS, connections), \
        X(CHECKSUM, checksum), X(TIMEOUT_MS, timeout_ms), X(SILENCE_MS, silence_ms)

#define DESCRIBE_FIELD(setting, field) \
    { SETTING_##setting, "config." #field }
#define GET_FIELD(setting, field) ((int64_t)config->field)
#define SET_FIELD(setting, field) (config->field = (__typeof__(config->field))*values++)

static const struct {
    enum setting_id setting;
    const char *name;
} FIELDS[] = {CONFIG_FIELDS(DESCRIBE_FIELD)};

const char *config_field_name(int field) { return FIELDS[field].name; }

void config_get_fields(const gsync_group_config *config, int count, int64_t *values) {
    memcpy(values, (const int64_t[]){CONFIG_FIELDS(GET_FIELD)}, count * sizeof *values);
}

static void set_fields(const int64_t *values, gsync_group_config *config) { CONFIG_FIELDS(SET_FIELD); }

gsync_status config_inherit(const gsync_group_config *given, const gsync_group_config *parent,
                            gsync_group_config *resolved) {
    gsync_group_config config;
    int64_t values[COUNT_OF(FIELDS)], inherited[COUNT_OF(FIELDS)];
    TRY(sized_read("gsync_group_config", given, &config, sizeof config));
    config_get_fields(&config, COUNT_OF(FIELDS), values);
    if (parent) config_get_fields(parent, COUNT_OF(FIELDS), inherited);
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
