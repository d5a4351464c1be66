#ifndef REDUCER_DIGEST_H
#define REDUCER_DIGEST_H

#include <stddef.h>
#include <stdint.h>

/* XXH3, 64 bits. Saved state holds it, so it never changes. */
uint64_t digest(const void *data, size_t bytes, uint64_t seed);

#endif
