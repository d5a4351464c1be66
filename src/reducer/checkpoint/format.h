/* Saved state: one record for each rank, as docs/training.md lays out. The format is kept for ever. */
#ifndef REDUCER_CHECKPOINT_FORMAT_H
#define REDUCER_CHECKPOINT_FORMAT_H

#include "reducer/reducer.h"

enum state_kind { STATE_OF_REDUCER = 1, STATE_OF_OPTIMIZER = 2 };

/* Arrays of all the tensors that a record may hold, besides the residual. */
enum state_part { PART_ACCUMULATED, PART_IN_FLIGHT, PARTS };

enum state_flag {
    STATE_HAS_ACCUMULATED = 1 << PART_ACCUMULATED,
    STATE_HAS_IN_FLIGHT = 1 << PART_IN_FLIGHT,
    STATE_HAS_RESIDUAL = 4,
    STATE_HAS_SHAPES = 8,
    STATE_IS_FLAT = 16,     /* the one tensor is a flat buffer */
    STATE_OWES_RESULT = 32, /* an asynchronous step has not been returned yet */
    STATE_FLAGS = 63
};

struct tally {
    double weight;
    uint64_t micro_batches;
};

/* The start of a record, byte for byte. There is no padding. */
struct state_header {
    char magic[8];
    uint32_t version, kind;
    uint64_t bytes; /* of the whole record */
    uint32_t rank, ranks;
    uint32_t flags, copies; /* of each part: one for each device */
    uint64_t tensors;
    uint64_t reducer_step, step;
    struct tally tallies[PARTS];
};

/* Where the contents lie. */
struct state_place {
    const struct plan *plan;
    struct space *space;
    bool has_residual;
    const struct slab *parts[PARTS];
};

/* Completes the header from `place`, whose missing parts are NULL. The rest is as gsync_reducer_save. */
gsync_status state_save(struct state_header header, const struct state_place *place, void *state,
                        size_t capacity, size_t *bytes);

/* The records that one rank is to load, checked. */
struct state_selection {
    const char *data;
    size_t bytes;
    int rank, ranks;
    struct state_header header; /* that they share, with the flags and tallies of this rank's together */
    const char *shapes;
};

gsync_status state_select(const void *state, size_t bytes, enum state_kind kind, int rank, int ranks,
                          struct state_selection *selection);

/* Binds or checks the plan, if the state has shapes. */
gsync_status state_adopt_shapes(const struct state_selection *selection, struct plan *plan);

/* Replaces the residual, and each part that the selection has. With `replicated`, all records hold the same
 * parts, and every device gets one copy; otherwise copy c of each record is added on device c % devices. */
gsync_status state_restore(const struct state_selection *selection, const struct state_place *place,
                           bool replicated);

/* The size of the record that starts the data, which is not checked any further. */
gsync_status state_record_size(const void *data, size_t bytes, struct state_header *header);

/* Sets the checksum of each record to that of its present bytes. */
void state_reseal(void *state, size_t bytes);

#endif
