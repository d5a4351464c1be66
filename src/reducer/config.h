/* A reducer's config, checked and with its defaults filled in. */
#ifndef REDUCER_CONFIG_H
#define REDUCER_CONFIG_H

#include "compress/compression.h"
#include "reducer/bucket_layout.h"

struct reducer_settings {
    gsync_reducer_config config; /* its compression points to the text below */
    struct compression compression;
    char compression_text[COMPRESSION_TEXT_MAX];
};

gsync_status settings_resolve(const gsync_reducer_config *given, const gsync_group *group,
                              struct reducer_settings *settings);

/* The callback of struct facts. It lists the settings that all ranks must share. */
bool settings_fact(const void *settings, size_t index, char text[AGREE_RECORD_MAX]);

#endif
