#include "transport/connections.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "os/fd.h"
#include "os/wakeup.h"

gsync_status connections_create(const struct transport_context *context, enum transport_channel channel,
                                struct connection_table *connections) {
    *connections = (struct connection_table){context, channel, .wakeup = -1,
                                             .backoff.wait_policy = context->wait_policy};
    connections->event_count =
        context->event_counts ? &context->event_counts[channel] : &connections->own_event_count;
    connections->links = calloc(2 * (size_t)context->size, sizeof *connections->links);
    connections->polled = malloc((2 * (size_t)context->size + 1) * sizeof *connections->polled);
    if (!connections->links || !connections->polled) return FAIL_MEMORY("a group's links");
    if (channel != CHANNEL_MESSAGES || !context->polls) return GSYNC_OK;
    connections->wakeup = wakeup_open();
    return connections->wakeup < 0 ? FAIL_ERRNO("cannot open an eventfd") : GSYNC_OK;
}

void connections_destroy(struct connection_table *connections) {
    if (!connections->context) return;
    for (int i = 0; connections->links && i < 2 * connections->context->size; i++) {
        struct link *out = connections->links[i][OUTGOING], *in = connections->links[i][INCOMING];
        if (in && in != out) in->transport->close(in);
        if (out) out->transport->close(out);
    }
    fd_close(&connections->wakeup);
    free(connections->links);
    free(connections->polled);
}

static bool is_bulk(const struct connection_table *connections, const struct frame_transfer *transfer) {
    return transfer->bytes >= connections->context->bulk_bytes && connections->channel == CHANNEL_COLLECTIVES;
}

static struct link **links_for(const struct connection_table *connections, int peer,
                               const struct frame_transfer *transfer) {
    return connections->links[2 * peer + is_bulk(connections, transfer)];
}

void connections_begin(const struct connection_table *connections, int peer, enum direction direction,
                       const struct call_signature *call, struct iovec *parts, int count,
                       struct frame_transfer *transfer) {
    const struct transport_context *context = connections->context;
    bool checksum = context->config.checksum && !transport_select(context, peer)->skips_checksums;
    *transfer = (struct frame_transfer){
        .direction = direction, .checksum = checksum, .call = call, .parts = parts, .count = count};
    frame_begin(transfer);
    transfer->link = links_for(connections, peer, transfer)[direction];
}

/* Leaves the transfer without a link if the peer has to connect first and has not. */
static gsync_status find_link(const struct connection_table *connections, int peer,
                              struct frame_transfer *transfer) {
    const struct transport_context *context = connections->context;
    struct link **links = links_for(connections, peer, transfer);
    struct link_request request = {peer, is_bulk(connections, transfer) ? CHANNEL_BULK : connections->channel,
                                   transfer->direction, transfer->call};
    if (!links[transfer->direction]) TRY(transport_select(context, peer)->connect(context, &request, links));
    transfer->link = links[transfer->direction];
    return GSYNC_OK;
}

/* The kernel says EFAULT where a copy of our own would crash. Blaming the peer for it would make a program
 * shrink the group and repeat the call for ever. */
static gsync_status fail_bad_buffer(struct health *health, const struct frame_transfer *transfer) {
    const struct iovec *payload = &transfer->parts[transfer->next ? transfer->next : transfer->count > 1];
    return health_fail(health,
                       FAIL(GSYNC_ERR_ARGUMENT,
                            "%s: the buffer that rank %d %s, near %p: check its address and its count",
                            call_name(transfer->call), health->rank,
                            transfer->direction == OUTGOING ? "sends from cannot be read"
                                                            : "receives into cannot be written",
                            payload->iov_base));
}

static gsync_status fail_broken(struct health *health, const struct frame_transfer *transfer, int peer) {
    if (transfer->cause == EFAULT) return fail_bad_buffer(health, transfer);
    if (transfer->cause != LINK_SEE_LAST_ERROR)
        return health_broken(health, transfer->call, peer, transfer->cause);
    char who[RANK_TEXT_MAX];
    return health_fail(health, FAIL_RANK(GSYNC_ERR_PEER, peer, "%s: rank %d cannot reach %s: %s",
                                         call_name(transfer->call), health->rank,
                                         health_describe(health, peer, who), gsync_last_error()));
}

gsync_status connections_advance(struct connection_table *connections, int peer,
                                 struct frame_transfer *transfer, enum frame_state *state) {
    if (!transfer->link) TRY(find_link(connections, peer, transfer));
    *state = transfer->link ? frame_advance(transfer) : FRAME_WAITING;
    struct health *health = connections->context->health;
    switch (*state) {
    case FRAME_MISMATCH: return health_mismatch(health, transfer->call, peer, &transfer->header.call);
    case FRAME_CORRUPT: return transport_fail_corrupt(health, transfer->call, peer);
    case FRAME_BROKEN: return fail_broken(health, transfer, peer);
    default: return GSYNC_OK;
    }
}

static void disarm(struct connection_table *connections) {
    if (connections->armed) event_count_cancel(connections->event_count);
    connections->armed = false;
}

void connections_progressed(struct connection_table *connections) {
    disarm(connections);
    connections->backoff = (struct backoff){.wait_policy = connections->context->wait_policy};
}

/* A background thread does not spin on sockets, because it would take the trainer's core after every TCP
 * segment. */
static bool spin(struct connection_table *connections) {
    if (!thread_is_background() || !connections->context->polls) return backoff_spin(&connections->backoff);
    if (!connections->backoff.began) connections->backoff.began = clock_ns();
    return false;
}

/* An event count needs one more check between preparing and sleeping. The caller's next pass is that
 * check. */
bool connections_idle(struct connection_table *connections) {
    if (connections->armed) return true;
    if (spin(connections)) return false;
    connections->ticket = event_count_prepare(connections->event_count);
    connections->armed = true;
    connections->needs_event_count = connections->needs_retry = false;
    connections->polled_count = 0;
    return false;
}

void connections_watch(struct connection_table *connections, const struct frame_transfer *transfer) {
    const struct link *link = transfer->link;
    if (link && link->transport->descriptor)
        connections->polled[connections->polled_count++] =
            (struct pollfd){link->transport->descriptor(link, transfer->direction),
                            transfer->direction == OUTGOING ? POLLOUT : POLLIN, 0};
    else if (link && link->transport->notifies_event_count) connections->needs_event_count = true;
    else connections->needs_retry = true;
}

/* No system call waits for a futex and a socket at once, so a wait for both retries after short sleeps. */
void connections_sleep(struct connection_table *connections) {
    bool naps = connections->needs_retry || (connections->needs_event_count && connections->polled_count > 0);
    int64_t ns = naps ? backoff_nap(&connections->backoff) : CHECK_INTERVAL_NS;
    if (connections->polled_count == 0) {
        event_count_wait(connections->event_count, connections->ticket, ns);
    } else {
        struct timespec limit = clock_timespec(ns);
        struct pollfd *wakeup = &connections->polled[connections->polled_count];
        *wakeup = (struct pollfd){connections->wakeup, POLLIN, 0};
        ppoll(connections->polled, connections->polled_count + 1, &limit, NULL);
        if (wakeup->revents) wakeup_clear(connections->wakeup);
    }
    connections->backoff.waited = clock_ns() - connections->backoff.began;
    disarm(connections);
}

void connections_wake(struct connection_table *connections) {
    event_count_notify(connections->event_count);
    if (connections->wakeup >= 0 && atomic_load(&connections->event_count->sleepers))
        wakeup_signal(connections->wakeup);
}
