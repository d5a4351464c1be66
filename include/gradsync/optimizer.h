/* The distributed optimizer: accumulates weighted micro-batches, and syncs them to their weighted mean over
 * all ranks. Applying that mean to the weights is the trainer's part, except with local steps. All calls are
 * thread-safe. */
#ifndef GRADSYNC_OPTIMIZER_H
#define GRADSYNC_OPTIMIZER_H

#include "reducer.h"

typedef struct gsync_optimizer gsync_optimizer;

/* What an optimizer communicates through; a program may supply its own. Buffers are host memory, and are
 * never NULL except that only the root's `recv` of a gather and `send` of a scatter are used. */
typedef struct gsync_optimizer_backend {
    size_t size;
    void *context;
    int (*rank)(void *context);
    int (*world_size)(void *context);
    /* Sums float32 or float64 in place, to the same bits on all ranks. */
    gsync_status (*allreduce)(void *context, void *buffer, size_t count, gsync_dtype dtype);
    gsync_status (*broadcast)(void *context, void *buffer, size_t bytes, int root);
    gsync_status (*gather)(void *context, const void *send, void *recv, size_t bytes_per_rank, int root);
    gsync_status (*scatter)(void *context, const void *send, void *recv, size_t bytes_per_rank, int root);
    /* Succeeds on no rank before all have entered it. */
    gsync_status (*barrier)(void *context);
    /* May be NULL. If set, gradients go through this reducer rather than `allreduce`, with its strategy,
     * compression, asynchronous updates and device, and it serves nothing else meanwhile. */
    gsync_reducer *reducer;
} gsync_optimizer_backend;

/* Each fills in a table that starts from GSYNC_INIT. The reducer must outlive the table's users. */
GSYNC_API gsync_status gsync_optimizer_backend_from_reducer(gsync_reducer *reducer,
                                                            gsync_optimizer_backend *backend);
GSYNC_API gsync_status gsync_optimizer_backend_single(gsync_optimizer_backend *backend);

typedef struct gsync_optimizer_config {
    size_t size;
    int accumulation_steps; /* micro-batches until gsync_optimizer_should_sync; 1 */
    double clip_norm;       /* a result of a larger global 2-norm is scaled down to it; 0 never clips.
                               Equal on all ranks */
    bool repeats_calls;     /* the program repeats a save or load that failed; see gsync_optimizer_move */
    size_t micro_batches;   /* of all ranks in a step, if they have numbers; see below. Equal on all ranks */

    /* For local steps; see below. All but the last two are equal on all ranks. */
    int local_steps;       /* that a rank takes alone for each sync of a weight; 0 syncs gradients instead */
    int fragments;         /* the weights are synced in this many parts, in turn; 1. It divides local_steps */
    double outer_rate;     /* 1, which without momentum averages the ranks' weights */
    double outer_momentum; /* Nesterov's, below 1; 0 is none */
    bool keeps_pace;       /* if this rank is slow, it takes fewer steps rather than hold up the others */
    double local_residual; /* the share of what compression has not sent that stays in this rank's parameters,
                              from 0 to 1; 0 */
} gsync_optimizer_config;

/* Collective. Copies the table. `config` may be NULL. */
GSYNC_API gsync_status gsync_optimizer_create(const gsync_optimizer_backend *backend,
                                              const gsync_optimizer_config *config,
                                              gsync_optimizer **optimizer);

/* Local. Call it before destroying the reducer, which it leaves without residuals and free for other use. */
GSYNC_API void gsync_optimizer_destroy(gsync_optimizer *optimizer);

GSYNC_API gsync_status gsync_optimizer_get_config(const gsync_optimizer *optimizer,
                                                  gsync_optimizer_config *config);

/* Local. Adds one micro-batch, whose gradients are the mean over `weight` samples or tokens; they are read
 * before the call returns, or in the order of the device's stream. The first list fixes the types and
 * shapes. A tensor whose data is NULL counts as zeros. Weight 0 counts as a micro-batch and reads nothing.
 * Sums are kept in float32, or float64 for float64 tensors; the three narrower types may stand in for each
 * other in any call. The weight is 0 or from 1e-18 to 1e18, and 1 in the plain form. */
GSYNC_API gsync_status gsync_optimizer_accumulate(gsync_optimizer *optimizer, const gsync_tensor *gradients,
                                                  size_t count);
GSYNC_API gsync_status gsync_optimizer_accumulate_weighted(gsync_optimizer *optimizer,
                                                           const gsync_tensor *gradients, size_t count,
                                                           double weight);

/* Local. Fixes the types and shapes, as the first list would. The data may be NULL. */
GSYNC_API gsync_status gsync_optimizer_register_tensors(gsync_optimizer *optimizer,
                                                        const gsync_tensor *tensors, size_t count);

/* Numbered micro-batches. With config.micro_batches, a step has that many, numbered from 0, and the optimizer
 * shares them among the ranks by their measured speeds. The sync's result has the same bits whichever ranks
 * compute which, unless the reducer compresses. There must be one device for each rank, and no async_updates.
 *
 *     for (int64_t index; gsync_optimizer_next_micro_batch(optimizer, &index) == GSYNC_OK && index >= 0;) {
 *         compute(step, index, gradients);
 *         gsync_optimizer_accumulate_numbered(optimizer, index, gradients, count, 1);
 *     }
 *     status = gsync_optimizer_sync(optimizer, gradients, count, &result);
 *
 * If the sync fails, shrink, move, and run these lines again: they then compute only what was lost. A sync is
 * refused while this rank has a micro-batch left. If all weights are 0, it commits and writes zeros.
 *
 * These four calls are local. The first sets *index to the lowest number that this rank has left, or to -1.
 * The second sets *count to how many it has left, and lists the first `capacity`. Ask just before you
 * compute, since a rank's speed is measured from then. */
GSYNC_API gsync_status gsync_optimizer_next_micro_batch(gsync_optimizer *optimizer, int64_t *index);
GSYNC_API gsync_status gsync_optimizer_get_share(gsync_optimizer *optimizer, int64_t *indices,
                                                 size_t capacity, size_t *count);

/* As gsync_optimizer_accumulate_weighted. `index` is any that this rank has left. Ascending order needs the
 * least memory. */
GSYNC_API gsync_status gsync_optimizer_accumulate_numbered(gsync_optimizer *optimizer, int64_t index,
                                                           const gsync_tensor *gradients, size_t count,
                                                           double weight);

/* Hands over one tensor of a micro-batch early, once the shapes are fixed. In this rank's last micro-batch of
 * a step, each bucket is then reduced as soon as it is full, while the backward pass goes on. The micro-batch
 * still ends with gsync_optimizer_accumulate_numbered, of the same weight, which reads the other tensors. */
GSYNC_API gsync_status gsync_optimizer_mark_ready(gsync_optimizer *optimizer, int64_t index, size_t tensor,
                                                  const gsync_tensor *gradient, double weight);

/* Whether this rank has accumulated at least accumulation_steps micro-batches, or all of its numbered ones,
 * or has taken its local steps. */
GSYNC_API bool gsync_optimizer_should_sync(gsync_optimizer *optimizer);

/* Equal on all ranks. */
typedef struct gsync_sync_result {
    size_t size;
    uint64_t step;          /* syncs committed, this one included */
    uint64_t micro_batches; /* of all ranks; 0, with zero gradients, in the first asynchronous step */
    double weight;          /* their total */
    double norm;            /* before clipping */
    bool clipped;
    bool non_finite; /* the mean holds Inf or NaN: skip the update. Residuals are as before the step */
    /* A numbered micro-batch that held Inf or NaN, and the launch rank that computed it; otherwise -1. */
    int64_t non_finite_micro_batch;
    int non_finite_rank;
} gsync_sync_result;

/* Collective. Writes the weighted mean of all micro-batches of all ranks to `gradients`, and clears them.
 * It may come early, and a rank may have accumulated nothing; with no weight anywhere it is GSYNC_ERR_STATE
 * on all ranks. `result` may be NULL. If the reducer has shard_only, only this rank's shard is written.
 *
 * It succeeds on a rank only once all hold the mean. If it fails, `gradients` and what was accumulated are
 * as before, and it can be called again, after gsync_optimizer_move if the group has failed, or ranks
 * may have failed at different points. If it may have committed elsewhere, accumulating is refused until
 * then. */
GSYNC_API gsync_status gsync_optimizer_sync(gsync_optimizer *optimizer, const gsync_tensor *gradients,
                                            size_t count, gsync_sync_result *result);

/* Collective. With asynchronous updates: returns the step in flight as a sync would, and starts no other.
 * GSYNC_ERR_STATE if there is none. */
GSYNC_API gsync_status gsync_optimizer_drain(gsync_optimizer *optimizer, const gsync_tensor *gradients,
                                             size_t count, gsync_sync_result *result);

/* Local steps, after DiLoCo. With config.local_steps, each rank updates its own parameters, and now and then
 * an outer step applies the weighted mean of the ranks' changes to the shared weights, which the optimizer
 * keeps. It needs a reducer with one device and without shard_only. That reducer's compression applies to the
 * changes. With its async_updates, a transfer overlaps the next steps, and the next outer step applies it.
 *
 *     gsync_optimizer_begin_local_steps(optimizer, parameters, count);
 *     for (int step = 1; step <= steps; step++) {
 *         update(parameters);
 *         gsync_optimizer_local_step(optimizer, samples);
 *         if (step == steps || gsync_optimizer_should_sync(optimizer))
 *             status = gsync_optimizer_outer_step(optimizer, parameters, count, step == steps, NULL);
 *     }
 *
 * Local. In a new job, this makes `parameters` the shared weights; the first outer step fails unless they
 * were equal on all ranks. On a rank that has joined or loaded, it overwrites `parameters` with the shared
 * weights. */
GSYNC_API gsync_status gsync_optimizer_begin_local_steps(gsync_optimizer *optimizer,
                                                         const gsync_tensor *parameters, size_t count);

/* Local. Counts one update of the parameters, from `weight` samples or tokens. */
GSYNC_API gsync_status gsync_optimizer_local_step(gsync_optimizer *optimizer, double weight);

/* Local. Sets *left to the steps until gsync_optimizer_should_sync: at most local_steps / fragments. */
GSYNC_API gsync_status gsync_optimizer_get_steps_left(gsync_optimizer *optimizer, int *left);

/* Local. These copy the shared weights and the outer momentum out and in, as lists like the parameters.
 * Either list may be NULL. Without outer_momentum, that list is ignored. What is set must be equal on all
 * ranks; it changes no parameter, and the next outer step counts the difference as a change. */
GSYNC_API gsync_status gsync_optimizer_get_outer_state(gsync_optimizer *optimizer,
                                                       const gsync_tensor *weights,
                                                       const gsync_tensor *momentum, size_t count);
GSYNC_API gsync_status gsync_optimizer_set_outer_state(gsync_optimizer *optimizer,
                                                       const gsync_tensor *weights,
                                                       const gsync_tensor *momentum, size_t count);

/* Collective. Syncs the next fragment of `parameters` in place. It may come early or late, and after no step
 * at all. With `last` it syncs all that is left, and the parameters are then equal on all ranks; training may
 * still go on. It commits and is repeated as a sync is. `result` may be NULL. Its norm is that of the mean
 * change, and its micro_batches are local steps. If it is non_finite, all parameters are set back to the
 * shared weights. */
GSYNC_API gsync_status gsync_optimizer_outer_step(gsync_optimizer *optimizer, const gsync_tensor *parameters,
                                                  size_t count, bool last, gsync_sync_result *result);

/* Collective. Moves the optimizer and its reducer to `group`, the result of a shrink or a join. A rank that
 * joins calls gsync_reducer_create and gsync_optimizer_create instead. With a backend that has no reducer,
 * `group` is NULL, and the table must already reach the new set of ranks.
 *
 * Then call the sync that failed again. If it had committed on any survivor, *committed (which may be NULL)
 * is true and the sync returns the same result as there, without communicating; otherwise it runs afresh on
 * the new group. Either way every rank applies every step once.
 *
 * The same holds for every collective call here: repeat the one that failed, with the same arguments, before
 * any other collective. A drain, a save or a load that had finished on any survivor returns the same status
 * as there, without communicating. If this call fails, shrink and call it again. A rank whose
 * gsync_optimizer_create failed creates its reducer and optimizer again while the others move.
 *
 * A program may instead save or load on all ranks after the move. The two look alike if the survivors that
 * had finished the call failed next in a collective of the program's own, or in an identical call. The call
 * is then taken for a new one, unless config.repeats_calls is set: so set that if you repeat. */
GSYNC_API gsync_status gsync_optimizer_move(gsync_optimizer *optimizer, gsync_group *group, bool *committed);

/* Local. As gsync_reducer_save and gsync_reducer_load; a record also holds what this rank has accumulated
 * or has in flight, and the shared weights and momentum of local steps. At another number of ranks, sums,
 * weights and residuals are added by the same rule. */
GSYNC_API gsync_status gsync_optimizer_save(gsync_optimizer *optimizer, void *state, size_t capacity,
                                            size_t *bytes);
GSYNC_API gsync_status gsync_optimizer_load(gsync_optimizer *optimizer, const void *state, size_t bytes);

/* Collective. The records of all ranks, in one file that only rank 0 opens. Saving replaces the file whole
 * or not at all, follows a link to it and keeps its permissions. A file that cannot be written or read is the
 * same error on all ranks, and changes nothing. After the loss of a rank, move and repeat the call; every
 * rank should pass the path, since any may be rank 0 by then. A save removes the PATH.*.partial that an
 * earlier one left when its process died. */
GSYNC_API gsync_status gsync_optimizer_save_file(gsync_optimizer *optimizer, const char *path);
GSYNC_API gsync_status gsync_optimizer_load_file(gsync_optimizer *optimizer, const char *path);

#endif
