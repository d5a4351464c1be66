/* GSYNC_AVG for integers of fewer than 64 bits, whose sum could wrap around in their own type. */
#ifndef COLLECTIVE_MEAN_H
#define COLLECTIVE_MEAN_H

#include "collective/communicator.h"

/* Runs any reducing collective as all-reduces of 64-bit integers, block by block, with 1 MiB of scratch. */
gsync_status mean_run(struct communicator *comm, const struct collective_args *args);

#endif
