#ifndef GRADSYNC_EXCHANGE_H
#define GRADSYNC_EXCHANGE_H

#include "core.h"

#endif
