#include "doctor/rank_checks.h"

#include <gradsync.h>
#include <stdio.h>

#include "base/error.h"
#include "base/settings.h"
#include "compress/compression.h"
#include "group/agree.h"

struct shared_setting {
    enum setting_id setting;
    const char *value; /* however it was spelt; NULL ends a list */
};

static bool write_fact(const void *terms, size_t index, char text[AGREE_RECORD_MAX]) {
    const struct shared_setting *term = (const struct shared_setting *)terms + index;
    if (term->value) snprintf(text, AGREE_RECORD_MAX, "%s=%s", setting_get(term->setting)->name, term->value);
    return term->value != NULL;
}

gsync_status rank_checks_run(gsync_group *group) {
    struct compression compression;
    char text[COMPRESSION_TEXT_MAX];
    int64_t path;
    TRY(compression_parse(NULL, &compression));
    TRY(setting_resolve(SETTING_DEVICE_PATH, "config.path", 0, &path));
    const struct shared_setting terms[] = {
        {SETTING_COMPRESSION, compression_format(&compression, text)},
        {SETTING_DEVICE_PATH, gsync_device_path_name((gsync_device_path)path)},
        {0}};

    struct facts facts = {"settings", write_fact, terms};
    return agree_on_facts(group, &facts, facts_digest(&facts), NULL);
}
