/* A call that has been accepted and may not have finished. */
#ifndef GROUP_REQUEST_H
#define GROUP_REQUEST_H

#include <sys/queue.h>

#include "collective/args.h"
#include "group/match_queue.h"
#include "group/progress_engine.h"

enum { REQUESTS_MAX = 1 << 20 };

struct collective_call {
    struct collective_args
        args;    /* the caller sets kind, dtype, op, root, count, send and recv as the user gave them */
    bool uneven; /* and these, for the uneven forms */
    const size_t *counts; /* of `send`, for an all-to-all */
    const size_t *recv_counts;
    char *front; /* where the result moves afterwards: a scatter with send == recv works on its own part */
};

/* Refuses what is wrong, naming the argument; else completes the task but for its number, its algorithm
 * and its `starts`. */
gsync_status call_prepare(struct collective_call *call, int rank, int size);

struct p2p_message {
    struct call_signature signature; /* the tag is its root */
    char *buffer;
    int peer;
    int *sender;
    uint64_t id; /* pairs an offer with its acceptance */
    bool cleared;
    struct match_entry entry; /* while it waits for the other side */
};

struct gsync_request {
    gsync_request *next;
    gsync_group *group;
    struct progress_engine *engine;
    _Atomic bool done;
    bool failed; /* with the group's error; or, if that has none, dropped as it was destroyed */
    LIST_ENTRY(gsync_request) among_awaited;
    union {
        struct collective_call call;
        struct p2p_message message;
    };
    size_t *counts; /* the copy of an uneven call's; kept when the request is used again */
};

/* First in, first out. */
struct request_list {
    gsync_request *first, *last;
};

static inline void requests_push(struct request_list *list, gsync_request *request) {
    request->next = NULL;
    if (list->first) list->last->next = request;
    else list->first = request;
    list->last = request;
}

/* NULL if there is none. */
static inline gsync_request *requests_take(struct request_list *list) {
    gsync_request *taken = list->first;
    if (taken) list->first = taken->next;
    return taken;
}

/* Requests that were waited for are used again, so a steady stream of calls allocates nothing. */
gsync_status request_create(struct progress_engine *engine, gsync_request **request);
void request_discard(gsync_request *request);

/* Appends it to `list`, which the group's lock guards, as pending. */
void request_submit(gsync_request *request, struct request_list *list);

/* By the driver. */
void request_finish(gsync_request *request, gsync_status status);

#endif
