/* The MPI transport, which carries a byte stream in MPI_Isend and MPI_Irecv.
 *
 * MPI cannot be forced to release a buffer. So it only ever sees the link's bounce buffers, and a failed call
 * can return the user's at once. MPI also makes progress only while it is called, so bytes count as sent only
 * when their request has completed. */
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/types.h"
#include "transport/mpi/route.h"

enum { BOUNCE_BUFFERS = 4, BOUNCE_BYTES = 128 << 10, CANCEL_TESTS = 16 };

struct bounce_buffer {
    mpi_handle request; /* 0 once it is complete */
    size_t bytes;       /* of its message */
};

struct mpi_stream {
    struct mpi_stream_tag setup; /* its tag is 0 until it is known */
    struct bounce_buffer bounces[BOUNCE_BUFFERS];
    size_t oldest, next; /* the bounce buffers in use; both only grow */
    size_t unreported;   /* outgoing: the bytes in them */
    size_t taken;        /* incoming: from the oldest */
};

struct mpi_link {
    struct link link;
    struct mpi_port *port;
    int peer;
    mpi_handle setup_request;
    struct mpi_stream streams[2];
    char memory[2][BOUNCE_BUFFERS][BOUNCE_BYTES];
};

/* A position in the caller's parts. */
struct iovec_cursor {
    const struct iovec *part;
    size_t offset, left;
};

static struct iovec_cursor cursor_at(const struct iovec *parts, int count, size_t offset) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += parts[i].iov_len;
    return (struct iovec_cursor){parts, offset, bytes - offset};
}

static size_t copy(struct iovec_cursor *cursor, enum direction direction, char *bounce, size_t room) {
    size_t bytes = min_size(room, cursor->left);
    for (size_t done = 0, piece; done < bytes; done += piece, cursor->offset += piece) {
        while (cursor->offset >= cursor->part->iov_len) cursor->offset -= cursor->part++->iov_len;
        char *user = (char *)cursor->part->iov_base + cursor->offset;
        piece = min_size(bytes - done, cursor->part->iov_len - cursor->offset);
        if (direction == OUTGOING) memcpy(bounce + done, user, piece);
        else memcpy(user, bounce + done, piece);
    }
    cursor->left -= bytes;
    return bytes;
}

static gsync_status test(mpi_handle *request, struct mpi_status *status) {
    int done = 0;
    gsync_status result = *request ? MPI_CALL(Test, request, &done, status) : GSYNC_OK;
    if (done || result != GSYNC_OK) *request = 0;
    return result;
}

static gsync_status post_sends(struct mpi_link *mpi, struct iovec_cursor cursor) {
    struct mpi_stream *out = &mpi->streams[OUTGOING];
    if (!out->setup.tag) TRY(mpi_port_send_tag(mpi->port, mpi->peer, &out->setup, &mpi->setup_request));
    for (; cursor.left > 0 && out->next - out->oldest < BOUNCE_BUFFERS; out->next++) {
        struct bounce_buffer *bounce = &out->bounces[out->next % BOUNCE_BUFFERS];
        char *memory = mpi->memory[OUTGOING][out->next % BOUNCE_BUFFERS];
        out->unreported += bounce->bytes = copy(&cursor, OUTGOING, memory, BOUNCE_BYTES);
        TRY(MPI_CALL(Isend, memory, (int)bounce->bytes, mpi_api()->byte, mpi->peer, (int)out->setup.tag,
                     mpi_port_comm(mpi->port), &bounce->request));
    }
    return test(&mpi->setup_request, &(struct mpi_status){0});
}

static gsync_status send_some(struct mpi_link *mpi, const struct iovec *parts, int count, size_t *moved) {
    struct mpi_stream *out = &mpi->streams[OUTGOING];
    TRY(post_sends(mpi, cursor_at(parts, count, out->unreported)));
    for (; out->oldest < out->next; out->oldest++) {
        struct bounce_buffer *bounce = &out->bounces[out->oldest % BOUNCE_BUFFERS];
        TRY(test(&bounce->request, &(struct mpi_status){0}));
        if (bounce->request) break;
        *moved += bounce->bytes;
        out->unreported -= bounce->bytes;
    }
    return GSYNC_OK;
}

/* This posts only as many receives as the wanted bytes must fill, so that none is left open between calls. */
static gsync_status post_receives(struct mpi_link *mpi, size_t wanted) {
    struct mpi_stream *in = &mpi->streams[INCOMING];
    for (; in->next - in->oldest < min_size(BOUNCE_BUFFERS, divide_up(wanted, BOUNCE_BYTES)); in->next++)
        TRY(MPI_CALL(Irecv, mpi->memory[INCOMING][in->next % BOUNCE_BUFFERS], BOUNCE_BYTES, mpi_api()->byte,
                     mpi->peer, (int)in->setup.tag, mpi_port_comm(mpi->port),
                     &in->bounces[in->next % BOUNCE_BUFFERS].request));
    return GSYNC_OK;
}

static gsync_status test_receive(struct bounce_buffer *bounce) {
    struct mpi_status status;
    int bytes = 0;
    if (!bounce->request) return GSYNC_OK;
    TRY(test(&bounce->request, &status));
    if (!bounce->request) TRY(MPI_CALL(Get_count, &status, mpi_api()->byte, &bytes));
    bounce->bytes = bytes;
    return GSYNC_OK;
}

static gsync_status receive_some(struct mpi_link *mpi, const struct iovec *parts, int count, size_t *moved) {
    struct mpi_stream *in = &mpi->streams[INCOMING];
    if (!in->setup.tag) TRY(mpi_port_receive_tag(mpi->port, mpi->peer, &in->setup));
    if (!in->setup.tag) return GSYNC_OK;
    for (struct iovec_cursor cursor = cursor_at(parts, count, 0); cursor.left > 0;) {
        TRY(post_receives(mpi, cursor.left));
        struct bounce_buffer *bounce = &in->bounces[in->oldest % BOUNCE_BUFFERS];
        TRY(test_receive(bounce));
        if (bounce->request) break;
        size_t bytes = copy(&cursor, INCOMING, mpi->memory[INCOMING][in->oldest % BOUNCE_BUFFERS] + in->taken,
                            bounce->bytes - in->taken);
        *moved += bytes;
        if ((in->taken += bytes) == bounce->bytes) in->taken = 0, in->oldest++;
    }
    return GSYNC_OK;
}

static ssize_t mpi_move(struct link *link, enum direction direction, const struct iovec *parts, int count) {
    size_t moved = 0;
    if (mpi_lock() != GSYNC_OK) return -LINK_SEE_LAST_ERROR;
    gsync_status status =
        (direction == OUTGOING ? send_some : receive_some)((struct mpi_link *)link, parts, count, &moved);
    return mpi_unlock(status) == GSYNC_OK ? (ssize_t)moved : -LINK_SEE_LAST_ERROR;
}

/* Returns whether MPI has released the request's buffer. Only a receive can be cancelled. */
static bool cancel_request(mpi_handle *request, enum direction direction) {
    if (*request && direction == INCOMING) mpi_api()->Cancel(request);
    for (int i = 0; i < CANCEL_TESTS && *request; i++) test(request, &(struct mpi_status){0});
    if (!*request) return true;
    mpi_api()->Request_free(request);
    return false;
}

static void mpi_close(struct link *link) {
    struct mpi_link *mpi = (struct mpi_link *)link;
    if (mpi_lock() != GSYNC_OK) {
        free(mpi);
        return;
    }
    bool unused = cancel_request(&mpi->setup_request, OUTGOING);
    for (enum direction direction = OUTGOING; direction <= INCOMING; direction++)
        for (int i = 0; i < BOUNCE_BUFFERS; i++)
            unused &= cancel_request(&mpi->streams[direction].bounces[i].request, direction);
    if (unused) free(mpi);
    else mpi_abandon(mpi);
    mpi_unlock(GSYNC_OK);
}

/* Names a stream with a number that both ends compute alike and that no other stream between them has. */
static uint64_t stream_id(const struct health *health, enum transport_channel channel, int from, int to) {
    return hash_add(hash_add(hash_add(hash_add(job_nonce(health->job), health->id), channel), from), to);
}

static gsync_status mpi_connect(const struct transport_context *context, const struct link_request *request,
                                struct link *links[2]) {
    const struct mpi_route *route = context->states[GSYNC_TRANSPORT_MPI];
    struct mpi_link *mpi = malloc(sizeof *mpi);
    if (!mpi) return FAIL_MEMORY("an MPI link");
    memset(mpi, 0, offsetof(struct mpi_link, memory)); /* unused buffers cost no pages */
    mpi->link.transport = &MPI_TRANSPORT;
    mpi->port = route->port;
    mpi->peer = route->ranks[request->peer];
    mpi->streams[OUTGOING].setup.stream =
        stream_id(context->health, request->channel, context->rank, request->peer);
    mpi->streams[INCOMING].setup.stream =
        stream_id(context->health, request->channel, request->peer, context->rank);
    links[OUTGOING] = links[INCOMING] = &mpi->link;
    return GSYNC_OK;
}

static bool mpi_can_reach(const struct transport_context *context, __attribute__((unused)) int peer) {
    return context->states[GSYNC_TRANSPORT_MPI] != NULL;
}

const struct transport MPI_TRANSPORT = {
    "mpi",         GSYNC_TRANSPORT_MPI, mpi_route_create, mpi_route_destroy,
    mpi_can_reach, mpi_connect,         mpi_close,        .move = mpi_move};
