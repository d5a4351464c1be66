#include "group/match_queue.h"

#include <stdlib.h>

#include "base/hash.h"

enum { GROWTH = 4 };

static struct entry **buckets_of(struct index *index) {
    return index->buckets ? index->buckets : &index->spare_bucket;
}

/* Where the first of the queue is, or would go. */
static struct entry **find(struct index *index, int rank, int64_t number) {
    struct entry **at = &buckets_of(index)[hash_add(rank, number) & index->mask];
    while (*at && ((*at)->rank != rank || (*at)->number != number)) at = &(*at)->next_queue;
    return at;
}

/* Without the memory, the buckets only get fuller. */
static void grow(struct index *index) {
    size_t count = GROWTH * (index->mask + 1);
    struct index grown = {calloc(count, sizeof(struct entry *)), NULL, count - 1, index->queues};
    if (!grown.buckets) return;
    for (size_t bucket = 0; bucket <= index->mask; bucket++)
        for (struct entry *first = buckets_of(index)[bucket], *next; first; first = next) {
            next = first->next_queue;
            first->next_queue = NULL;
            *find(&grown, first->rank, first->number) = first;
        }
    free(index->buckets);
    *index = grown;
}

void index_add(struct index *index, int rank, int64_t number, struct entry *entry) {
    if (index->queues > index->mask + 1) grow(index);
    struct entry **at = find(index, rank, number), *first = *at;
    *entry = (struct entry){.last = entry, .rank = rank, .number = number};
    if (first) first->last->next = entry, first->last = entry;
    else *at = entry, index->queues++;
}

struct entry *index_peek(struct index *index, int rank, int64_t number) {
    return index->queues ? *find(index, rank, number) : NULL;
}

struct entry *index_take(struct index *index, int rank, int64_t number) {
    struct entry **at = find(index, rank, number), *first = *at;
    if (!first) return NULL;
    struct entry *second = first->next;
    if (second) second->last = first->last, second->next_queue = first->next_queue;
    else index->queues--;
    *at = second ? second : first->next_queue;
    return first;
}

struct entry *index_clear(struct index *index) {
    struct entry *all = NULL;
    for (size_t bucket = 0; bucket <= index->mask; bucket++)
        for (struct entry *first = buckets_of(index)[bucket]; first; first = first->next_queue) {
            first->last->next = all;
            all = first;
        }
    free(index->buckets);
    *index = (struct index){0};
    return all;
}
