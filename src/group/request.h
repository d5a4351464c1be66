/* A request is a call that has been accepted and may not have finished. */
#ifndef GROUP_REQUEST_H
#define GROUP_REQUEST_H

#include <sys/queue.h>

#include "collective/args.h"
#include "group/match_queue.h"
#include "group/progress_engine.h"

enum { REQUESTS_MAX = 1 << 20 };

struct collective_call {
    struct collective_args args; /* at first, as the user gave them */
    bool uneven;                 /* whether the call has counts for each rank */
    const size_t *counts;        /* of `send`, for an all-to-all */
    const size_t *recv_counts;
    char *front; /* where the result moves afterwards, in a scatter with send == recv */
};

/* Validates the call, and completes its arguments except for the number, the algorithm and the `starts`. */
gsync_status call_prepare(struct collective_call *call, int rank, int size);

struct p2p_message {
    struct call_signature signature; /* its `root` holds the tag */
    char *buffer;
    int peer;
    int *sender;
    size_t *count;      /* receives the message's count; may be NULL */
    bool takes_shorter; /* the signature's count is only a capacity until a message has matched */
    uint64_t id;        /* pairs an RTS with its CTS */
    bool cleared;
    struct match_entry entry; /* while it waits for the other side */
};

struct gsync_request {
    gsync_request *next;
    gsync_group *group;
    struct progress_engine *engine;
    _Atomic bool done;
    bool failed; /* with the group's error, or else cancelled by gsync_group_destroy */
    LIST_ENTRY(gsync_request) among_awaited;
    union {
        struct collective_call call;
        struct p2p_message message;
    };
    size_t *counts; /* a copy of an uneven call's; kept when the request is reused */
};

/* A FIFO list. */
struct request_list {
    gsync_request *first, *last;
};

static inline void requests_push(struct request_list *list, gsync_request *request) {
    request->next = NULL;
    if (list->first) list->last->next = request;
    else list->first = request;
    list->last = request;
}

/* Returns NULL if the list is empty. */
static inline gsync_request *requests_take(struct request_list *list) {
    gsync_request *taken = list->first;
    if (taken) list->first = taken->next;
    return taken;
}

/* Discarded requests go to a free list, so a steady stream of calls allocates nothing. */
gsync_status request_create(struct progress_engine *engine, gsync_request **request);
void request_discard(gsync_request *request);

/* Makes the request pending and appends it to `list`, which the group's lock guards. */
void request_submit(gsync_request *request, struct request_list *list);

/* The caller holds the progress lock. */
void request_finish(gsync_request *request, gsync_status status);

#endif
