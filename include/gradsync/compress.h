#ifndef GRADSYNC_COMPRESS_H
#define GRADSYNC_COMPRESS_H

#include "core.h"

#endif
