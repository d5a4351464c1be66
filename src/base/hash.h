#ifndef BASE_HASH_H
#define BASE_HASH_H

#define XXH_INLINE_ALL
#include <xxhash.h>

/* Folds one more number into a hash. */
static inline uint64_t hash_add(uint64_t hash, uint64_t value) {
    return XXH3_64bits_withSeed(&value, sizeof value, hash);
}

#endif
