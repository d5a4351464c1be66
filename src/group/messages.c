/* Messages between two ranks. The sender offers one; the receiver accepts it once a receive matches; then
 * the sender announces the data and sends it. So nothing is ever buffered but the offers. Offers,
 * acceptances and announcements are bare headers, which keep the ticket in `digest` and their kind in `op`.
 */
#include <stdlib.h>

#include "group/state.h"
#include "transport/connections.h"

enum notice { OFFER, ACCEPTANCE, ANNOUNCEMENT };

struct offer {
    struct entry entry; /* first, so that it has the offer's address */
    uint64_t arrival;
    struct call_signature id;
};

/* The frame that is on its way in one direction. */
struct stream {
    bool busy;
    gsync_request *data; /* whose data it is; NULL for a notice */
    struct call_signature id;
    struct iovec parts[2];
    struct transfer transfer;
};

struct peer {
    struct stream streams[2];
    struct requests due;           /* with a notice to send */
    struct requests accepted;      /* receives that wait for their data, in the order in which it comes */
    int open;                      /* requests that name this peer or have matched it */
    int unmatched;                 /* those of them that it has not answered */
    struct call_signature awaited; /* one that a thread waits for, or else the latest */
    bool gone;                     /* as of the last sleep */
    struct watchdog watchdog;
};

struct messages {
    gsync_group *group;
    struct mesh mesh;
    struct index receives; /* that no offer has matched, by source and tag */
    struct index offers;   /* that no receive has matched, by source and tag */
    struct index offered;  /* sends that wait to be accepted, by destination and ticket */
    uint64_t tickets;      /* number the requests, and the offers that arrive */
    bool moved, finished, failed;
    struct peer *anybody; /* stands for GSYNC_ANY_SOURCE; the last of `peers` */
    struct peer peers[];
};

static struct peer *peer_of(struct messages *messages, int rank) {
    return rank == GSYNC_ANY_SOURCE ? messages->anybody : &messages->peers[rank];
}

static void finish(struct messages *messages, gsync_request *request, gsync_status status) {
    const struct message *message = &request->message;
    peer_of(messages, message->peer)->open--;
    if (status == GSYNC_OK && message->sender) *message->sender = message->peer;
    if (message->id.kind == CALL_SEND) atomic_fetch_sub(&messages->group->open_sends, 1);
    messages->finished = true;
    request_finish(request, status);
}

static gsync_request *request_of(struct entry *entry) {
    return entry ? (gsync_request *)((char *)entry - offsetof(gsync_request, message.entry)) : NULL;
}

static gsync_status accept_offer(struct messages *messages, gsync_request *request, int source,
                                 const struct call_signature *offer) {
    struct message *receive = &request->message;
    struct peer *named = peer_of(messages, receive->peer), *peer = &messages->peers[source];
    named->open--, named->unmatched--, peer->open++;
    named->watchdog = (struct watchdog){0};
    peer->awaited = receive->id;
    receive->peer = source;
    receive->ticket = offer->digest;
    requests_push(&peer->due, request);
    if (offer->count == receive->id.count && offer->dtype == receive->id.dtype) return GSYNC_OK;
    struct health *health = messages->group->health;
    char sender[RANK_TEXT_MAX], receiver[RANK_TEXT_MAX];
    return FAIL_RANK(GSYNC_ERR_MISMATCH, source,
                     "recv with tag %d: %s sent %llu x %s, but %s expects %llu x %s", offer->root,
                     health_describe(health, source, sender), (unsigned long long)offer->count,
                     gsync_dtype_name(offer->dtype), health_describe(health, health->rank, receiver),
                     (unsigned long long)receive->id.count, gsync_dtype_name(receive->id.dtype));
}

/* Of all ranks' offers with that tag the oldest, so that a busy sender starves no other. */
static int choose_source(struct messages *messages, int tag) {
    const struct offer *oldest = NULL;
    for (int source = 0; source < messages->group->size; source++) {
        const struct offer *offer = (struct offer *)index_peek(&messages->offers, source, tag);
        if (offer && (!oldest || offer->arrival < oldest->arrival)) oldest = offer;
    }
    return oldest ? oldest->entry.rank : GSYNC_ANY_SOURCE;
}

static gsync_status post_receive(struct messages *messages, gsync_request *request) {
    struct message *receive = &request->message;
    int tag = receive->id.root;
    int source = receive->peer == GSYNC_ANY_SOURCE ? choose_source(messages, tag) : receive->peer;
    struct offer *offer = (struct offer *)index_take(&messages->offers, source, tag);
    if (!offer) index_add(&messages->receives, receive->peer, tag, &receive->entry);
    gsync_status status = offer ? accept_offer(messages, request, source, &offer->id) : GSYNC_OK;
    free(offer);
    return status;
}

static gsync_status take_posted(struct messages *messages) {
    gsync_group *group = messages->group;
    for (;;) {
        pthread_mutex_lock(&group->lock);
        gsync_request *request = requests_take(&group->posted);
        pthread_mutex_unlock(&group->lock);
        if (!request) return GSYNC_OK;
        struct peer *peer = peer_of(messages, request->message.peer);
        if (peer->open++ == 0) peer->watchdog = (struct watchdog){0};
        peer->unmatched++;
        peer->awaited = request->message.id;
        messages->moved = true;
        request->message.ticket = ++messages->tickets;
        if (request->message.id.kind == CALL_RECV) TRY(post_receive(messages, request));
        else requests_push(&peer->due, request);
    }
}

/* The older of the receives that name `source` and those that take anybody's; or NULL. */
static gsync_request *take_receive(struct messages *messages, int source, int tag) {
    const gsync_request *named = request_of(index_peek(&messages->receives, source, tag));
    const gsync_request *open = request_of(index_peek(&messages->receives, GSYNC_ANY_SOURCE, tag));
    bool takes_named = named && (!open || named->message.ticket < open->message.ticket);
    return request_of(index_take(&messages->receives, takes_named ? source : GSYNC_ANY_SOURCE, tag));
}

static gsync_status on_offer(struct messages *messages, int source, const struct call_signature *id) {
    gsync_request *receive = take_receive(messages, source, id->root);
    if (receive) return accept_offer(messages, receive, source, id);
    struct offer *offer = malloc(sizeof *offer);
    if (!offer) return FAIL_MEMORY("a message");
    *offer = (struct offer){.arrival = ++messages->tickets, .id = *id};
    index_add(&messages->offers, source, id->root, &offer->entry);
    return GSYNC_OK;
}

static bool on_acceptance(struct messages *messages, int source, uint64_t ticket) {
    gsync_request *request = request_of(index_take(&messages->offered, source, (int64_t)ticket));
    if (!request) return false;
    request->message.accepted = true;
    messages->peers[source].unmatched--;
    requests_push(&messages->peers[source].due, request);
    return true;
}

/* `data` is NULL for a bare header. */
static void begin_frame(struct messages *messages, int rank, enum direction direction, gsync_request *data) {
    struct stream *stream = &messages->peers[rank].streams[direction];
    size_t bytes = data ? data->message.id.count * dtype_size(data->message.id.dtype) : 0;
    stream->busy = true;
    stream->data = data;
    stream->parts[1] = (struct iovec){data ? data->message.buffer : NULL, bytes};
    mesh_begin(&messages->mesh, rank, direction, &stream->id, stream->parts, bytes ? 2 : 1,
               &stream->transfer);
    stream->transfer.any_call = !data;
}

static gsync_status on_notice(struct messages *messages, int source) {
    struct peer *peer = &messages->peers[source];
    struct stream *stream = &peer->streams[INCOMING];
    struct call_signature id = stream->transfer.header.call;
    if (id.op == OFFER) return on_offer(messages, source, &id);
    if (id.op == ACCEPTANCE && on_acceptance(messages, source, id.digest)) return GSYNC_OK;
    if (id.op != ANNOUNCEMENT || !peer->accepted.first || peer->accepted.first->message.ticket != id.digest)
        return FAIL_RANK(GSYNC_ERR_CORRUPT, source, "a message from rank %d was damaged on its way", source);
    stream->id = id;
    begin_frame(messages, source, INCOMING, requests_take(&peer->accepted));
    return GSYNC_OK;
}

static void begin_notice(struct messages *messages, int rank) {
    struct peer *peer = &messages->peers[rank];
    const struct message *message = &peer->due.first->message;
    struct call_signature *id = &peer->streams[OUTGOING].id;
    *id = message->id;
    id->digest = message->ticket;
    id->op = id->kind == CALL_RECV ? ACCEPTANCE : message->accepted ? ANNOUNCEMENT : OFFER;
    begin_frame(messages, rank, OUTGOING, NULL);
}

static void on_notice_sent(struct messages *messages, int rank) {
    struct peer *peer = &messages->peers[rank];
    gsync_request *request = requests_take(&peer->due);
    enum notice notice = peer->streams[OUTGOING].id.op;
    if (notice == ANNOUNCEMENT) begin_frame(messages, rank, OUTGOING, request);
    else if (notice == ACCEPTANCE) requests_push(&peer->accepted, request);
    else index_add(&messages->offered, rank, (int64_t)request->message.ticket, &request->message.entry);
}

static gsync_status advance(struct messages *messages, int rank, enum direction direction) {
    struct peer *peer = &messages->peers[rank];
    struct stream *stream = &peer->streams[direction];
    if (!stream->busy && direction == OUTGOING && peer->due.first) begin_notice(messages, rank);
    if (!stream->busy && direction == INCOMING) {
        stream->id = (struct call_signature){.kind = CALL_RECV};
        begin_frame(messages, rank, INCOMING, NULL);
    }
    if (!stream->busy) return GSYNC_OK;
    stream->transfer.may_end = peer->open == 0; /* only a receive from anybody is listening */
    enum transfer_state state;
    TRY(mesh_advance(&messages->mesh, rank, &stream->transfer, &state));
    if (state == TRANSFER_WAITING) return GSYNC_OK;
    messages->moved = true;
    peer->watchdog = (struct watchdog){0};
    if (state != TRANSFER_DONE) return GSYNC_OK;

    gsync_request *data = stream->data;
    stream->busy = false;
    stream->data = NULL;
    if (!data && direction == INCOMING) return on_notice(messages, rank);
    if (data && direction == OUTGOING && rank != messages->group->rank)
        tally(&messages->group->message_bytes, stream->transfer.bytes);
    if (data) finish(messages, data, GSYNC_OK);
    else on_notice_sent(messages, rank);
    return GSYNC_OK;
}

/* Whether anything is expected from `rank`. One that has sent all it owes may close its connection. */
static bool listens_to(const struct messages *messages, int rank) {
    const struct peer *peer = &messages->peers[rank];
    if (peer->unmatched > 0 || peer->accepted.first || peer->streams[INCOMING].data) return true;
    return messages->anybody->open > 0 && !peer->gone;
}

static gsync_status pass(struct messages *messages) {
    TRY(take_posted(messages));
    for (int rank = 0; rank < messages->group->size; rank++) {
        TRY(advance(messages, rank, OUTGOING));
        if (listens_to(messages, rank)) TRY(advance(messages, rank, INCOMING));
    }
    return GSYNC_OK;
}

/* The timeout runs only for the peers of messages that a thread waits for. */
static void find_awaited(struct messages *messages) {
    gsync_group *group = messages->group;
    for (struct peer *peer = messages->peers; peer <= messages->anybody; peer++)
        peer->watchdog.unhurried = true;
    pthread_mutex_lock(&group->lock);
    const gsync_request *request;
    LIST_FOREACH(request, &group->awaited, among_awaited) {
        if (atomic_load(&request->done)) continue;
        struct peer *peer = peer_of(messages, request->message.peer);
        peer->watchdog.unhurried = false;
        peer->awaited = request->message.id;
    }
    pthread_mutex_unlock(&group->lock);
}

static gsync_status rest(struct messages *messages) {
    gsync_group *group = messages->group;
    find_awaited(messages);
    for (int rank = 0; rank <= group->size; rank++) {
        struct peer *peer = &messages->peers[rank];
        int awaited = peer == messages->anybody ? NO_RANK : rank;
        peer->watchdog.answered = peer->unmatched == 0;
        if (peer->open > 0) TRY(watchdog_check(group->health, &peer->awaited, awaited, &peer->watchdog));
        if (peer == messages->anybody) break;
        if (messages->anybody->open > 0 && !peer->gone) peer->gone = health_is_gone(group->health, rank);
        if (peer->streams[OUTGOING].busy) mesh_await(&messages->mesh, &peer->streams[OUTGOING].transfer);
        if (listens_to(messages, rank)) mesh_await(&messages->mesh, &peer->streams[INCOMING].transfer);
    }
    mesh_sleep(&messages->mesh);
    return GSYNC_OK;
}

static void fail_list(struct messages *messages, struct requests *list, gsync_status status) {
    for (gsync_request *request; (request = requests_take(list));) finish(messages, request, status);
}

static void fail_index(struct messages *messages, struct index *index, gsync_status status) {
    for (struct entry *entry = index_clear(index), *next; entry; entry = next) {
        next = entry->next;
        finish(messages, request_of(entry), status);
    }
}

static void fail_all(struct messages *messages, gsync_status status) {
    gsync_group *group = messages->group;
    pthread_mutex_lock(&group->lock);
    struct requests posted = group->posted;
    group->posted = (struct requests){0};
    pthread_mutex_unlock(&group->lock);
    fail_list(messages, &posted, status);
    fail_index(messages, &messages->receives, status);
    fail_index(messages, &messages->offered, status);
    for (struct peer *peer = messages->peers; peer < messages->anybody; peer++) {
        fail_list(messages, &peer->due, status);
        fail_list(messages, &peer->accepted, status);
        for (struct stream *stream = peer->streams; stream < peer->streams + 2; stream++) {
            if (stream->data) finish(messages, stream->data, status);
            stream->data = NULL;
        }
    }
}

/* No other rank knows of a receive that nothing has matched, so it can go without harm to them. */
static gsync_status give_up(struct messages *messages) {
    gsync_group *group = messages->group;
    TRY(take_posted(messages));
    fail_index(messages, &messages->receives, GSYNC_ERR_ABORTED);
    if (atomic_load(&group->messenger.pending) == 0) return GSYNC_OK;
    gsync_group_abort(group, DESTROYED_WITH_REQUESTS);
    return health_error(group->health);
}

static gsync_status finish_some(struct messages *messages) {
    for (messages->finished = false; !messages->finished;) {
        messages->moved = false;
        TRY(team_check(messages->mesh.team, &(struct call_signature){.kind = CALL_RECV}));
        if (atomic_load(&messages->group->messenger.stopping)) return give_up(messages);
        TRY(pass(messages));
        if (messages->moved) mesh_moved(&messages->mesh);
        else if (worker_is_relieved(&messages->group->messenger)) break;
        else if (mesh_idle(&messages->mesh)) TRY(rest(messages));
    }
    mesh_moved(&messages->mesh);
    return GSYNC_OK;
}

void messages_drive(gsync_group *group) {
    struct messages *messages = group->messages;
    gsync_status status = messages->failed ? health_error(group->health) : finish_some(messages);
    messages->failed = status != GSYNC_OK;
    if (messages->failed) fail_all(messages, health_fail(group->health, status));
}

void messages_destroy(struct messages *messages) {
    if (!messages) return;
    mesh_destroy(&messages->mesh);
    for (struct entry *offer = index_clear(&messages->offers), *next; offer; offer = next) {
        next = offer->next;
        free(offer);
    }
    index_clear(&messages->receives);
    index_clear(&messages->offered);
    free(messages);
}

gsync_status messages_create(gsync_group *group, struct messages **messages) {
    struct messages *made = calloc(1, sizeof *made + (group->size + 1) * sizeof *made->peers);
    if (!made) return FAIL_MEMORY("messages");
    made->group = group;
    made->anybody = &made->peers[group->size];
    gsync_status status = mesh_create(&group->communicator.team, FOR_MESSAGES, &made->mesh);
    if (status == GSYNC_OK) *messages = made;
    else messages_destroy(made);
    return status;
}

void messages_kick(gsync_group *group) { mesh_kick(&atomic_load(&group->messages)->mesh); }
