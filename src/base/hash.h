#ifndef BASE_HASH_H
#define BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

/* XXH3, 64 bits. Saved state holds these values, so the function never changes. */
uint64_t hash_bytes(const void *data, size_t bytes, uint64_t seed);

/* Folds one more number into a hash. */
static inline uint64_t hash_add(uint64_t hash, uint64_t value) {
    return hash_bytes(&value, sizeof value, hash);
}

#endif
