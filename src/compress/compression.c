#include "compress/compression.h"

#include <float.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/settings.h"
#include "base/types.h"

static const char *const CODEC_NAMES[] = {"none", "bf16", "int8", "topk"};

const char *codec_name(enum codec codec) {
    return (size_t)codec < COUNT_OF(CODEC_NAMES) ? CODEC_NAMES[codec] : "unknown";
}

/* The program may have chosen a locale that writes 0,01. The C locale is built in, so getting it cannot fail.
 */
static locale_t enter_c_locale(void) { return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0)); }
static void leave_c_locale(locale_t programs) { freelocale(uselocale(programs)); }

static bool parse_ratio(const char *text, double *ratio) {
    locale_t programs = enter_c_locale();
    char *end;
    *ratio = strtod(text, &end);
    leave_c_locale(programs);
    return *end == '\0' && *ratio > 0 && *ratio <= 1;
}

static gsync_status parse(const char *name, const char *text, struct compression *compression) {
    struct compression parsed = {.automatic = strcasecmp(text, "auto") == 0};
    if (strcasecmp(text, "bf16") == 0) {
        parsed.codec = CODEC_BF16;
    } else if (strcasecmp(text, "int8") == 0) {
        parsed.codec = CODEC_INT8;
    } else if (strncasecmp(text, "topk", strlen("topk")) == 0) {
        parsed.codec = CODEC_TOPK;
        const char *rest = text + strlen("topk");
        if (*rest != ':' || !parse_ratio(rest + 1, &parsed.ratio))
            return FAIL(
                GSYNC_ERR_ARGUMENT,
                "%s=\"%s\": expected topk:RATIO with a ratio above 0 and at most 1, such as topk:0.01", name,
                text);
    } else if (!parsed.automatic && strcasecmp(text, "none") != 0) {
        return FAIL(GSYNC_ERR_ARGUMENT, "%s=\"%s\": expected none, bf16, int8, topk:RATIO or auto", name,
                    text);
    }
    *compression = parsed;
    return GSYNC_OK;
}

gsync_status compression_parse(const char *text, struct compression *compression) {
    if (text && *text) return parse("config.compression", text, compression);
    char setting[SETTING_TEXT_MAX];
    TRY(setting_text(SETTING_COMPRESSION, setting));
    return parse(setting_get(SETTING_COMPRESSION)->name, setting, compression);
}

const char *compression_format(const struct compression *compression, char text[COMPRESSION_TEXT_MAX]) {
    snprintf(text, COMPRESSION_TEXT_MAX, "%s",
             compression->automatic ? "auto" : codec_name(compression->codec));
    if (compression->codec != CODEC_TOPK) return text;
    locale_t programs = enter_c_locale();
    for (int digits = DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(text, COMPRESSION_TEXT_MAX, "topk:%.*g", digits, compression->ratio);
        if (strtod(strchr(text, ':') + 1, NULL) == compression->ratio) break;
    }
    leave_c_locale(programs);
    return text;
}

size_t compression_k(double ratio, size_t count) {
    return min_size(count, max_size(1, (size_t)llround((double)count * ratio)));
}
