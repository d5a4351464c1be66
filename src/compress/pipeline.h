/* Runs a protocol over the chunks of a bucket, compressing one while the last is on the wire. */
#ifndef COMPRESS_PIPELINE_H
#define COMPRESS_PIPELINE_H

#include "compress/protocol.h"

/* One chunk is being compressed, one is on its way to the owners, and one on its way back. */
enum { PIPELINE_SLOTS = 3 };

/* A bucket cut into chunks of nearly equal size. */
struct layout {
    size_t count, chunks, chunk_count;
};

/* `most` elements a chunk is a multiple of BLOCK_COUNT. */
struct layout layout_of(size_t count, size_t most);

/* The size of a dense bucket of equal traffic. */
size_t layout_bytes(const struct sync *sync, const struct layout *layout);

/* What pipeline_run needs of `buffers`. */
size_t pipeline_bytes(const struct sync *sync, size_t chunk_count);

/* Collective. A failure fails the group, and no transfer is left running. */
gsync_status pipeline_run(const struct sync *sync, const struct layout *layout, char *buffers, bool *finite);

#endif
