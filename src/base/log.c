#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/settings.h"

void log_line(enum log_level level, const char *format, ...) {
    int64_t wanted = LOG_OFF;
    if (!setting_is_set(SETTING_LOG) || setting_number(SETTING_LOG, &wanted) != GSYNC_OK || wanted < level)
        return;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "gradsync[%d]: %s\n", (int)getpid(), text);
}
