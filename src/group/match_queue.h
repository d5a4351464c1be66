/* First-in, first-out queues, found by a rank and a number in constant time. The entries are part of what is
 * queued, so adding one cannot fail. */
#ifndef GROUP_MATCH_QUEUE_H
#define GROUP_MATCH_QUEUE_H

#include <stddef.h>
#include <stdint.h>

struct match_entry {
    struct match_entry *next;
    struct match_entry *last, *next_queue; /* of the first in a queue */
    int rank;
    int64_t number;
};

/* Start from zeroes. */
struct match_queue {
    struct match_entry **buckets, *spare_bucket; /* which serves until there are others */
    size_t mask, queues;
};

void match_queue_add(struct match_queue *queue, int rank, int64_t number, struct match_entry *entry);

/* The oldest entry with that rank and number, or NULL. */
struct match_entry *match_queue_peek(struct match_queue *queue, int rank, int64_t number);
struct match_entry *match_queue_take(struct match_queue *queue, int rank, int64_t number);

/* Leaves the index all zeroes, and returns its entries, linked by `next`. */
struct match_entry *match_queue_clear(struct match_queue *queue);

#endif
