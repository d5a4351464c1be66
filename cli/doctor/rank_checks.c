#include "doctor/rank_checks.h"

#include <gradsync.h>
#include <stdio.h>

#include "base/error.h"
#include "base/settings.h"
#include "compress/compression.h"
#include "group/agree.h"

struct term {
    enum setting_id setting;
    const char *value; /* however it was spelt; NULL ends a list */
};

static bool write_claim(const void *terms, size_t index, char text[CLAIM_TEXT_MAX]) {
    const struct term *term = (const struct term *)terms + index;
    if (term->value) snprintf(text, CLAIM_TEXT_MAX, "%s=%s", setting_get(term->setting)->name, term->value);
    return term->value != NULL;
}

gsync_status accord_check(gsync_group *group) {
    struct compression compression;
    char text[COMPRESSION_TEXT_MAX];
    int64_t path;
    TRY(compression_parse(NULL, &compression));
    TRY(setting_resolve(SETTING_DEVICE_PATH, "config.path", 0, &path));
    const struct term terms[] = {{SETTING_COMPRESSION, compression_format(&compression, text)},
                                 {SETTING_DEVICE_PATH, gsync_device_path_name((gsync_device_path)path)},
                                 {0}};

    uint64_t own = claims_digest(write_claim, terms), extremes[] = {own, ~own};
    TRY(gsync_allreduce(group, extremes, extremes, 2, GSYNC_U64, GSYNC_MAX));
    if (extremes[0] == ~extremes[1]) return GSYNC_OK;
    struct channel channel = channel_of(group);
    return claims_explain(&channel, "settings", write_claim, terms);
}
