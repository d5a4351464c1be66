/* Variants of memcpy for data that passes between two cores through their caches; see base/cache.h. */
#ifndef BASE_COPY_H
#define BASE_COPY_H

#include <stddef.h>

/* Buffers of this size do not fit one rank's share of the cache. */
enum { UNCACHED_BYTES = 16 << 20 };

/* Copies a piece that stays in cache on its way between two cores. */
void copy_bytes(void *to, const void *from, size_t bytes);

/* Copies from lines that another core has written, and that only this core uses next. */
void copy_bytes_taken(void *to, const void *from, size_t bytes);

/* Copies into lines that another core read last and will read next. If that core proves to be far away, some
 * copies use non-temporal stores. `distance` starts at 0, and counts how many more of them will. */
void copy_bytes_away(void *to, const void *from, size_t bytes, unsigned *distance);

/* Copies into lines that are in no cache and will not be read soon. A plain store would first read each from
 * memory. */
void copy_bytes_uncached(void *to, const void *from, size_t bytes);

/* Two copies of the same length, whose four arrays do not overlap. One loop over both keeps more cache misses
 * in flight than two loops would. */
struct copy_pair {
    const void *from[2];
    void *to[2];
};

void copy_both(const struct copy_pair *pair, size_t bytes);

#endif
