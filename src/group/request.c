#include "group/request.h"

#include <stdlib.h>

#include "group/state.h"

gsync_status request_create(struct progress_engine *engine, gsync_request **request) {
    gsync_group *group = engine->group;
    pthread_mutex_lock(&group->lock);
    bool full = group->references > REQUESTS_MAX;
    gsync_request *made = full ? NULL : requests_take(&group->spare);
    if (!full && !made) made = calloc(1, sizeof *made);
    if (made) group->references++;
    pthread_mutex_unlock(&group->lock);
    if (full)
        return FAIL(GSYNC_ERR_STATE,
                    "%d requests are open, which is the limit: give each to gsync_request_wait",
                    REQUESTS_MAX);
    if (!made) return health_fail(group->health, FAIL_MEMORY("a request"));
    *made = (gsync_request){.group = group, .engine = engine, .counts = made->counts};
    *request = made;
    return GSYNC_OK;
}

void request_discard(gsync_request *request) {
    gsync_group *group = request->group;
    pthread_mutex_lock(&group->lock);
    requests_push(&group->spare, request);
    pthread_mutex_unlock(&group->lock);
    group_release(group);
}

gsync_status group_prepare_requests(gsync_group *group, int count) {
    pthread_mutex_lock(&group->lock);
    for (const gsync_request *spare = group->spare.first; spare && count > 0; spare = spare->next) count--;
    for (gsync_request *made; count > 0 && (made = calloc(1, sizeof *made)); count--)
        requests_push(&group->spare, made);
    pthread_mutex_unlock(&group->lock);
    return count > 0 ? health_fail(group->health, FAIL_MEMORY("a request"))
                     : progress_start(&group->collectives);
}

void request_submit(gsync_request *request, struct request_list *list) {
    pthread_mutex_t *lock = &request->group->lock;
    pthread_mutex_lock(lock);
    requests_push(list, request);
    atomic_fetch_add(&request->engine->pending, 1);
    pthread_mutex_unlock(lock);
}

void request_finish(gsync_request *request, gsync_status status) {
    struct progress_engine *engine = request->engine;
    request->failed = status != GSYNC_OK;
    atomic_fetch_sub(&engine->pending, 1);
    atomic_store(&request->done, true);
    event_count_notify(&engine->finished);
}

bool gsync_request_test(const gsync_request *request) {
    return !request || atomic_load(&request->done) || !group_is_ours(request->group);
}

/* A receive may be posted hours ahead, so its timeout runs only while it is on the `awaited` list. */
static void await_message(gsync_request *request) {
    gsync_group *group = request->group;
    pthread_mutex_lock(&group->lock);
    LIST_INSERT_HEAD(&group->awaited, request, among_awaited);
    pthread_mutex_unlock(&group->lock);
    progress_await(request->engine, &request->done);
    pthread_mutex_lock(&group->lock);
    LIST_REMOVE(request, among_awaited);
    pthread_mutex_unlock(&group->lock);
}

static gsync_status outcome_of(const gsync_request *request) {
    if (!request->failed) return GSYNC_OK;
    TRY(gsync_group_status(request->group));
    return FAIL(GSYNC_ERR_ABORTED, DESTROYED_WITH_REQUESTS);
}

gsync_status gsync_request_wait(gsync_request *request) {
    if (!request) return FAIL(GSYNC_ERR_ARGUMENT, "gsync_request_wait: request is NULL");
    TRY(group_check(request->group));
    if (request->engine == &request->group->p2p) await_message(request);
    else progress_await(request->engine, &request->done);
    gsync_status status = outcome_of(request);
    request_discard(request);
    return status;
}
