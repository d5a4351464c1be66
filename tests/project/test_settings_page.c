/* The table in docs/settings.md is the table in the code, row for row. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/settings.h"
#include "support/test.h"

static void print_values(FILE *row, const struct setting *setting) {
    if (setting->type == SETTING_TEXT) fputs("text", row);
    if (setting->type == SETTING_FLAG) fputs("`on`, `off`", row);
    if (setting->type == SETTING_INTEGER)
        fprintf(row, "%" PRId64 " to %" PRId64, setting->least, setting->most);
    for (int i = 0; setting->choices && setting->choices[i]; i++)
        fprintf(row, "%s`%s`", i ? ", " : "", setting->choices[i]);
}

static void print_row(FILE *row, const struct setting *setting) {
    fprintf(row, "| `%s` | ", setting->name);
    print_values(row, setting);
    if (*setting->fallback) fprintf(row, " | `%s` | %s |\n", setting->fallback, setting->help);
    else fprintf(row, " | | %s |\n", setting->help);
}

TEST(the_page_lists_every_setting_and_no_other) {
    static char listed[1 << 16], expected[1 << 16], line[4096];
    FILE *page = fopen(SOURCE_DIR "/docs/settings.md", "re");
    FILE *listed_rows = fmemopen(listed, sizeof listed, "w"),
         *expected_rows = fmemopen(expected, sizeof expected, "w");
    assert_true(page && listed_rows && expected_rows);
    while (fgets(line, sizeof line, page))
        if (strstr(line, "| `GRADSYNC_") == line) fputs(line, listed_rows);
    for (int id = 0; id < SETTING_COUNT; id++) print_row(expected_rows, setting_get(id));
    fclose(page);
    fclose(listed_rows);
    fclose(expected_rows);
    if (strcmp(listed, expected) == 0) return;
    fputs(expected, stdout);
    fail_msg("%s", "the table in docs/settings.md should have the rows above");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_page_lists_every_setting_and_no_other)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
