/* One compressed all-reduce, as the pipeline and the codecs' protocols share it. Each chunk takes five steps:
 *
 *     send -> all-to-all -> own -> all-gather -> receive
 *
 * Every message of a chunk has the same size, known to all ranks beforehand, so no counts are exchanged. */
#ifndef COMPRESS_PROTOCOL_H
#define COMPRESS_PROTOCOL_H

#include <gradsync/group.h>

#include "compress/source.h"
#include "kernels/reduce.h"

struct sync {
    gsync_group *group;
    int rank, ranks;
    enum codec codec;
    double ratio;
    const struct protocol *protocol;
    const struct source *source;
    int divisor;
    void *scratch; /* aligned to a cache line; holds nothing from one step to the next */
};

/* Both buffers hold a message for each rank. */
struct chunk {
    size_t first, count, message_bytes;
    char *messages; /* first those to the owners, then the results of all owners */
    char *received; /* from each rank to this one as owner */
};

struct protocol {
    size_t chunk_count, shard_count; /* the best size of a chunk, and the least for each rank */

    /* Neither falls as the count of a chunk grows. A message is a multiple of 4 bytes. */
    size_t (*message_bytes)(const struct sync *sync, size_t count);
    size_t (*scratch_bytes)(const struct sync *sync, size_t count);

    /* Compresses this rank's gradient into `messages`. */
    gsync_status (*send)(const struct sync *sync, const struct chunk *chunk);
    /* Sums what was `received`, and compresses that into this rank's place in `messages`. */
    gsync_status (*own)(const struct sync *sync, const struct chunk *chunk);
    /* Writes the result from `messages`, and tells its largest magnitude, which may be NaN. */
    gsync_status (*receive)(const struct sync *sync, const struct chunk *chunk, float *largest);
};

extern const struct protocol BLOCK_PROTOCOL, SPARSE_PROTOCOL;

static inline char *message_of(const struct chunk *chunk, char *buffer, int rank) {
    return buffer + (size_t)rank * chunk->message_bytes;
}

static inline void divide_floats(float *values, size_t count, int divisor) {
    struct reduction division = {.dtype = GSYNC_F32, .divisor = divisor, .input_count = 1, .output_count = 1};
    division.inputs = (const void *[]){values};
    division.outputs = (void *[]){values};
    if (divisor > 1) kernel_reduce(&division, count);
}

#endif
