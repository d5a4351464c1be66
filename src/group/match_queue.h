/* A queue for MPI-style message matching. It is a hash table of FIFO lists, keyed by a rank and a number, so
 * a match takes constant time. The entries are embedded in what is queued, so adding one cannot fail. */
#ifndef GROUP_MATCH_QUEUE_H
#define GROUP_MATCH_QUEUE_H

#include <stddef.h>
#include <stdint.h>

struct match_entry {
    struct match_entry *next;
    struct match_entry *last, *next_queue; /* valid in the oldest entry of a key */
    int rank;
    int64_t number;
};

/* A zeroed queue is empty. */
struct match_queue {
    struct match_entry **buckets, *spare_bucket; /* the only bucket until the table first grows */
    size_t mask, queues;
};

void match_queue_add(struct match_queue *queue, int rank, int64_t number, struct match_entry *entry);

/* These return the oldest entry with that rank and number, or NULL. */
struct match_entry *match_queue_peek(struct match_queue *queue, int rank, int64_t number);
struct match_entry *match_queue_take(struct match_queue *queue, int rank, int64_t number);

/* Empties the queue and frees its table. Returns its entries, linked by `next`. */
struct match_entry *match_queue_clear(struct match_queue *queue);

#endif
