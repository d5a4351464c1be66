/* The temporary file beside a checkpoint that is being saved, TARGET.TOKEN.partial. Its writer holds a lock
 * on it, which the kernel releases if the writer dies. So the next save can remove what a dead rank left
 * behind, and leaves alone what another job is writing. */
#ifndef OPTIMIZER_PARTIAL_H
#define OPTIMIZER_PARTIAL_H

#include <sys/types.h>

/* Returns the name for this process, which the caller frees, or NULL if memory runs out. */
char *partial_name(const char *target);

/* Creates and locks the file. Returns a descriptor from FD_OPEN, or -1 with errno set. */
int partial_create(const char *name, mode_t mode);

/* Removes the temporary files of `target` that nobody is writing, as far as it can. */
void partial_remove_abandoned(const char *target);

#endif
