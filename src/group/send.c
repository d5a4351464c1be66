/* The public calls that send and receive. */
#include "group/state.h"

#include "group/arguments.h"

static gsync_status check_message(const gsync_group *group, const struct message *message,
                                  gsync_dtype dtype) {
    bool receives = message->id.kind == CALL_RECV;
    TRY(arguments_check_buffer(message->id.kind, "buffer", message->buffer, message->id.count, dtype));
    if ((message->peer >= 0 && message->peer < group->size) ||
        (receives && message->peer == GSYNC_ANY_SOURCE))
        return GSYNC_OK;
    return FAIL(GSYNC_ERR_ARGUMENT, "%s is %d, but the ranks are 0 to %d",
                receives ? "recv: source" : "send: destination", message->peer, group->size - 1);
}

static gsync_status open_messages(gsync_group *group) {
    pthread_mutex_lock(&group->lock);
    struct messages *messages = group->messages;
    gsync_status status = messages ? GSYNC_OK : messages_create(group, &messages);
    group->messages = messages;
    pthread_mutex_unlock(&group->lock);
    return status == GSYNC_OK ? status : health_fail(group->health, status);
}

/* With `blocks`, waits rather than giving out the request. */
static gsync_status pass_message(gsync_group *group, struct message message, gsync_dtype dtype, bool blocks,
                                 gsync_request **request) {
    TRY(group_check_sound(group));
    TRY(check_message(group, &message, dtype));
    if (!blocks && !request) return FAIL(GSYNC_ERR_ARGUMENT, "request is NULL");
    if (!group->messages) TRY(open_messages(group));
    if (!blocks) TRY(worker_start(&group->messenger));
    gsync_request *made;
    TRY(request_create(&group->messenger, &made));
    made->message = message;
    made->message.id.dtype = (uint8_t)dtype;
    if (message.id.kind == CALL_SEND) atomic_fetch_add(&group->open_sends, 1);
    request_submit(made, &group->posted);
    messages_kick(group);
    if (blocks) return gsync_request_wait(made);
    worker_summon(&group->messenger);
    *request = made;
    return GSYNC_OK;
}

static struct message outgoing(const void *buffer, size_t count, int destination, int tag) {
    return (struct message){.id = {.count = count, .root = tag, .kind = CALL_SEND},
                            .buffer = (char *)buffer,
                            .peer = destination};
}

static struct message incoming(void *buffer, size_t count, int source, int tag, int *sender) {
    return (struct message){.id = {.count = count, .root = tag, .kind = CALL_RECV},
                            .buffer = buffer,
                            .peer = source,
                            .sender = sender};
}

gsync_status gsync_send(gsync_group *group, const void *buffer, size_t count, gsync_dtype dtype,
                        int destination, int tag) {
    return pass_message(group, outgoing(buffer, count, destination, tag), dtype, true, NULL);
}

gsync_status gsync_isend(gsync_group *group, const void *buffer, size_t count, gsync_dtype dtype,
                         int destination, int tag, gsync_request **request) {
    return pass_message(group, outgoing(buffer, count, destination, tag), dtype, false, request);
}

gsync_status gsync_recv(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype, int source,
                        int tag, int *sender) {
    return pass_message(group, incoming(buffer, count, source, tag, sender), dtype, true, NULL);
}

gsync_status gsync_irecv(gsync_group *group, void *buffer, size_t count, gsync_dtype dtype, int source,
                         int tag, int *sender, gsync_request **request) {
    return pass_message(group, incoming(buffer, count, source, tag, sender), dtype, false, request);
}
