/* Finds the settings of this rank that would stop a job, with the library's own checks. */
#ifndef CLI_DOCTOR_LOCAL_CHECKS_H
#define CLI_DOCTOR_LOCAL_CHECKS_H

#include "bootstrap/launcher.h"

/* Returns the first problem, and changes no file. With no launcher, this process stands for rank 0 of a job
 * to come. */
gsync_status local_checks_run(const struct launcher_info *launch);

#endif
