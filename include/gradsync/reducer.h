#ifndef GRADSYNC_REDUCER_H
#define GRADSYNC_REDUCER_H

#include "core.h"

#endif
