/* gradsync keeps gradients in step across processes, hosts and GPUs. Include only this header. */
#ifndef GRADSYNC_H
#define GRADSYNC_H

#include "gradsync/collectives.h"
#include "gradsync/compress.h"
#include "gradsync/coordinator.h"
#include "gradsync/core.h"
#include "gradsync/device.h"
#include "gradsync/exchange.h"
#include "gradsync/group.h"
#include "gradsync/mpi.h"
#include "gradsync/optimizer.h"
#include "gradsync/recovery.h"
#include "gradsync/reducer.h"

#endif
