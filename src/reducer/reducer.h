/* The inside of a reducer, shared by the files of this folder and by the optimizer.
 *
 * A pass takes every bucket of a plan through the group once. It is driven by one thread at a time: the
 * reducer's own while the caller does something else, and the caller's as soon as it waits. */
#ifndef REDUCER_REDUCER_H
#define REDUCER_REDUCER_H

#include <pthread.h>

#include "base/error.h"
#include "reducer/config.h"
#include "reducer/flat_buffer.h"
#include "reducer/stats.h"
#include "reducer/trace.h"
#include "reducer/tuner.h"

/* One tensor on one device. */
struct binding {
    struct view registered, current;
    gsync_event *written; /* the caller's work that produces it */
    bool marked;
    bool absent; /* it contributes zeros, whatever `current` holds */
};

/* Tensor t of device d has bindings[d * plan.slot_count + t]. */
struct layout {
    struct plan plan;
    struct binding *bindings;
};

struct pass {
    struct layout *layout;
    const struct slab *from, *to; /* if set, the data lies here rather than where the bindings say */
    size_t base;                  /* the place of its first element in the residual */
    bool sum;
    bool gathers; /* parameters' shards, rather than reducing gradients */
};

/* The reducer's mutex guards this, but for `finite` and `codec`, which are the driving thread's. */
struct progress {
    bool active, driving, done;
    bool in_background; /* the reducer's thread may drive */
    uint64_t step;      /* steps before the one that the pass belongs to */
    size_t next_bucket;
    size_t *unmarked; /* for each bucket */
    gsync_event *written[SPACE_DEVICES_MAX];
    int64_t background_ns;
    bool finite;      /* as far as the residual is concerned */
    enum codec codec; /* of the last compressed one */
    struct saved_error error;
};

/* What the residual and the step in flight stand for. */
enum use { USE_NONE, USE_FLAT, USE_LIST, USE_OPTIMIZER };

enum flight_state { FLIGHT_NONE, FLIGHT_UNDER_WAY, FLIGHT_LANDED };

struct gsync_reducer {
    struct reducer_settings settings;
    uint64_t process; /* that created it */
    struct space *space;
    struct layout flat, list;
    struct slab staging; /* one bucket */
    struct slab views;
    enum use use;
    size_t flat_extent; /* how far flat steps have reached into the residual */
    size_t parts_end;   /* of the parts not yet settled; 0 if there are none */
    bool parts_overflowed;
    uint64_t step; /* steps made; written under the mutex */
    bool marking;  /* a step of marks has begun; under the mutex */

    /* Asynchronous updates: one slab is in flight while the other is emptied and filled. */
    struct slab flights[2];
    int filling;
    enum flight_state flight;

    /* What belongs to one group. */
    gsync_group *group;
    struct compressor *compressor;
    struct tuner tuner;
    bool list_compared; /* with the other ranks' */

    pthread_mutex_t mutex;
    pthread_cond_t work_arrived, work_done;
    pthread_t thread;
    bool has_thread, stopping;
    struct pass pass;
    struct progress progress;
    struct stats stats;
    gsync_device_path device_path;
    struct trace *trace;
};

static inline bool reducer_compresses(const gsync_reducer *reducer) {
    return !compression_is_off(&reducer->settings.compression);
}

static inline size_t layout_bindings(const gsync_reducer *reducer, const struct layout *layout) {
    return layout->plan.slot_count * (size_t)reducer->space->devices;
}

/* reducer.c */
/* Makes room for a layout whose plan has just been checked. A failure leaves the plan as `was_bound` says. */
gsync_status reducer_reserve(gsync_reducer *reducer, struct layout *layout, bool was_bound);

void reducer_set_step(gsync_reducer *reducer, uint64_t step);

/* Refuses a NULL reducer, and one in the middle of a step of marks. */
gsync_status reducer_check_idle(gsync_reducer *reducer);

/* Refuses a use that would mix up the residual or the step in flight of an earlier one. */
gsync_status reducer_check_use(const gsync_reducer *reducer, enum use use);

/* Other ranks wait for a step that has begun, so any failure in it, even a local one, fails the group. */
gsync_status reducer_fail_all(gsync_reducer *reducer, gsync_status status);

/* The same for what comes before a step, where a refusal of the caller's arguments has done nothing. */
static inline gsync_status reducer_fail_unless_refused(gsync_reducer *reducer, gsync_status status) {
    bool refused = status == GSYNC_ERR_ARGUMENT || status == GSYNC_ERR_STATE;
    return refused ? status : reducer_fail_all(reducer, status);
}

/* Frees the reducer for another use: drops the residual, and the list unless there are views of it. */
void reducer_forget(gsync_reducer *reducer);

/* gsync_reducer_move, but the last pass is left to be settled. */
gsync_status reducer_move(gsync_reducer *reducer, gsync_group *group);

/* pass.c. Every pass that was started is finished, and then settled. */
enum pass_start {
    PASS_NOW, /* all is ready, and the caller is about to finish it */
    PASS_IN_BACKGROUND,
    PASS_AS_MARKED
};

void *pass_thread(void *argument); /* the reducer */
gsync_status pass_start(gsync_reducer *reducer, const struct pass *pass, enum pass_start start);
gsync_status pass_finish(gsync_reducer *reducer);

/* These are called with the mutex held. */
void pass_start_locked(gsync_reducer *reducer, const struct pass *pass, enum pass_start start);
void pass_mark_locked(gsync_reducer *reducer, size_t slot);
void end_marking_locked(gsync_reducer *reducer);

/* Ends whatever pass there is. One that waits for marks is cut short. */
void pass_give_up(gsync_reducer *reducer);

/* Keeps or drops what the last pass did to the residual, and counts it as a step or not. */
void pass_settle(gsync_reducer *reducer, bool keep_residual, bool count_step);

/* Finishes the pass, and settles it by its own outcome. */
gsync_status pass_complete(gsync_reducer *reducer);

/* More parts may follow a flat buffer, and any can overflow, so theirs are settled together, later. */
void parts_settle(gsync_reducer *reducer);

/* bucket.c: the work of a pass, for the driving thread. */
gsync_status await_event(struct space *space, int device, gsync_event **event);
gsync_status pass_open(gsync_reducer *reducer);
gsync_status bucket_run(gsync_reducer *reducer, const struct bucket *bucket);
size_t bucket_pieces(const gsync_reducer *reducer, const struct bucket *bucket);

/* flight.c: asynchronous updates. */
gsync_status flight_fill(gsync_reducer *reducer, const struct layout *layout, size_t binding);
gsync_status flight_land(gsync_reducer *reducer);

/* Sends off what was filled in, and writes the previous result where the bindings say. */
gsync_status flight_exchange(gsync_reducer *reducer, struct layout *layout);

#endif
