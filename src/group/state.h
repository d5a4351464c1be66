/* The inside of a group, for this folder alone. */
#ifndef GROUP_STATE_H
#define GROUP_STATE_H

#include "collective/communicator.h"
#include "group/group.h"
#include "group/request.h"
#include "os/fd.h"

struct gsync_group {
    uint64_t process; /* the token of the one that made it */
    struct communicator comm;

    struct progress_engine collectives;
    _Atomic gsync_algorithm algorithm; /* of calls made from now on */
    size_t *starts, *recv_starts;      /* of the running call: size + 1 each */

    struct progress_engine p2p;
    _Atomic(struct p2p_state *) messages; /* made by the first message */
    _Atomic uint64_t message_bytes;
    _Atomic int open_sends;

    /* Open requests keep what follows, and the workers, past gsync_group_destroy. */
    pthread_mutex_t lock;
    int references;
    struct request_list queued; /* collectives */
    struct request_list posted; /* messages that the driver has not seen */
    struct request_list spare;
    LIST_HEAD(, gsync_request) awaited; /* messages that a thread waits for */
    struct health *health;              /* NULL once destroyed */
    struct saved_error *final_error;    /* its status by then */
};

#define DESTROYED_WITH_REQUESTS "the group was destroyed with requests pending"

void group_release(gsync_group *group);

static inline bool group_is_ours(const gsync_group *group) { return group->process == process_token(); }

static inline gsync_status group_check(const gsync_group *group) {
    if (!group) return FAIL(GSYNC_ERR_ARGUMENT, "group is NULL");
    if (group_is_ours(group)) return GSYNC_OK;
    return FAIL(GSYNC_ERR_STATE, "a forked child cannot use its parent's group");
}

/* For a call that is to start now. */
static inline gsync_status group_check_healthy(const gsync_group *group) {
    TRY(group_check(group));
    return atomic_load_explicit(&group->health->status, memory_order_relaxed) == GSYNC_OK
               ? GSYNC_OK
               : health_error(group->health);
}

/* With the baton. Collectives count from 1, and the watch tells other ranks how far this one has come. */
static inline uint64_t group_start_call(gsync_group *group) {
    uint64_t number = atomic_load_explicit(&group->health->started, memory_order_relaxed) + 1;
    atomic_store_explicit(&group->health->started, number, memory_order_relaxed);
    return number;
}

static inline void group_finish_call(gsync_group *group, uint64_t number) {
    atomic_store_explicit(&group->health->finished, number, memory_order_relaxed);
}

/* Runs a prepared call after those before it, and sets its number; or only queues it. */
gsync_status queue_run(gsync_group *group, struct collective_call *call);
gsync_status queue_start(gsync_group *group, const struct collective_call *call, gsync_request **request);
void queue_progress(gsync_group *group);

gsync_status messages_create(gsync_group *group, struct p2p_state **messages);
void messages_wake(gsync_group *group); /* wakes the driver */
void messages_progress(gsync_group *group);
void messages_destroy(struct p2p_state *messages);

/* The fields of a config on how data moves, which all ranks must share. */
enum { SHARED_FIELDS = 7 };
void config_shared_fields(const gsync_group_config *config, int64_t values[SHARED_FIELDS]);
const char *config_shared_field_name(int field);

/* Like group_resolve_config, but what `given` leaves at zero comes from `parent`. */
gsync_status config_inherit(const gsync_group_config *given, const gsync_group_config *parent,
                            gsync_group_config *resolved);

#endif
