/* The memory that a group's ranks on one host share: a desk for each, then a ring for each ordered pair
 * and purpose. It starts as zeroes, and only the pages that are touched cost anything. */
#ifndef TRANSPORT_SHM_SEGMENT_H
#define TRANSPORT_SHM_SEGMENT_H

#include "membership/health.h"
#include "memory/peer_mapping.h"
#include "transport/shm/link.h"
#include "transport/topology.h"

enum transport_channel { CHANNEL_COLLECTIVES, CHANNEL_MESSAGES, PURPOSES };

enum {
    LOCAL_RANKS_MAX = 1024,
    SHM_INLINE_BYTES = CACHE_LINE / 2,
    SHM_EAGER_BUFFER_BYTES = 32 << 10,
    SHM_SLOTS = 3,
    SHM_SLOT_BYTES = 1 << 20,
    LINE_PAIR_BYTES = 2 * CACHE_LINE /* cores fetch lines in pairs */
};

/* A rank's announcement of a call. A tiny payload travels in the same cache line as the flag. */
struct control_line {
    alignas(LINE_PAIR_BYTES) _Atomic uint32_t sequence;
    uint32_t flags;
    char call[sizeof(struct call_signature) -
              sizeof(uint64_t)]; /* after the number, which equal turns imply */
    union {
        struct arena_location locations[2];
        char payload[SHM_INLINE_BYTES];
    };
};

/* Only its rank writes a desk, but for the posts, trays and slots. */
struct rank_block {
    alignas(LINE_PAIR_BYTES) _Atomic uint32_t
        rounds_done;      /* rounds of direct collectives that it has finished */
    _Atomic bool aborted; /* it has failed, and touches nobody's buffers any more */
    alignas(LINE_PAIR_BYTES) struct event_count event_counts[PURPOSES];
    struct control_line lines[2]; /* by turn: nobody gets two turns ahead */
    alignas(
        4096) char eager_buffers[2][SHM_EAGER_BUFFER_BYTES]; /* for payloads that are small, but not tiny */
    char slots[SHM_SLOTS][SHM_SLOT_BYTES];
};

struct shm_area {
    alignas(
        LINE_PAIR_BYTES) _Atomic bool failed[2]; /* by turn, so that a slow rank can finish the one before */
    alignas(LINE_PAIR_BYTES) struct event_count event_count; /* of direct collectives */
    struct rank_block blocks[];
};

struct shm_segment {
    struct shm_area *memory; /* NULL if no other rank shares memory with this one */
    struct shared_file *file;
    int ranks;
    size_t ring_bytes;
    bool holds_arena;
    struct peer_mapping *peer_arenas; /* by local rank; NULL unless the group has one host */
};

/* Collective among the ranks of each host. On failure the segment must still be closed. */
gsync_status segment_open(struct health *health, const struct topology *topology,
                          struct shm_segment *segment);
void segment_close(struct shm_segment *segment);

/* Between local ranks. */
struct shm_ring *segment_ring(const struct shm_segment *segment, enum transport_channel channel, int from,
                              int to);

/* The first of `ranks` brings *file, and the others get it. If `arenas` is not NULL, each brings its own
 * entry there and gets the others. */
gsync_status segment_share(struct health *health, const int *ranks, int count, struct shared_file **file,
                           struct shared_file **arenas);

#endif
