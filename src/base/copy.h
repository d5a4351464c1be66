#ifndef BASE_COPY_H
#define BASE_COPY_H

#include <stddef.h>

/* memcpy, for pieces that stay in cache on their way between two cores. */
void copy_bytes(void *to, const void *from, size_t bytes);

/* The same, into lines that another core read last and will read next. `distance` starts at 0, and keeps
 * what earlier copies learnt of how far away that core is. */
void copy_bytes_away(void *to, const void *from, size_t bytes, unsigned *distance);

#endif
