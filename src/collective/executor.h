/* Runs any schedule over any links. All that one tick sends to a peer goes as one frame. */
#ifndef COLLECTIVE_EXECUTOR_H
#define COLLECTIVE_EXECUTOR_H

#include "collective/schedule/schedule.h"

struct communicator;
struct executor;

/* If this fails after it has set *executor, that must still be destroyed. */
gsync_status executor_create(struct communicator *comm, struct executor **executor);
void executor_destroy(struct executor *executor);

/* `checked`: all ranks are already known to have made this call. */
gsync_status executor_run(struct executor *executor, const struct schedule *schedule,
                          const struct schedule_args *params, bool checked);

#endif
