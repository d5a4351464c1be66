/* Finds the settings of this rank that would stop a job, with the library's own checks. */
#ifndef CLI_DOCTOR_LOCAL_CHECKS_H
#define CLI_DOCTOR_LOCAL_CHECKS_H

#include <gradsync/group.h>

#include "base/settings.h"
#include "bootstrap/launcher.h"

/* Fails at the first. With no launcher, this process stands for rank 0 of a job to come. Changes no file. */
gsync_status vet_settings(const struct launcher_info *launch);

/* Two of its parts, kept apart because the private headers of their layers cannot be included together. */
gsync_status vet_meeting(const struct launcher_info *launch, const gsync_group_config *resolved);
gsync_status vet_device_path(void);

/* Whether the file that setting `id` names could be created, which the library finds out by doing it. */
gsync_status vet_folder(enum setting_id id, const char *path);

#endif
