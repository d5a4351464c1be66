/* The library writes to standard error only when GRADSYNC_LOG asks it to. */
#ifndef BASE_LOG_H
#define BASE_LOG_H

#include "base/error.h"

enum log_level { LOG_OFF, LOG_INFO, LOG_DEBUG };

PRINTF_LIKE(2, 3) void log_line(enum log_level level, const char *format, ...);

#endif
