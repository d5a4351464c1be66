/* First-in, first-out queues, found by a rank and a number in constant time. The entries are part of what is
 * queued, so adding one cannot fail. */
#ifndef GROUP_MATCH_QUEUE_H
#define GROUP_MATCH_QUEUE_H

#include <stddef.h>
#include <stdint.h>

struct entry {
    struct entry *next;
    struct entry *last, *next_queue; /* of the first in a queue */
    int rank;
    int64_t number;
};

/* Start from zeroes. */
struct index {
    struct entry **buckets, *spare_bucket; /* which serves until there are others */
    size_t mask, queues;
};

void index_add(struct index *index, int rank, int64_t number, struct entry *entry);

/* The oldest entry with that rank and number, or NULL. */
struct entry *index_peek(struct index *index, int rank, int64_t number);
struct entry *index_take(struct index *index, int rank, int64_t number);

/* Leaves the index all zeroes, and returns its entries, linked by `next`. */
struct entry *index_clear(struct index *index);

#endif
