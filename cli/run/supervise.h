/* Watches running ranks: passes on their output and our signals, and ends them together. */
#ifndef CLI_RUN_SUPERVISE_H
#define CLI_RUN_SUPERVISE_H

#include "run/child.h"
#include "run/launch.h"

/* Holds back the signals that `supervise` handles. Call it before the first child starts. */
void supervise_hold_signals(sigset_t *previous_mask);

/* Returns the job's exit status once every child has ended. If `status` is not 0 the job has failed
 * already, and the children are stopped. */
int supervise(const struct launch_config *launch, struct child *children, int status);

#endif
