#ifndef GRADSYNC_DEVICE_H
#define GRADSYNC_DEVICE_H

#include "core.h"

#endif
