/* gradsync doctor: describes this host, and tests the links of a job. */
#include <stdio.h>
#include <stdlib.h>

#include "base/settings.h"
#include "bootstrap/launcher.h"
#include "commands.h"
#include "failure.h"
#include "links.h"
#include "options.h"
#include "survey.h"

static const char USAGE[] =
    "Usage: gradsync doctor\n"
    "Prints what a bug report needs, without the secret. Started on every rank by a launcher, as in\n"
    "gradsync run -n 4 -- gradsync doctor, it also tests the links and names a slow or unreachable rank.\n"
    "It waits 30 s for a rank, unless GRADSYNC_TIMEOUT_MS is set.\n";

enum { PATIENCE_MS = 30000 };

static void test_job(int rank) {
    if (rank == 0) puts("\nLinks");
    fflush(stdout);
    gsync_group_config config = GSYNC_INIT(gsync_group_config);
    if (!setting_is_set(SETTING_TIMEOUT_MS)) config.timeout_ms = PATIENCE_MS;
    gsync_group *group;
    check(gsync_group_create(&config, &group));
    links_test(group);
    gsync_group_destroy(group);
}

int command_doctor(int argc, char **argv) {
    static const struct option OPTIONS[] = {{"help", no_argument, NULL, 'h'}, {0}};
    next_option(argc, argv, "", OPTIONS, USAGE);
    expect_no_arguments(argc, argv);

    struct launch launch;
    if (launcher_read(&launch) != GSYNC_OK) launch = (struct launch){0}; /* the survey says why */
    bool speaks = launch.size == 0 || launch.rank == 0;
    if (speaks && !survey_print()) return EXIT_FAILURE;
    if (launch.size > 1) test_job(launch.rank);
    return EXIT_SUCCESS;
}
