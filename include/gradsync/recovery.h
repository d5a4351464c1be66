#ifndef GRADSYNC_RECOVERY_H
#define GRADSYNC_RECOVERY_H

#include "core.h"

#endif
