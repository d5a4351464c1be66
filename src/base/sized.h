/* Public structs begin with their own size and only grow, so a caller's may be older or newer than ours. */
#ifndef BASE_SIZED_H
#define BASE_SIZED_H

#include <gradsync/core.h>

/* Copies the caller's struct, which may be NULL, into ours; fields that it lacks become zero.
 * `type` names the struct in errors. */
gsync_status sized_read(const char *type, const void *theirs, void *ours, size_t our_size);

/* Copies as much of our struct as the caller's holds, and zeroes any fields that we lack. */
gsync_status sized_write(const char *type, const void *ours, size_t our_size, void *theirs);

#endif
