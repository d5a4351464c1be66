/* The format of saved state: one record for each rank, as docs/training.md describes. Every release must read
 * it. */
#ifndef REDUCER_CHECKPOINT_FORMAT_H
#define REDUCER_CHECKPOINT_FORMAT_H

#include "reducer/flat_buffer.h"

enum state_kind { STATE_OF_REDUCER = 1, STATE_OF_OPTIMIZER = 2 };

enum state_flag {
    STATE_HAS_ACCUMULATED = 1 << BUFFER_COLLECTING,
    STATE_HAS_IN_FLIGHT = 1 << BUFFER_IN_FLIGHT,
    STATE_HAS_RESIDUAL = 4,
    STATE_HAS_SHAPES = 8,
    STATE_IS_FLAT = 16,        /* the one tensor is a flat buffer */
    STATE_RESULT_PENDING = 32, /* an asynchronous step has not been returned yet */
    STATE_FLAGS = 63
};

/* The start of a record, byte for byte. There is no padding. */
struct state_header {
    char magic[8];
    uint32_t version, kind;
    uint64_t bytes; /* of the whole record */
    uint32_t rank, ranks;
    uint32_t flags, copies; /* of each buffer: one for each device */
    uint64_t tensors;
    uint64_t reducer_step, step;
    struct batch_totals totals[BUFFER_ROLES];
};

/* What is saved or restored: the buffers that are filled, and the backend's residual if it has one. */
struct state_contents {
    const struct bucket_layout *layout;
    struct memory_backend *backend;
    struct double_buffer *buffers;
};

/* Completes the header from `contents`. The other arguments are those of gsync_reducer_save. */
gsync_status state_save(struct state_header header, const struct state_contents *contents, void *state,
                        size_t capacity, size_t *bytes);

/* Saved state that has been checked, and the rank that is to load its share of it. */
struct state_selection {
    const char *data;
    size_t bytes;
    int rank, ranks;
    struct state_header
        header; /* what the records share, with the flags and totals of this rank's records merged */
    const char *shapes;
};

/* A `rank` of NO_RANK selects all the records that there are, and misses none. */
gsync_status state_select(const void *state, size_t bytes, enum state_kind kind, int rank, int ranks,
                          struct state_selection *selection);

/* Binds the layout to the saved shapes, or checks it against them. It does nothing if there are none. */
gsync_status state_adopt_shapes(const struct state_selection *selection, struct bucket_layout *layout);

/* Refuses state that has a step in flight, unless steps are `asynchronous`. */
gsync_status state_check_in_flight(const struct state_selection *selection, bool asynchronous);

/* Replaces the residual and the double buffer. A reducer's records all hold the same result, so every device
 * gets one copy. An optimizer's hold sums that are not reduced yet, so copy c of each selected record is
 * added on device c % devices. */
gsync_status state_restore(const struct state_selection *selection, const struct state_contents *contents);

/* Reads the header of the first record, and checks only its magic, version and size. */
gsync_status state_record_size(const void *data, size_t bytes, struct state_header *header);

/* Sets the checksum of each record to that of its present bytes. */
void state_reseal(void *state, size_t bytes);

#endif
