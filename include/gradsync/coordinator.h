#ifndef GRADSYNC_COORDINATOR_H
#define GRADSYNC_COORDINATOR_H

#include "core.h"

#endif
