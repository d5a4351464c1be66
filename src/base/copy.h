#ifndef BASE_COPY_H
#define BASE_COPY_H

#include <stddef.h>

/* memcpy, for pieces that stay in cache on their way between two cores. */
void copy_bytes(void *to, const void *from, size_t bytes);

#endif
