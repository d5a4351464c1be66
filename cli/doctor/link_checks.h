/* Tests the links of a group, and finds the slow ones. */
#ifndef CLI_DOCTOR_LINK_CHECKS_H
#define CLI_DOCTOR_LINK_CHECKS_H

#include <gradsync/group.h>

/* Collective. Rank 0 prints what was found. Exits with an error if a link fails. */
void link_checks_run(gsync_group *group);

#endif
