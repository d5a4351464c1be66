/* Point-to-point messages, by MPI's rendezvous protocol at every size.
 *
 *     1. The sender sends a request to send (RTS).
 *     2. Once a receive matches it, the receiver answers clear to send (CTS).
 *     3. The sender sends a data header, and then the data.
 *
 * There is no eager protocol, so data is never buffered, and only unexpected RTSs are kept. The three control
 * messages are bare frame headers, whose signature holds the message's id in `digest` and the kind of header
 * in `op`. */
#include <stdlib.h>

#include "group/state.h"
#include "transport/connections.h"

enum p2p_header_kind { P2P_RTS, P2P_CTS, P2P_DATA };

struct unexpected_rts {
    struct match_entry entry; /* first, so that it has the struct's address */
    uint64_t arrival;
    struct call_signature signature;
};

/* This is the frame in flight in one direction. */
struct p2p_stream {
    bool busy;
    gsync_request *data; /* whose data it is; NULL for a control message */
    struct call_signature signature;
    struct iovec parts[2];
    struct frame_transfer transfer;
};

struct p2p_peer {
    struct p2p_stream streams[2];
    struct request_list to_send;   /* with a control message to send */
    struct request_list cleared;   /* receives that have sent CTS, in the order in which their data comes */
    int open;                      /* requests that name this peer or have matched it */
    int unmatched;                 /* those of them that have had no RTS or CTS from it */
    struct call_signature awaited; /* one that a thread waits for, or else the latest */
    bool gone;                     /* as of the last sleep */
    struct watchdog watchdog;
};

struct p2p_state {
    gsync_group *group;
    struct connection_table connections;
    struct match_queue receives;     /* posted receives that no RTS has matched, by source and tag */
    struct match_queue unexpected;   /* RTSs that no receive has matched, by source and tag */
    struct match_queue awaiting_cts; /* sends, by destination and id */
    uint64_t last_id;                /* numbers the requests, and the RTSs that arrive */
    bool moved, finished, failed;
    struct p2p_peer *any_source; /* stands for GSYNC_ANY_SOURCE; the last of `peers` */
    struct p2p_peer peers[];
};

static struct p2p_peer *peer_of(struct p2p_state *messages, int rank) {
    return rank == GSYNC_ANY_SOURCE ? messages->any_source : &messages->peers[rank];
}

static void finish(struct p2p_state *messages, gsync_request *request, gsync_status status) {
    const struct p2p_message *message = &request->message;
    peer_of(messages, message->peer)->open--;
    if (status == GSYNC_OK && message->sender) *message->sender = message->peer;
    if (status == GSYNC_OK && message->count) *message->count = message->signature.count;
    if (message->signature.kind == CALL_SEND) atomic_fetch_sub(&messages->group->open_sends, 1);
    messages->finished = true;
    request_finish(request, status);
}

static gsync_request *request_of(struct match_entry *entry) {
    return entry ? (gsync_request *)((char *)entry - offsetof(gsync_request, message.entry)) : NULL;
}

static gsync_status match_rts(struct p2p_state *messages, gsync_request *request, int source,
                              const struct call_signature *rts) {
    struct p2p_message *receive = &request->message;
    struct p2p_peer *named = peer_of(messages, receive->peer), *peer = &messages->peers[source];
    named->open--, named->unmatched--, peer->open++;
    named->watchdog = (struct watchdog){0};
    peer->awaited = receive->signature;
    receive->peer = source;
    receive->id = rts->digest;
    requests_push(&peer->to_send, request);
    if (receive->takes_shorter && rts->count < receive->signature.count &&
        rts->dtype == receive->signature.dtype)
        receive->signature.count = rts->count;
    if (rts->count == receive->signature.count && rts->dtype == receive->signature.dtype) return GSYNC_OK;
    struct health *health = messages->group->health;
    char sender[RANK_TEXT_MAX], receiver[RANK_TEXT_MAX];
    return FAIL_RANK(GSYNC_ERR_MISMATCH, source,
                     "recv with tag %d: %s sent %llu x %s, but %s expects %s%llu x %s", rts->root,
                     health_describe(health, source, sender), (unsigned long long)rts->count,
                     gsync_dtype_name(rts->dtype), health_describe(health, health->rank, receiver),
                     receive->takes_shorter ? "at most " : "", (unsigned long long)receive->signature.count,
                     gsync_dtype_name(receive->signature.dtype));
}

/* Returns the source of the oldest unexpected RTS with that tag, so that a busy sender starves no other. */
static int choose_source(struct p2p_state *messages, int tag) {
    const struct unexpected_rts *oldest = NULL;
    for (int source = 0; source < messages->group->comm.base.size; source++) {
        const struct unexpected_rts *rts =
            (struct unexpected_rts *)match_queue_peek(&messages->unexpected, source, tag);
        if (rts && (!oldest || rts->arrival < oldest->arrival)) oldest = rts;
    }
    return oldest ? oldest->entry.rank : GSYNC_ANY_SOURCE;
}

static gsync_status post_receive(struct p2p_state *messages, gsync_request *request) {
    struct p2p_message *receive = &request->message;
    int tag = receive->signature.root;
    int source = receive->peer == GSYNC_ANY_SOURCE ? choose_source(messages, tag) : receive->peer;
    struct unexpected_rts *rts =
        (struct unexpected_rts *)match_queue_take(&messages->unexpected, source, tag);
    if (!rts) match_queue_add(&messages->receives, receive->peer, tag, &receive->entry);
    gsync_status status = rts ? match_rts(messages, request, source, &rts->signature) : GSYNC_OK;
    free(rts);
    return status;
}

static gsync_status take_posted(struct p2p_state *messages) {
    gsync_group *group = messages->group;
    for (;;) {
        pthread_mutex_lock(&group->lock);
        gsync_request *request = requests_take(&group->posted);
        pthread_mutex_unlock(&group->lock);
        if (!request) return GSYNC_OK;
        struct p2p_peer *peer = peer_of(messages, request->message.peer);
        if (peer->open++ == 0) peer->watchdog = (struct watchdog){0};
        peer->unmatched++;
        peer->awaited = request->message.signature;
        messages->moved = true;
        request->message.id = ++messages->last_id;
        if (request->message.signature.kind == CALL_RECV) TRY(post_receive(messages, request));
        else requests_push(&peer->to_send, request);
    }
}

/* Takes the oldest posted receive that names `source` or GSYNC_ANY_SOURCE. Returns NULL if there is none. */
static gsync_request *take_receive(struct p2p_state *messages, int source, int tag) {
    const gsync_request *named = request_of(match_queue_peek(&messages->receives, source, tag));
    const gsync_request *open = request_of(match_queue_peek(&messages->receives, GSYNC_ANY_SOURCE, tag));
    bool takes_named = named && (!open || named->message.id < open->message.id);
    return request_of(match_queue_take(&messages->receives, takes_named ? source : GSYNC_ANY_SOURCE, tag));
}

static gsync_status on_rts(struct p2p_state *messages, int source, const struct call_signature *signature) {
    gsync_request *receive = take_receive(messages, source, signature->root);
    if (receive) return match_rts(messages, receive, source, signature);
    struct unexpected_rts *rts = malloc(sizeof *rts);
    if (!rts) return FAIL_MEMORY("a message");
    *rts = (struct unexpected_rts){.arrival = ++messages->last_id, .signature = *signature};
    match_queue_add(&messages->unexpected, source, signature->root, &rts->entry);
    return GSYNC_OK;
}

static bool on_cts(struct p2p_state *messages, int source, uint64_t id) {
    gsync_request *request = request_of(match_queue_take(&messages->awaiting_cts, source, (int64_t)id));
    if (!request) return false;
    request->message.cleared = true;
    messages->peers[source].unmatched--;
    requests_push(&messages->peers[source].to_send, request);
    return true;
}

/* `data` is NULL for a bare header. */
static void begin_frame(struct p2p_state *messages, int rank, enum direction direction, gsync_request *data) {
    struct p2p_stream *stream = &messages->peers[rank].streams[direction];
    size_t bytes = data ? data->message.signature.count * dtype_size(data->message.signature.dtype) : 0;
    stream->busy = true;
    stream->data = data;
    stream->parts[1] = (struct iovec){data ? data->message.buffer : NULL, bytes};
    connections_begin(&messages->connections, rank, direction, &stream->signature, stream->parts,
                      bytes ? 2 : 1, &stream->transfer);
    stream->transfer.any_call = !data;
}

static gsync_status on_header(struct p2p_state *messages, int source) {
    struct p2p_peer *peer = &messages->peers[source];
    struct p2p_stream *stream = &peer->streams[INCOMING];
    struct call_signature signature = stream->transfer.header.call;
    if (signature.op == P2P_RTS) return on_rts(messages, source, &signature);
    if (signature.op == P2P_CTS && on_cts(messages, source, signature.digest)) return GSYNC_OK;
    if (signature.op != P2P_DATA || !peer->cleared.first ||
        peer->cleared.first->message.id != signature.digest)
        return FAIL_RANK(GSYNC_ERR_CORRUPT, source, "a message from rank %d was damaged on its way", source);
    stream->signature = signature;
    begin_frame(messages, source, INCOMING, requests_take(&peer->cleared));
    return GSYNC_OK;
}

static void begin_header(struct p2p_state *messages, int rank) {
    struct p2p_peer *peer = &messages->peers[rank];
    const struct p2p_message *message = &peer->to_send.first->message;
    struct call_signature *signature = &peer->streams[OUTGOING].signature;
    *signature = message->signature;
    signature->digest = message->id;
    signature->op = signature->kind == CALL_RECV ? P2P_CTS : message->cleared ? P2P_DATA : P2P_RTS;
    begin_frame(messages, rank, OUTGOING, NULL);
}

static void on_header_sent(struct p2p_state *messages, int rank) {
    struct p2p_peer *peer = &messages->peers[rank];
    gsync_request *request = requests_take(&peer->to_send);
    enum p2p_header_kind kind = peer->streams[OUTGOING].signature.op;
    if (kind == P2P_DATA) begin_frame(messages, rank, OUTGOING, request);
    else if (kind == P2P_CTS) requests_push(&peer->cleared, request);
    else
        match_queue_add(&messages->awaiting_cts, rank, (int64_t)request->message.id, &request->message.entry);
}

static gsync_status advance(struct p2p_state *messages, int rank, enum direction direction) {
    struct p2p_peer *peer = &messages->peers[rank];
    struct p2p_stream *stream = &peer->streams[direction];
    if (!stream->busy && direction == OUTGOING && peer->to_send.first) begin_header(messages, rank);
    if (!stream->busy && direction == INCOMING) {
        stream->signature = (struct call_signature){.kind = CALL_RECV};
        begin_frame(messages, rank, INCOMING, NULL);
    }
    if (!stream->busy) return GSYNC_OK;
    stream->transfer.may_end = peer->open == 0; /* only a receive from any source is listening */
    enum frame_state state;
    TRY(connections_advance(&messages->connections, rank, &stream->transfer, &state));
    if (state == FRAME_WAITING) return GSYNC_OK;
    messages->moved = true;
    peer->watchdog = (struct watchdog){0};
    if (state != FRAME_DONE) return GSYNC_OK;

    gsync_request *data = stream->data;
    stream->busy = false;
    stream->data = NULL;
    if (!data && direction == INCOMING) return on_header(messages, rank);
    if (data && direction == OUTGOING && rank != messages->group->comm.base.rank)
        counter_add(&messages->group->message_bytes, stream->transfer.bytes);
    if (data) finish(messages, data, GSYNC_OK);
    else on_header_sent(messages, rank);
    return GSYNC_OK;
}

/* Returns whether anything is expected from `rank`. A peer that has sent all it owes may close its
 * connection. */
static bool listens_to(const struct p2p_state *messages, int rank) {
    const struct p2p_peer *peer = &messages->peers[rank];
    if (peer->unmatched > 0 || peer->cleared.first || peer->streams[INCOMING].data) return true;
    return messages->any_source->open > 0 && !peer->gone;
}

static gsync_status poll_peers(struct p2p_state *messages) {
    TRY(take_posted(messages));
    for (int rank = 0; rank < messages->group->comm.base.size; rank++) {
        TRY(advance(messages, rank, OUTGOING));
        if (listens_to(messages, rank)) TRY(advance(messages, rank, INCOMING));
    }
    return GSYNC_OK;
}

/* The timeout runs only for the peers of messages that a thread waits for. */
static void find_awaited(struct p2p_state *messages) {
    gsync_group *group = messages->group;
    for (struct p2p_peer *peer = messages->peers; peer <= messages->any_source; peer++)
        peer->watchdog.unhurried = true;
    pthread_mutex_lock(&group->lock);
    const gsync_request *request;
    LIST_FOREACH(request, &group->awaited, among_awaited) {
        if (atomic_load(&request->done)) continue;
        struct p2p_peer *peer = peer_of(messages, request->message.peer);
        peer->watchdog.unhurried = false;
        peer->awaited = request->message.signature;
    }
    pthread_mutex_unlock(&group->lock);
}

static gsync_status sleep_on_peers(struct p2p_state *messages) {
    gsync_group *group = messages->group;
    find_awaited(messages);
    for (int rank = 0; rank <= group->comm.base.size; rank++) {
        struct p2p_peer *peer = &messages->peers[rank];
        int awaited = peer == messages->any_source ? NO_RANK : rank;
        peer->watchdog.answered = peer->unmatched == 0;
        if (peer->open > 0) TRY(watchdog_check(group->health, &peer->awaited, awaited, &peer->watchdog));
        if (peer == messages->any_source) break;
        if (messages->any_source->open > 0 && !peer->gone) peer->gone = health_is_gone(group->health, rank);
        if (peer->streams[OUTGOING].busy)
            connections_watch(&messages->connections, &peer->streams[OUTGOING].transfer);
        if (listens_to(messages, rank))
            connections_watch(&messages->connections, &peer->streams[INCOMING].transfer);
    }
    connections_sleep(&messages->connections);
    return GSYNC_OK;
}

static void fail_list(struct p2p_state *messages, struct request_list *list, gsync_status status) {
    for (gsync_request *request; (request = requests_take(list));) finish(messages, request, status);
}

static void fail_queue(struct p2p_state *messages, struct match_queue *queue, gsync_status status) {
    for (struct match_entry *entry = match_queue_clear(queue), *next; entry; entry = next) {
        next = entry->next;
        finish(messages, request_of(entry), status);
    }
}

static void fail_all(struct p2p_state *messages, gsync_status status) {
    gsync_group *group = messages->group;
    pthread_mutex_lock(&group->lock);
    struct request_list posted = group->posted;
    group->posted = (struct request_list){0};
    pthread_mutex_unlock(&group->lock);
    fail_list(messages, &posted, status);
    fail_queue(messages, &messages->receives, status);
    fail_queue(messages, &messages->awaiting_cts, status);
    for (struct p2p_peer *peer = messages->peers; peer < messages->any_source; peer++) {
        fail_list(messages, &peer->to_send, status);
        fail_list(messages, &peer->cleared, status);
        for (struct p2p_stream *stream = peer->streams; stream < peer->streams + 2; stream++) {
            if (stream->data) finish(messages, stream->data, status);
            stream->data = NULL;
        }
    }
}

/* The group is being destroyed. No other rank knows of an unmatched receive, so that can be cancelled without
 * harm. Any other pending message fails the group. */
static gsync_status cancel_pending(struct p2p_state *messages) {
    gsync_group *group = messages->group;
    TRY(take_posted(messages));
    fail_queue(messages, &messages->receives, GSYNC_ERR_ABORTED);
    if (atomic_load(&group->p2p.pending) == 0) return GSYNC_OK;
    gsync_group_abort(group, DESTROYED_WITH_REQUESTS);
    return health_error(group->health);
}

static gsync_status finish_some(struct p2p_state *messages) {
    for (messages->finished = false; !messages->finished;) {
        messages->moved = false;
        TRY(transport_check_health(messages->connections.context,
                                   &(struct call_signature){.kind = CALL_RECV}));
        if (atomic_load(&messages->group->p2p.stopping)) return cancel_pending(messages);
        TRY(poll_peers(messages));
        if (messages->moved) connections_progressed(&messages->connections);
        else if (progress_should_yield(&messages->group->p2p)) break;
        else if (connections_idle(&messages->connections)) TRY(sleep_on_peers(messages));
    }
    connections_progressed(&messages->connections);
    return GSYNC_OK;
}

void messages_progress(gsync_group *group) {
    struct p2p_state *messages = group->messages;
    gsync_status status = messages->failed ? health_error(group->health) : finish_some(messages);
    messages->failed = status != GSYNC_OK;
    if (messages->failed) fail_all(messages, health_fail(group->health, status));
}

void messages_destroy(struct p2p_state *messages) {
    if (!messages) return;
    connections_destroy(&messages->connections);
    for (struct match_entry *rts = match_queue_clear(&messages->unexpected), *next; rts; rts = next) {
        next = rts->next;
        free(rts);
    }
    match_queue_clear(&messages->receives);
    match_queue_clear(&messages->awaiting_cts);
    free(messages);
}

gsync_status messages_create(gsync_group *group, struct p2p_state **messages) {
    struct p2p_state *made = calloc(1, sizeof *made + (group->comm.base.size + 1) * sizeof *made->peers);
    if (!made) return FAIL_MEMORY("messages");
    made->group = group;
    made->any_source = &made->peers[group->comm.base.size];
    gsync_status status = connections_create(&group->comm.base, CHANNEL_MESSAGES, &made->connections);
    if (status == GSYNC_OK) *messages = made;
    else messages_destroy(made);
    return status;
}

void messages_wake(gsync_group *group) { connections_wake(&atomic_load(&group->messages)->connections); }
