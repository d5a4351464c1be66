#include "base/settings.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "base/types.h"

static const char PREFIX[] = "GRADSYNC_";
enum { PREFIX_LENGTH = sizeof PREFIX - 1, NAME_MAX_LENGTH = 64 };

/* Env files written on Windows, and quotes that no shell removed, leave these around a value. */
static size_t trim(const char **text) {
    const char *first = *text, *end = first + strlen(first);
    for (;;) {
        while (first < end && isspace((unsigned char)*first)) first++;
        while (first < end && isspace((unsigned char)end[-1])) end--;
        if (end - first < 2 || (*first != '"' && *first != '\'') || end[-1] != *first) break;
        first++, end--;
    }
    *text = first;
    return (size_t)(end - first);
}

static gsync_status clean(const char *name, const char *raw, char text[SETTING_TEXT_MAX]) {
    size_t length = trim(&raw);
    if (length >= SETTING_TEXT_MAX)
        return FAIL(GSYNC_ERR_ARGUMENT, "%s is longer than %d characters", name, SETTING_TEXT_MAX - 1);
    memcpy(text, raw, length);
    text[length] = '\0';
    return GSYNC_OK;
}

static gsync_status parse_integer(const char *name, const char *text, int64_t least, int64_t most,
                                  int64_t *value) {
    char *end;
    errno = 0;
    long long parsed = strtoll(text, &end, 10);
    if (errno || end == text || *end || parsed < least || parsed > most)
        return FAIL(GSYNC_ERR_ARGUMENT, "%s=\"%s\": expected a whole number from %" PRId64 " to %" PRId64,
                    name, text, least, most);
    *value = parsed;
    return GSYNC_OK;
}

static gsync_status parse_choice(const char *name, const char *text, const char *const *choices,
                                 int64_t *value) {
    char expected[256] = "";
    for (int i = 0; choices[i]; i++) {
        if (strcasecmp(text, choices[i]) == 0) {
            *value = i;
            return GSYNC_OK;
        }
        size_t length = strlen(expected);
        snprintf(expected + length, sizeof expected - length, "%s%s",
                 i == 0           ? ""
                 : choices[i + 1] ? ", "
                                  : " or ",
                 choices[i]);
    }
    return FAIL(GSYNC_ERR_ARGUMENT, "%s=\"%s\": expected %s", name, text, expected);
}

static gsync_status parse_flag(const char *name, const char *text, int64_t *value) {
    static const char *const words[] = {"off", "on", "0", "1", "false", "true", "no", "yes", NULL};
    TRY(parse_choice(name, text, words, value));
    *value %= 2;
    return GSYNC_OK;
}

gsync_status environment_text(const char *name, char text[SETTING_TEXT_MAX]) {
    const char *raw = getenv(name);
    return clean(name, raw ? raw : "", text);
}

size_t environment_span(const char *name, const char **text) {
    const char *raw = getenv(name);
    *text = raw ? raw : "";
    return trim(text);
}

gsync_status environment_integer(const char *name, int64_t least, int64_t most, int64_t *value) {
    char text[SETTING_TEXT_MAX];
    TRY(environment_text(name, text));
    return *text ? parse_integer(name, text, least, most, value) : GSYNC_OK;
}

static const char *raw_value(enum setting_id id) {
    const char *raw = getenv(setting_get(id)->name), *trimmed = raw;
    return raw && trim(&trimmed) > 0 ? raw : NULL;
}

static const char *raw_or_fallback(enum setting_id id) {
    const char *raw = raw_value(id);
    return raw ? raw : setting_get(id)->fallback;
}

bool setting_is_set(enum setting_id id) { return raw_value(id) != NULL; }

gsync_status setting_text(enum setting_id id, char text[SETTING_TEXT_MAX]) {
    return clean(setting_get(id)->name, raw_or_fallback(id), text);
}

gsync_status setting_parse(enum setting_id id, const char *name, const char *text, int64_t *value) {
    const struct setting *setting = setting_get(id);
    char cleaned[SETTING_TEXT_MAX];
    TRY(clean(name, text, cleaned));
    switch (setting->type) {
    case SETTING_INTEGER: return parse_integer(name, cleaned, setting->least, setting->most, value);
    case SETTING_CHOICE: return parse_choice(name, cleaned, setting->choices, value);
    case SETTING_FLAG: return parse_flag(name, cleaned, value);
    default: *value = 0; return GSYNC_OK;
    }
}

gsync_status setting_number(enum setting_id id, int64_t *value) {
    return setting_parse(id, setting_get(id)->name, raw_or_fallback(id), value);
}

gsync_status setting_resolve(enum setting_id id, const char *field, int64_t given, int64_t *value) {
    if (given == 0) return setting_number(id, value);
    const struct setting *setting = setting_get(id);
    if (given < setting->least || given > setting->most)
        return FAIL(GSYNC_ERR_ARGUMENT, "%s is %" PRId64 ": expected %" PRId64 " to %" PRId64, field, given,
                    setting->least, setting->most);
    *value = given;
    return GSYNC_OK;
}

static size_t edit_distance(const char *a, const char *b) {
    size_t row[NAME_MAX_LENGTH + 1], length = strlen(b);
    for (size_t j = 0; j <= length; j++) row[j] = j;
    for (size_t i = 0; a[i]; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (toupper((unsigned char)a[i]) != b[j - 1]);
            diagonal = row[j];
            row[j] = min_size(replaced, min_size(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

/* A typing slip or a shortened name is meant for the setting. A name that only resembles it, or extends it,
 * is meant for it if the value fits too: GRADSYNC_LOG_LEVEL=debug is, and GRADSYNC_LOG_DIR=logs is not. */
static bool is_meant_for(enum setting_id id, const char *word, const char *value) {
    const struct setting *setting = setting_get(id);
    const char *known = setting->name + PREFIX_LENGTH;
    size_t length = strlen(word), distance = edit_distance(word, known);
    if (distance <= max_size(1, length / 4) || (length >= 3 && strncasecmp(word, known, length) == 0))
        return true;
    if (distance > length / 3 && strncasecmp(word, known, strlen(known)) != 0) return false;
    return setting->type != SETTING_TEXT && setting_parse(id, word, value, &(int64_t){0}) == GSYNC_OK;
}

/* Any other name is somebody else's, such as GRADSYNC_HOME, or what Kubernetes sets for a service called
 * gradsync, and must not stop a job. */
static gsync_status check_name(const char *name, const char *value) {
    const char *meant = NULL, *word = name + PREFIX_LENGTH;
    size_t least = SIZE_MAX;
    for (int id = 0; id < SETTING_COUNT; id++) {
        const char *known = setting_get(id)->name;
        if (strcmp(name, known) == 0) return GSYNC_OK;
        size_t distance = edit_distance(word, known + PREFIX_LENGTH);
        if (distance < least && is_meant_for(id, word, value)) least = distance, meant = known;
    }
    if (meant) return FAIL(GSYNC_ERR_ARGUMENT, "%s is not a setting: did you mean %s?", name, meant);
    log_line(LOG_INFO, "%s is not a setting, and is ignored", name);
    return GSYNC_OK;
}

gsync_status settings_check_environment(void) {
    for (char **entry = environ; entry && *entry; entry++) {
        if (strncasecmp(*entry, PREFIX, PREFIX_LENGTH) != 0) continue;
        char name[NAME_MAX_LENGTH];
        const char *end = *entry + strcspn(*entry, "=");
        snprintf(name, sizeof name, "%.*s", (int)(end - *entry), *entry);
        TRY(check_name(name, end + (*end == '=')));
    }
    for (int id = 0; id < SETTING_COUNT; id++) {
        int64_t value;
        TRY(setting_number(id, &value));
    }
    return GSYNC_OK;
}
