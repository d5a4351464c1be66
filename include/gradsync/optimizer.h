#ifndef GRADSYNC_OPTIMIZER_H
#define GRADSYNC_OPTIMIZER_H

#include "core.h"

#endif
