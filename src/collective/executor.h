/* The executor runs any schedule over any links. In each tick of the block pipeline it starts all sends and
 * receives, waits for them, and then runs the local copies and sums. All that one tick sends to a peer goes
 * as one frame, gathered from the buffers without a copy of our own. */
#ifndef COLLECTIVE_EXECUTOR_H
#define COLLECTIVE_EXECUTOR_H

#include "collective/schedule/schedule.h"

struct communicator;
struct executor;

/* If this fails after it has set *executor, that must still be destroyed. */
gsync_status executor_create(struct communicator *comm, struct executor **executor);
void executor_destroy(struct executor *executor);

/* If `checked` is set, all ranks are already known to have made this call, so it needs no barrier. */
gsync_status executor_run(struct executor *executor, const struct schedule *schedule,
                          const struct schedule_args *params, bool checked);

#endif
