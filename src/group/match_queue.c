#include "group/match_queue.h"

#include <stdlib.h>

#include "base/hash.h"

enum { GROWTH = 4 };

static struct match_entry **buckets_of(struct match_queue *queue) {
    return queue->buckets ? queue->buckets : &queue->spare_bucket;
}

/* Returns the pointer to the oldest entry with this key, or the place for one. */
static struct match_entry **find(struct match_queue *queue, int rank, int64_t number) {
    struct match_entry **at = &buckets_of(queue)[hash_add(rank, number) & queue->mask];
    while (*at && ((*at)->rank != rank || (*at)->number != number)) at = &(*at)->next_queue;
    return at;
}

/* If there is no memory for a larger table, the old one still works, with longer chains. */
static void grow(struct match_queue *queue) {
    size_t count = GROWTH * (queue->mask + 1);
    struct match_queue grown = {calloc(count, sizeof(struct match_entry *)), NULL, count - 1, queue->queues};
    if (!grown.buckets) return;
    for (size_t bucket = 0; bucket <= queue->mask; bucket++)
        for (struct match_entry *head = buckets_of(queue)[bucket], *next; head; head = next) {
            next = head->next_queue;
            head->next_queue = NULL;
            *find(&grown, head->rank, head->number) = head;
        }
    free(queue->buckets);
    *queue = grown;
}

void match_queue_add(struct match_queue *queue, int rank, int64_t number, struct match_entry *entry) {
    if (queue->queues > queue->mask + 1) grow(queue);
    struct match_entry **at = find(queue, rank, number), *head = *at;
    *entry = (struct match_entry){.last = entry, .rank = rank, .number = number};
    if (head) head->last->next = entry, head->last = entry;
    else *at = entry, queue->queues++;
}

struct match_entry *match_queue_peek(struct match_queue *queue, int rank, int64_t number) {
    return queue->queues ? *find(queue, rank, number) : NULL;
}

struct match_entry *match_queue_take(struct match_queue *queue, int rank, int64_t number) {
    struct match_entry **at = find(queue, rank, number), *head = *at;
    if (!head) return NULL;
    struct match_entry *second = head->next;
    if (second) second->last = head->last, second->next_queue = head->next_queue;
    else queue->queues--;
    *at = second ? second : head->next_queue;
    return head;
}

struct match_entry *match_queue_clear(struct match_queue *queue) {
    struct match_entry *all = NULL;
    for (size_t bucket = 0; bucket <= queue->mask; bucket++)
        for (struct match_entry *head = buckets_of(queue)[bucket]; head; head = head->next_queue) {
            head->last->next = all;
            all = head;
        }
    free(queue->buckets);
    *queue = (struct match_queue){0};
    return all;
}
