#ifndef BASE_COPY_H
#define BASE_COPY_H

#include <stddef.h>

/* memcpy, for pieces that stay in cache on their way between two cores. */
void copy_bytes(void *to, const void *from, size_t bytes);

/* The same, from lines that another core has written, and that only this one uses next. */
void copy_bytes_taken(void *to, const void *from, size_t bytes);

/* The same, into lines that another core read last and will read next. `distance` starts at 0, and keeps
 * what earlier copies learnt of how far away that core is. */
void copy_bytes_away(void *to, const void *from, size_t bytes, unsigned *distance);

/* Two copies of one length, none of whose arrays overlap. One loop keeps more cache misses in flight than
 * two. */
struct copy_pair {
    const void *from[2];
    void *to[2];
};

void copy_both(const struct copy_pair *pair, size_t bytes);

#endif
