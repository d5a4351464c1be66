/* The memory that a group's ranks on one host share: a desk for each, then a ring for each ordered pair
 * and purpose. It starts as zeroes, and only the pages that are touched cost anything. */
#ifndef TRANSPORT_SHM_SEGMENT_H
#define TRANSPORT_SHM_SEGMENT_H

#include "membership/health.h"
#include "memory/peer_mapping.h"
#include "transport/shm/link.h"
#include "transport/topology.h"

enum purpose { FOR_COLLECTIVES, FOR_MESSAGES, PURPOSES };

enum {
    LOCAL_RANKS_MAX = 1024,
    TINY_BYTES = CACHE_LINE / 2,
    TRAY_BYTES = 32 << 10,
    SLOTS = 3,
    SLOT_BYTES = 1 << 20,
    APART = 2 * CACHE_LINE /* cores fetch lines in pairs */
};

/* A rank's announcement of a call. A tiny payload travels in the same cache line as the flag. */
struct post {
    alignas(APART) _Atomic uint32_t turn;
    uint32_t flags;
    char call[sizeof(struct call_signature) -
              sizeof(uint64_t)]; /* after the number, which equal turns imply */
    union {
        struct exposure exposures[2];
        char payload[TINY_BYTES];
    };
};

/* Only its rank writes a desk, but for the posts, trays and slots. */
struct desk {
    alignas(APART) _Atomic uint32_t tick; /* rounds of direct collectives that it has finished */
    _Atomic bool quit;                    /* it has failed, and touches nobody's buffers any more */
    alignas(APART) struct event_count event_counts[PURPOSES];
    struct post posts[2];                    /* by turn: nobody gets two turns ahead */
    alignas(4096) char trays[2][TRAY_BYTES]; /* for payloads that are small, but not tiny */
    char slots[SLOTS][SLOT_BYTES];
};

struct segment_memory {
    alignas(APART) _Atomic bool failed[2]; /* by turn, so that a slow rank can finish the one before */
    alignas(APART) struct event_count event_count; /* of direct collectives */
    struct desk desks[];
};

struct segment {
    struct segment_memory *memory; /* NULL if no other rank shares memory with this one */
    struct shared_file *file;
    int ranks;
    size_t ring_bytes;
    bool holds_arena;
    struct peer_mapping *windows; /* by local rank; NULL unless the group has one host */
};

/* Collective among the ranks of each host. On failure the segment must still be closed. */
gsync_status segment_open(struct health *health, const struct topology *topology, struct segment *segment);
void segment_close(struct segment *segment);

/* Between local ranks. */
struct ring *segment_ring(const struct segment *segment, enum purpose purpose, int from, int to);

/* The first of `ranks` brings *file, and the others get it. If `arenas` is not NULL, each brings its own
 * entry there and gets the others. */
gsync_status segment_share(struct health *health, const int *ranks, int count, struct shared_file **file,
                           struct shared_file **arenas);

#endif
