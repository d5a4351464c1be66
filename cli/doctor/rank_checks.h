/* Compares the settings that ranks must share, but that only a reducer or an exchange looks at. */
#ifndef CLI_DOCTOR_RANK_CHECKS_H
#define CLI_DOCTOR_RANK_CHECKS_H

#include <gradsync/group.h>

/* Collective. All ranks get the same error, which names the first that differs from rank 0. */
gsync_status rank_checks_run(gsync_group *group);

#endif
