/* Gives the outer state of local steps to ranks that have joined. It travels as a saved record, which also
 * holds the shapes. The ranks that have it take turns to send, and the others go on training meanwhile. */
#include <gradsync/collectives.h>
#include <stdlib.h>

#include "optimizer/optimizer.h"

static struct state_contents outer_contents(gsync_optimizer *optimizer, struct double_buffer *empty) {
    return (struct state_contents){optimizer->layout, optimizer->memory, empty, &optimizer->local->outer,
                                   .omits_residual = true};
}

/* If `record` is NULL, this only measures. */
static gsync_status save_outer(gsync_optimizer *optimizer, char *record, size_t *bytes) {
    struct double_buffer empty = {0};
    struct state_contents contents = outer_contents(optimizer, &empty);
    struct state_header header = {.kind = STATE_OF_OPTIMIZER, .ranks = 1, .copies = 1};
    return state_save(header, &contents, record, record ? *bytes : 0, bytes);
}

static gsync_status send_state(gsync_optimizer *optimizer, int destination, size_t bytes, char **record) {
    if (!*record) {
        if (!(*record = malloc(bytes))) return FAIL_MEMORY("the outer state");
        TRY(save_outer(optimizer, *record, &bytes));
    }
    return gsync_send(reducer_group(optimizer->backend.reducer), *record, bytes, GSYNC_U8, destination, 0);
}

static gsync_status receive_state(gsync_optimizer *optimizer, int source, size_t bytes, char **record) {
    if (!(*record = malloc(bytes))) return FAIL_MEMORY("the outer state");
    TRY(gsync_recv(reducer_group(optimizer->backend.reducer), *record, bytes, GSYNC_U8, source, 0, NULL));
    struct state_selection selection;
    TRY(state_select(*record, bytes, STATE_OF_OPTIMIZER, NO_RANK, 1, &selection));
    selection.outer_is_own = false;
    bool was_bound = optimizer->layout->bound;
    TRY(state_adopt_shapes(&selection, optimizer->layout));
    TRY(optimizer_reserve(optimizer, was_bound));
    struct state_contents contents = outer_contents(optimizer, NULL);
    return state_restore_outer(&selection, &contents);
}

/* The ranks gather the sizes of their records, which is 0 on a rank that has none. */
gsync_status local_join(gsync_optimizer *optimizer) {
    size_t own_bytes = 0;
    if (optimizer->local->outer.begun)
        TRY(reducer_fail_group(optimizer->backend.reducer, save_outer(optimizer, NULL, &own_bytes)));
    struct rank_summary total = {.highest = own_bytes};
    TRY(optimizer_combine(optimizer, &total, NULL));
    int me = optimizer->channel.rank, ranks = optimizer->channel.ranks;
    gsync_status status = GSYNC_OK;
    char *record = NULL;
    /* A catch-up sends the trainer's state from the lowest rank, so this starts from the highest. */
    for (int rank = 0, source = 0; total.highest && rank < ranks && status == GSYNC_OK; rank++) {
        if (optimizer->summaries[rank].highest) continue;
        do source = (source + ranks - 1) % ranks;
        while (!optimizer->summaries[source].highest);
        size_t bytes = optimizer->summaries[source].highest;
        if (me == source) status = send_state(optimizer, rank, bytes, &record);
        if (me == rank) status = receive_state(optimizer, source, bytes, &record);
    }
    free(record);
    return reducer_fail_group(optimizer->backend.reducer, status);
}
