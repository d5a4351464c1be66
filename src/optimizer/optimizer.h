/* The inside of an optimizer, shared by the files of this folder. Its mutex is held throughout each call.
 *
 * A sync reduces what was accumulated into a slab beside it, adds up the ranks' weights, and passes a
 * barrier. Only then does it commit. So when any rank has committed, every other is prepared: it holds the
 * same result, and can commit later without anybody's help. */
#ifndef OPTIMIZER_OPTIMIZER_H
#define OPTIMIZER_OPTIMIZER_H

#include <gradsync/optimizer.h>

#include "optimizer/norm.h"
#include "reducer/checkpoint/format.h"

/* Gradients times their weights. */
struct sums {
    struct slab slab;
    struct tally tally;
    bool filled; /* otherwise it stands for zeros, whatever the slab holds */
};

enum stage {
    STAGE_IDLE,
    STAGE_REDUCING, /* asynchronous: the step in flight is on its way */
    STAGE_REDUCED,  /* `result` holds the sum over ranks */
    STAGE_PREPARED, /* and `outcome` is known; the barrier is not known to have passed anywhere */
    STAGE_COMMITTED /* the caller has yet to get it */
};

struct outcome {
    gsync_sync_result result;
    bool drains;
    int rank, ranks; /* whose shard it is */
};

/* What ranks tell each other, and the total that they all get back. */
struct report {
    uint64_t digest; /* of what must be equal */
    uint64_t step;   /* in total, the highest */
    struct tally reduced;
    struct squares squares; /* of this rank's share of the result */
    double next_weight;     /* asynchronous: of the step about to start */
    uint32_t owes;          /* in total, that of the highest step */
    uint32_t differs;       /* in total only */
};

struct gsync_optimizer {
    pthread_mutex_t mutex;
    uint64_t process; /* that created it */
    gsync_optimizer_config config;
    gsync_optimizer_backend backend;
    struct channel channel;
    struct report *reports; /* one for each rank */

    /* The reducer's, if there is one. */
    struct space *space;
    struct plan *plan, own_plan;
    bool asynchronous, shard_only;
    bool plan_compared; /* with the other ranks' */

    struct sums sums[PARTS];
    struct slab result;
    uint64_t step;
    bool owes; /* an asynchronous step has been taken but not returned */
    enum stage stage;
    struct outcome outcome;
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

/* backend.c: the table's calls, with a message for each failure. */
gsync_status backend_read(const gsync_optimizer_backend *given, gsync_optimizer_backend *backend);
gsync_status backend_connect(gsync_optimizer *optimizer); /* asks for the rank and size, and sets `channel` */
gsync_status backend_allreduce(gsync_optimizer *optimizer, void *buffer, size_t count, gsync_dtype dtype);
gsync_status backend_scatter(gsync_optimizer *optimizer, const void *send, void *recv, size_t bytes_per_rank);
gsync_status backend_barrier(gsync_optimizer *optimizer);

/* Collective. Replaces the report with the total of all. */
gsync_status backend_total(gsync_optimizer *optimizer, struct report *report);

/* optimizer.c */
gsync_status optimizer_prepare_plan(gsync_optimizer *optimizer, size_t tensors);
gsync_status optimizer_reserve(gsync_optimizer *optimizer, bool was_bound); /* as reducer_reserve */
gsync_status optimizer_adopt(gsync_optimizer *optimizer, const gsync_tensor *tensors, size_t count);

/* sync.c */
void sync_land(gsync_optimizer *optimizer);    /* waits for a step in flight; a sync reports its failure */
void sync_abandon(gsync_optimizer *optimizer); /* goes back to before the reduction */
void sync_commit(gsync_optimizer *optimizer);

/* checkpoint.c: gsync_optimizer_save, and gsync_optimizer_load in two halves, of which the first checks. */
gsync_status checkpoint_save(gsync_optimizer *optimizer, void *state, size_t capacity, size_t *bytes);
gsync_status checkpoint_select(gsync_optimizer *optimizer, const void *state, size_t bytes,
                               struct state_selection *selection);
gsync_status checkpoint_restore(gsync_optimizer *optimizer, const struct state_selection *selection);

#endif
