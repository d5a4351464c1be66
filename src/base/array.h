#ifndef BASE_ARRAY_H
#define BASE_ARRAY_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* Makes room for `wanted` items in the heap array `items`, whose room is the size_t `capacity`.
 * False if memory ran out; the array is then as it was. */
#define ARRAY_RESERVE(items, capacity, wanted) \
    ((wanted) <= (capacity) || array_grow(&(items), &(capacity), wanted, sizeof *(items)))

static inline bool array_grow(void *items, size_t *capacity, size_t wanted, size_t item_size) {
    void *old;
    memcpy(&old, items, sizeof old);
    void *grown = reallocarray(old, 2 * wanted, item_size);
    if (!grown) return false;
    memcpy(items, &grown, sizeof grown);
    *capacity = 2 * wanted;
    return true;
}

#endif
