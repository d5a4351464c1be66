/* The public point-to-point calls. */
#include "group/arguments.h"
#include "group/state.h"

static gsync_status check_message(const gsync_group *group, const struct p2p_message *message,
                                  gsync_dtype dtype) {
    bool receives = message->signature.kind == CALL_RECV;
    TRY(arguments_check_buffer(message->signature.kind, "buffer", message->buffer, message->signature.count,
                               dtype));
    if ((message->peer >= 0 && message->peer < group->comm.base.size) ||
        (receives && message->peer == GSYNC_ANY_SOURCE))
        return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "%s is %d, but the ranks are 0 to %d",
                receives ? "recv: source" : "send: destination", message->peer, group->comm.base.size - 1);
}

static gsync_status open_messages(gsync_group *group) {
    pthread_mutex_lock(&group->lock);
    struct p2p_state *messages = group->messages;
    gsync_status status = messages ? GSYNC_OK : messages_create(group, &messages);
    group->messages = messages;
    pthread_mutex_unlock(&group->lock);
    return status == GSYNC_OK ? status : health_fail(group->health, status);
}

/* If `blocks` is set, this waits for the request rather than returning it. */
static gsync_status submit_message(gsync_group *group, struct p2p_message message, gsync_dtype dtype,
                                   bool blocks, gsync_request **request) {
    TRY(group_check_healthy(group));
    TRY(check_message(group, &message, dtype));
    if (!blocks && !request) return FAIL(GSYNC_ERR_ARGUMENT, "request is NULL");
    if (!group->messages) TRY(open_messages(group));
    if (!blocks) TRY(progress_start(&group->p2p));
    gsync_request *made;
    TRY(request_create(&group->p2p, &made));
    made->message = message;
    made->message.signature.dtype = (uint8_t)dtype;
    if (message.signature.kind == CALL_SEND) atomic_fetch_add(&group->open_sends, 1);
    request_submit(made, &group->posted);
    messages_wake(group);
    if (blocks) return gsync_request_wait(made);
    progress_wake_thread(&group->p2p);
    *request = made;
    return GSYNC_OK;
}

#define MESSAGE(name, rank, from) \
    ((struct p2p_message){        \
        {.count = count, .root = tag, .kind = CALL_##name}, (char *)buffer, rank, .sender = (from)})

gsync_status gsync_send(gsync_group *group, const void *buffer, size_t count, gsync_dtype dtype,
                        int destination, int tag) {
    return submit_message(group, MESSAGE(SEND, destination, NULL), dtype, true, NULL);
}

gsync_status gsync_isend(gsync_group *group, const void *buffer, size_t count, gsync_dtype dtype,
                         int destination, int tag, gsync_request **request) {
    return submit_message(group, MESSAGE(SEND, destination, NULL), dtype, false, request);
}

gsync_status gsync_recv(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype, int source,
                        int tag, int *sender) {
    return submit_message(group, MESSAGE(RECV, source, sender), dtype, true, NULL);
}

gsync_status gsync_irecv(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype, int source,
                         int tag, int *sender, gsync_request **request) {
    return submit_message(group, MESSAGE(RECV, source, sender), dtype, false, request);
}

gsync_status gsync_irecv_up_to(gsync_group *group, void *buffer, size_t capacity, gsync_dtype dtype,
                               int source, int tag, int *sender, size_t *count, gsync_request **request) {
    struct p2p_message message = {.signature = {.count = capacity, .root = tag, .kind = CALL_RECV},
                                  .buffer = buffer,
                                  .peer = source,
                                  .sender = sender,
                                  .count = count,
                                  .takes_shorter = true};
    return submit_message(group, message, dtype, false, request);
}
