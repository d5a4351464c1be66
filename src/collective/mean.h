/* The mean of narrow integers, whose sum would wrap around in their own type. */
#ifndef COLLECTIVE_MEAN_H
#define COLLECTIVE_MEAN_H

#include "collective/communicator.h"

/* Takes any kind that reduces, and runs it as all-reduces of 64-bit integers, block by block. */
gsync_status mean_run(struct communicator *comm, const struct collective_args *args);

#endif
