/* Why a script did not start. The kernel blames the script itself for a first line that it cannot follow. */
#ifndef CLI_RUN_SCRIPT_H
#define CLI_RUN_SCRIPT_H

#include <stdbool.h>

/* After a job has failed, names what is wrong with the first line of `command`, if anything is. `not_found`
 * says that the job ended as it would for a missing program. */
void script_explain_failure(const char *command, bool not_found);

#endif
