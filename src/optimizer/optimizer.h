/* The inside of an optimizer, for the files of this folder. Each public call holds its mutex throughout.
 *
 * A sync is a two-phase commit without a coordinator:
 *
 *  1. Prepare. Each rank reduces what it accumulated into a separate result buffer, and the ranks sum their
 *     weights and norms. What was accumulated is untouched, so a failure here loses nothing.
 *  2. Commit. Each rank passes a collective that none leaves before all have entered it, and only then clears
 * what it accumulated and counts the step. With the reducer's own backend that is the all-gather of the
 * weights and norms itself, and with any other a barrier after it.
 *
 * So if any rank has committed, every other rank is prepared: it holds the same result and can commit alone.
 * After a failure, gsync_optimizer_move compares the survivors' step counts. If one is ahead the others take
 * its weight and norm and commit too, and otherwise all abort and run the sync again. The other collective
 * calls commit in the same way; see outcome.h. */
#ifndef OPTIMIZER_OPTIMIZER_H
#define OPTIMIZER_OPTIMIZER_H

#include <gradsync/optimizer.h>

#include "optimizer/local_steps.h"
#include "optimizer/outcome.h"
#include "optimizer/reduction.h"

/* A sync goes through these in order, and returns to IDLE. An abort returns there from any state before
 * COMMITTED. */
enum commit_state {
    SYNC_IDLE,
    SYNC_REDUCING, /* the reducer has started; an asynchronous optimizer stays here between syncs */
    SYNC_REDUCED,  /* `result` holds the sum over ranks */
    SYNC_PREPARED, /* another rank may have committed */
    SYNC_COMMITTED /* the caller has not received the result yet */
};

struct prepared_sync {
    gsync_sync_result result;
    bool drains, ends; /* as in struct sync_call */
    int rank, ranks;   /* at the time of the sync; they say which shard it returns */
};

struct gsync_optimizer {
    pthread_mutex_t mutex;
    uint64_t process; /* that created it */
    gsync_optimizer_config config;
    gsync_optimizer_backend backend;
    struct channel channel;
    struct rank_summary *summaries;       /* one for each rank */
    struct optimizer_position *positions; /* likewise */

    /* The memory backend and the layout are the reducer's, if there is one. */
    struct memory_backend *memory;
    struct bucket_layout *layout, own_layout;
    bool asynchronous, shard_only;
    bool commits_by_combining; /* the backend is the reducer's own, and a sync needs no barrier */
    bool layout_agreed;        /* the ranks are known to have the same layout */

    struct double_buffer buffers; /* sums of gradients times their weights */
    struct numbered *numbered;    /* NULL without config.micro_batches; otherwise it holds the sums */
    struct local_steps *local;    /* NULL without config.local_steps */
    struct flat_buffer result;
    struct sync_reduction reduction;
    uint64_t step;
    enum commit_state state;
    struct prepared_sync prepared;
    gsync_sync_result committed; /* of the last step */
    bool swap_is_due; /* a move has committed a sync that the caller has yet to make, and may still accumulate
                         for */
    struct call_outcome outcome;
};

/* Runs `call` with the mutex held, and returns its status. */
#define LOCKED(optimizer, call)                                                     \
    do {                                                                            \
        if (!(optimizer)) return FAIL(GSYNC_ERR_ARGUMENT, "the optimizer is NULL"); \
        pthread_mutex_lock(&(optimizer)->mutex);                                    \
        gsync_status locked_ = (call);                                              \
        pthread_mutex_unlock(&(optimizer)->mutex);                                  \
        return locked_;                                                             \
    } while (0)

/* backend.c. These call the user's gsync_optimizer_backend, and make sure that a failure has a message. */
gsync_status optimizer_read_backend(const gsync_optimizer_backend *given, gsync_optimizer_backend *backend);
gsync_status
optimizer_connect(gsync_optimizer *optimizer); /* asks for the rank and size, and sets `channel` */
gsync_status optimizer_allreduce(gsync_optimizer *optimizer, void *buffer, size_t count, gsync_dtype dtype);
gsync_status optimizer_scatter(gsync_optimizer *optimizer, const void *send, void *recv,
                               size_t bytes_per_rank);
gsync_status optimizer_allgather(gsync_optimizer *optimizer, const void *own, void *all,
                                 size_t bytes_per_rank);
gsync_status optimizer_barrier(gsync_optimizer *optimizer);

/* Collective. Gathers the summaries of all ranks in `summaries`, and replaces this rank's with their total.
 * If the digests differ, it fails with the first of the `facts` that does. `facts` is NULL where there is no
 * digest. */
gsync_status optimizer_combine(gsync_optimizer *optimizer, struct rank_summary *summary,
                               const struct facts *facts);

/* optimizer.c */
gsync_status optimizer_prepare_layout(gsync_optimizer *optimizer, size_t tensors);
gsync_status optimizer_reserve(gsync_optimizer *optimizer, bool was_bound); /* as reducer_reserve */
gsync_status optimizer_adopt(gsync_optimizer *optimizer, const gsync_tensor *tensors, size_t count);

/* accumulate.c. Refuses a weight that is out of range, and a state in which nothing may be accumulated. */
gsync_status accumulate_check(const gsync_optimizer *optimizer, double weight);

/* sync.c */
void sync_wait(gsync_optimizer *optimizer);  /* waits for the reducer; the next sync reports a failure */
void sync_abort(gsync_optimizer *optimizer); /* returns to the state before the reduction */

/* In a move: commits the step if another rank has, and otherwise aborts it. */
gsync_status sync_catch_up(gsync_optimizer *optimizer, const struct optimizer_position *furthest);

/* A sync or a drain, or with local steps one of their outer steps. */
gsync_status sync_run(gsync_optimizer *optimizer, const gsync_tensor *tensors, size_t count, bool drains,
                      bool ends, gsync_sync_result *result);

/* mean.c. The first sets prepared.result, which the others read. */
void mean_describe(gsync_optimizer *optimizer, const struct rank_summary *total);

/* The scaling that turns the reduced sums into the mean: the division by the weight, and clipping. */
struct vector_step mean_scaling(const gsync_optimizer *optimizer);

/* A mean that is finite in float32 may still overflow a 16-bit tensor. If the first says so, which it does on
 * all ranks or none, the second is a collective that finds out and sets non_finite. */
bool mean_may_overflow(const gsync_optimizer *optimizer);
gsync_status mean_check_overflow(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count);
gsync_status mean_write(gsync_optimizer *optimizer, const gsync_tensor *gradients, size_t count);

/* checkpoint.c: gsync_optimizer_save, and gsync_optimizer_load in two halves, of which only the first
 * can refuse the state. */
gsync_status checkpoint_save(gsync_optimizer *optimizer, void *state, size_t capacity, size_t *bytes);
gsync_status checkpoint_select(gsync_optimizer *optimizer, const void *state, size_t bytes,
                               struct state_selection *selection);
gsync_status checkpoint_restore(gsync_optimizer *optimizer, const struct state_selection *selection);

#endif
