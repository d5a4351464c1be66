/* Growing and searching heap arrays. */
#ifndef BASE_ARRAY_H
#define BASE_ARRAY_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Makes room for `wanted` items in the heap array `items`, and updates the size_t `capacity`. It evaluates to
 * false if memory ran out, and the array is then as it was. */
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

/* Counts the items below `key` by binary search. Each item begins with the 64-bit number that it is sorted
 * by. */
#define ARRAY_COUNT_BELOW(items, count, key) array_count_below(items, count, sizeof *(items), key)

static inline size_t array_count_below(const void *items, size_t count, size_t item_size, uint64_t key) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        uint64_t found;
        memcpy(&found, (const char *)items + middle * item_size, sizeof found);
        if (found < key) low = middle + 1;
        else high = middle;
    }
    return low;
}

#endif
