/* Runs a protocol over the chunks of a bucket as a three-stage pipeline, so that compression overlaps
 * communication. */
#ifndef COMPRESS_PIPELINE_H
#define COMPRESS_PIPELINE_H

#include "compress/protocol.h"

/* One chunk is being compressed, one is on its way to the owners, and one on its way back. */
enum { CHUNKS_IN_FLIGHT = 3 };

/* A bucket cut into chunks of nearly equal size. */
struct chunk_layout {
    size_t count, chunks, chunk_count;
};

/* `most` is the limit on the elements of a chunk, and a multiple of BLOCK_COUNT. */
struct chunk_layout split_in_chunks(size_t count, size_t most);

/* The size of the bucket whose dense all-reduce would send as many bytes. */
size_t compressed_size(const struct compressed_sync *sync, const struct chunk_layout *layout);

/* The size of the `buffers` of run_chunk_pipeline. */
size_t chunk_buffer_bytes(const struct compressed_sync *sync, size_t chunk_count);

/* Collective. A failure fails the group, and leaves no request running. */
gsync_status run_chunk_pipeline(const struct compressed_sync *sync, const struct chunk_layout *layout,
                                char *buffers, bool *finite);

#endif
