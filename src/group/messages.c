/* Messages between two ranks. The sender offers one; the receiver accepts it once a receive matches; then
 * the sender announces the data and sends it. So nothing is ever buffered but the offers. Offers,
 * acceptances and announcements are bare headers, which keep the ticket in `digest` and their kind in `op`.
 */
#include <stdlib.h>

#include "collective/mesh.h"
#include "group/state.h"

enum notice { OFFER, ACCEPTANCE, ANNOUNCEMENT };

struct offer {
    struct offer *next;
    struct call_id id;
};

/* The frame that is on its way in one direction. */
struct stream {
    bool busy;
    gsync_request *data; /* whose data it is; NULL for a notice */
    struct call_id id;
    struct iovec parts[2];
    struct transfer transfer;
};

struct peer {
    struct stream streams[2];
    struct requests due;      /* with a notice to send */
    struct requests offered;  /* sends that wait to be accepted */
    struct requests accepted; /* receives that wait for their data, in the order in which it comes */
    struct offer *offers, **offers_end; /* that no receive has matched */
    int open;                           /* requests that name this peer or have matched it */
    int unmatched;                      /* those of them that it has not answered */
    struct call_id awaited;             /* the latest of them */
    struct stall stall;
};

struct messages {
    gsync_group *group;
    struct mesh mesh;
    struct requests receives; /* that no offer has matched */
    uint64_t tickets;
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
    messages->finished = true;
    request_finish(request, status);
}

static bool matches(const struct message *receive, int source, const struct call_id *offer) {
    return (receive->peer == source || receive->peer == GSYNC_ANY_SOURCE) && receive->id.root == offer->root;
}

static gsync_status accept_offer(struct messages *messages, gsync_request *request, int source,
                                 const struct call_id *offer) {
    struct message *receive = &request->message;
    struct peer *named = peer_of(messages, receive->peer), *peer = &messages->peers[source];
    named->open--, named->unmatched--, peer->open++;
    named->stall = (struct stall){0};
    peer->awaited = receive->id;
    receive->peer = source;
    receive->ticket = offer->digest;
    requests_push(&peer->due, request);
    if (offer->count == receive->id.count && offer->dtype == receive->id.dtype) return GSYNC_OK;
    struct watch *watch = messages->group->watch;
    char sender[RANK_TEXT_MAX], receiver[RANK_TEXT_MAX];
    return FAIL_RANK(GSYNC_ERR_MISMATCH, source,
                     "recv with tag %d: %s sent %llu x %s, but %s expects %llu x %s", offer->root,
                     watch_describe(watch, source, sender), (unsigned long long)offer->count,
                     gsync_dtype_name(offer->dtype), watch_describe(watch, watch->rank, receiver),
                     (unsigned long long)receive->id.count, gsync_dtype_name(receive->id.dtype));
}

static gsync_status post_receive(struct messages *messages, gsync_request *request) {
    int named = request->message.peer, first = named < 0 ? 0 : named,
        end = named < 0 ? messages->group->size : named + 1;
    for (int source = first; source < end; source++) {
        struct peer *peer = &messages->peers[source];
        for (struct offer **at = &peer->offers, *offer; (offer = *at); at = &offer->next) {
            if (!matches(&request->message, source, &offer->id)) continue;
            if (!(*at = offer->next)) peer->offers_end = at;
            struct call_id id = offer->id;
            free(offer);
            return accept_offer(messages, request, source, &id);
        }
    }
    requests_push(&messages->receives, request);
    return GSYNC_OK;
}

static gsync_status take_posted(struct messages *messages) {
    gsync_group *group = messages->group;
    for (;;) {
        pthread_mutex_lock(&group->lock);
        gsync_request *request = requests_take(&group->posted, NULL);
        pthread_mutex_unlock(&group->lock);
        if (!request) return GSYNC_OK;
        struct peer *peer = peer_of(messages, request->message.peer);
        if (peer->open++ == 0) peer->stall = (struct stall){0};
        peer->unmatched++;
        peer->awaited = request->message.id;
        messages->moved = true;
        request->message.ticket = ++messages->tickets;
        if (request->message.id.kind == CALL_RECV) TRY(post_receive(messages, request));
        else requests_push(&peer->due, request);
    }
}

static gsync_status on_offer(struct messages *messages, int source, const struct call_id *id) {
    gsync_request *before = NULL;
    for (gsync_request *request = messages->receives.first; request;
         before = request, request = request->next)
        if (matches(&request->message, source, id))
            return accept_offer(messages, requests_take(&messages->receives, before), source, id);
    struct peer *peer = &messages->peers[source];
    struct offer *offer = malloc(sizeof *offer);
    if (!offer) return FAIL_MEMORY("a message");
    *offer = (struct offer){NULL, *id};
    *peer->offers_end = offer;
    peer->offers_end = &offer->next;
    return GSYNC_OK;
}

static bool on_acceptance(struct peer *peer, uint64_t ticket) {
    gsync_request *before = NULL, *request = peer->offered.first;
    while (request && request->message.ticket != ticket) before = request, request = request->next;
    if (!request) return false;
    request->message.accepted = true;
    peer->unmatched--;
    requests_push(&peer->due, requests_take(&peer->offered, before));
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
    struct call_id id = stream->transfer.header.call;
    if (id.op == OFFER) return on_offer(messages, source, &id);
    if (id.op == ACCEPTANCE && on_acceptance(peer, id.digest)) return GSYNC_OK;
    if (id.op != ANNOUNCEMENT || !peer->accepted.first || peer->accepted.first->message.ticket != id.digest)
        return FAIL_RANK(GSYNC_ERR_CORRUPT, source, "a message from rank %d was damaged on its way", source);
    stream->id = id;
    begin_frame(messages, source, INCOMING, requests_take(&peer->accepted, NULL));
    return GSYNC_OK;
}

static void begin_notice(struct messages *messages, int rank) {
    struct peer *peer = &messages->peers[rank];
    const struct message *message = &peer->due.first->message;
    struct call_id *id = &peer->streams[OUTGOING].id;
    *id = message->id;
    id->digest = message->ticket;
    id->op = id->kind == CALL_RECV ? ACCEPTANCE : message->accepted ? ANNOUNCEMENT : OFFER;
    begin_frame(messages, rank, OUTGOING, NULL);
}

static void on_notice_sent(struct messages *messages, int rank) {
    struct peer *peer = &messages->peers[rank];
    gsync_request *request = requests_take(&peer->due, NULL);
    enum notice notice = peer->streams[OUTGOING].id.op;
    if (notice == ANNOUNCEMENT) begin_frame(messages, rank, OUTGOING, request);
    else requests_push(notice == OFFER ? &peer->offered : &peer->accepted, request);
}

static gsync_status advance(struct messages *messages, int rank, enum direction direction) {
    struct peer *peer = &messages->peers[rank];
    struct stream *stream = &peer->streams[direction];
    if (!stream->busy && direction == OUTGOING && peer->due.first) begin_notice(messages, rank);
    if (!stream->busy && direction == INCOMING) {
        stream->id = (struct call_id){.kind = CALL_RECV};
        begin_frame(messages, rank, INCOMING, NULL);
    }
    if (!stream->busy) return GSYNC_OK;
    stream->transfer.may_end = peer->open == 0; /* only a receive from anybody is listening */
    enum transfer_state state;
    TRY(mesh_advance(&messages->mesh, rank, &stream->transfer, &state));
    if (state == TRANSFER_WAITING) return GSYNC_OK;
    messages->moved = true;
    peer->stall = (struct stall){0};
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
    return messages->anybody->open > 0 && !watch_is_gone(messages->group->watch, rank);
}

static gsync_status pass(struct messages *messages) {
    TRY(take_posted(messages));
    for (int rank = 0; rank < messages->group->size; rank++) {
        TRY(advance(messages, rank, OUTGOING));
        if (listens_to(messages, rank)) TRY(advance(messages, rank, INCOMING));
    }
    return GSYNC_OK;
}

static gsync_status rest(struct messages *messages) {
    gsync_group *group = messages->group;
    for (int rank = 0; rank <= group->size; rank++) {
        struct peer *peer = &messages->peers[rank];
        /* A peer whose part is done may have left, while its data is still on the way. */
        int awaited = peer != messages->anybody && peer->unmatched > 0 ? rank : NO_RANK;
        if (peer->open > 0) TRY(watch_stalled(group->watch, &peer->awaited, awaited, &peer->stall));
        if (peer == messages->anybody) break;
        if (peer->streams[OUTGOING].busy) mesh_await(&messages->mesh, &peer->streams[OUTGOING].transfer);
        if (listens_to(messages, rank)) mesh_await(&messages->mesh, &peer->streams[INCOMING].transfer);
    }
    mesh_sleep(&messages->mesh);
    return GSYNC_OK;
}

static gsync_status finish_some(struct messages *messages) {
    for (messages->finished = false; !messages->finished;) {
        messages->moved = false;
        TRY(team_check(messages->mesh.team, &(struct call_id){.kind = CALL_RECV}));
        TRY(pass(messages));
        if (messages->moved) mesh_moved(&messages->mesh);
        else if (mesh_idle(&messages->mesh)) TRY(rest(messages));
    }
    return GSYNC_OK;
}

static void fail_list(struct messages *messages, struct requests *list, gsync_status status) {
    for (gsync_request *request; (request = requests_take(list, NULL));) finish(messages, request, status);
}

static void fail_all(struct messages *messages, gsync_status status) {
    gsync_group *group = messages->group;
    pthread_mutex_lock(&group->lock);
    struct requests posted = group->posted;
    group->posted = (struct requests){0};
    pthread_mutex_unlock(&group->lock);
    fail_list(messages, &posted, status);
    fail_list(messages, &messages->receives, status);
    for (struct peer *peer = messages->peers; peer < messages->anybody; peer++) {
        fail_list(messages, &peer->due, status);
        fail_list(messages, &peer->offered, status);
        fail_list(messages, &peer->accepted, status);
        for (struct stream *stream = peer->streams; stream < peer->streams + 2; stream++) {
            if (stream->data) finish(messages, stream->data, status);
            stream->data = NULL;
        }
    }
}

void messages_drive(gsync_group *group) {
    struct messages *messages = group->messages;
    gsync_status status = messages->failed ? watch_error(group->watch) : finish_some(messages);
    messages->failed = status != GSYNC_OK;
    if (messages->failed) fail_all(messages, watch_fail(group->watch, status));
}

void messages_destroy(struct messages *messages) {
    if (!messages) return;
    mesh_destroy(&messages->mesh);
    for (struct peer *peer = messages->peers; peer < messages->anybody; peer++)
        for (struct offer *offer; (offer = peer->offers); free(offer)) peer->offers = offer->next;
    free(messages);
}

gsync_status messages_create(gsync_group *group, struct messages **messages) {
    struct messages *made = calloc(1, sizeof *made + (group->size + 1) * sizeof *made->peers);
    if (!made) return FAIL_MEMORY("messages");
    made->group = group;
    made->anybody = &made->peers[group->size];
    for (struct peer *peer = made->peers; peer < made->anybody; peer++) peer->offers_end = &peer->offers;
    gsync_status status = mesh_create(&group->communicator.team, FOR_MESSAGES, &made->mesh);
    if (status == GSYNC_OK) *messages = made;
    else messages_destroy(made);
    return status;
}

void messages_kick(struct messages *messages) { mesh_kick(&messages->mesh); }
