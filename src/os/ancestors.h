/* The processes from which this one descends, and the environments that they were started with. */
#ifndef OS_ANCESTORS_H
#define OS_ANCESTORS_H

#include <stdbool.h>
#include <stddef.h>

enum { PROCESS_SELF = -1 };

/* Returns 0 if the process has no parent that we can see. */
int process_parent(int pid);

/* Whether the process was started with the values that this one has now for all of `names` that are set here.
 * NULL names are skipped. It is false if that cannot be read, as for a process of another user. */
bool process_started_with(int pid, const char *const *names, size_t count);

#endif
