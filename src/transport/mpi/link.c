/* MPI cannot be made to give a buffer back, so it only ever sees the link's own slots, and a failed call
 * can return at once. Nor does it move anything unless it is called, so bytes count as sent only when it
 * has finished with them. */
#include "transport/mpi/link.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/types.h"

enum { SLOTS = 4, SLOT_BYTES = 128 << 10, CANCEL_TESTS = 16 };

struct slot {
    mpi_handle request; /* 0 once it is complete */
    size_t bytes;       /* of its message */
};

struct stream {
    struct mpi_greeting greeting; /* its tag is 0 until it is known */
    struct slot slots[SLOTS];
    size_t oldest, next; /* the slots in use; both only grow */
    size_t unreported;   /* outgoing: the bytes in them */
    size_t taken;        /* incoming: from the oldest */
};

struct mpi_link {
    struct link link;
    struct mpi_port *port;
    int peer;
    mpi_handle greeting_request;
    struct stream streams[2];
    char memory[2][SLOTS][SLOT_BYTES];
};

/* A place in the caller's parts. */
struct cursor {
    const struct iovec *part;
    size_t offset, left;
};

static struct cursor cursor_at(const struct iovec *parts, int count, size_t offset) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += parts[i].iov_len;
    return (struct cursor){parts, offset, bytes - offset};
}

static size_t copy(struct cursor *cursor, enum direction direction, char *slot, size_t room) {
    size_t bytes = min_size(room, cursor->left);
    for (size_t done = 0, piece; done < bytes; done += piece, cursor->offset += piece) {
        while (cursor->offset >= cursor->part->iov_len) cursor->offset -= cursor->part++->iov_len;
        char *user = (char *)cursor->part->iov_base + cursor->offset;
        piece = min_size(bytes - done, cursor->part->iov_len - cursor->offset);
        if (direction == OUTGOING) memcpy(slot + done, user, piece);
        else memcpy(user, slot + done, piece);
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

static gsync_status post_sends(struct mpi_link *mpi, struct cursor cursor) {
    struct stream *out = &mpi->streams[OUTGOING];
    if (!out->greeting.tag) TRY(mpi_port_greet(mpi->port, mpi->peer, &out->greeting, &mpi->greeting_request));
    for (; cursor.left > 0 && out->next - out->oldest < SLOTS; out->next++) {
        struct slot *slot = &out->slots[out->next % SLOTS];
        char *memory = mpi->memory[OUTGOING][out->next % SLOTS];
        out->unreported += slot->bytes = copy(&cursor, OUTGOING, memory, SLOT_BYTES);
        TRY(MPI_CALL(Isend, memory, (int)slot->bytes, mpi_api()->byte, mpi->peer, (int)out->greeting.tag,
                     mpi_port_comm(mpi->port), &slot->request));
    }
    return test(&mpi->greeting_request, &(struct mpi_status){0});
}

static gsync_status send_some(struct mpi_link *mpi, const struct iovec *parts, int count, size_t *moved) {
    struct stream *out = &mpi->streams[OUTGOING];
    TRY(post_sends(mpi, cursor_at(parts, count, out->unreported)));
    for (; out->oldest < out->next; out->oldest++) {
        struct slot *slot = &out->slots[out->oldest % SLOTS];
        TRY(test(&slot->request, &(struct mpi_status){0}));
        if (slot->request) break;
        *moved += slot->bytes;
        out->unreported -= slot->bytes;
    }
    return GSYNC_OK;
}

/* Only as many as the wanted bytes must fill, so that none is left open between calls. */
static gsync_status post_receives(struct mpi_link *mpi, size_t wanted) {
    struct stream *in = &mpi->streams[INCOMING];
    for (; in->next - in->oldest < min_size(SLOTS, divide_up(wanted, SLOT_BYTES)); in->next++)
        TRY(MPI_CALL(Irecv, mpi->memory[INCOMING][in->next % SLOTS], SLOT_BYTES, mpi_api()->byte, mpi->peer,
                     (int)in->greeting.tag, mpi_port_comm(mpi->port), &in->slots[in->next % SLOTS].request));
    return GSYNC_OK;
}

static gsync_status test_receive(struct slot *slot) {
    struct mpi_status status;
    int bytes = 0;
    if (!slot->request) return GSYNC_OK;
    TRY(test(&slot->request, &status));
    if (!slot->request) TRY(MPI_CALL(Get_count, &status, mpi_api()->byte, &bytes));
    slot->bytes = bytes;
    return GSYNC_OK;
}

static gsync_status receive_some(struct mpi_link *mpi, const struct iovec *parts, int count, size_t *moved) {
    struct stream *in = &mpi->streams[INCOMING];
    if (!in->greeting.tag) TRY(mpi_port_listen(mpi->port, mpi->peer, &in->greeting));
    if (!in->greeting.tag) return GSYNC_OK;
    for (struct cursor cursor = cursor_at(parts, count, 0); cursor.left > 0;) {
        TRY(post_receives(mpi, cursor.left));
        struct slot *slot = &in->slots[in->oldest % SLOTS];
        TRY(test_receive(slot));
        if (slot->request) break;
        size_t bytes = copy(&cursor, INCOMING, mpi->memory[INCOMING][in->oldest % SLOTS] + in->taken,
                            slot->bytes - in->taken);
        *moved += bytes;
        if ((in->taken += bytes) == slot->bytes) in->taken = 0, in->oldest++;
    }
    return GSYNC_OK;
}

static ssize_t mpi_move(struct link *link, enum direction direction, const struct iovec *parts, int count) {
    size_t moved = 0;
    if (mpi_lock() != GSYNC_OK) return -LINK_EXPLAINED;
    gsync_status status =
        (direction == OUTGOING ? send_some : receive_some)((struct mpi_link *)link, parts, count, &moved);
    mpi_unlock();
    return status == GSYNC_OK ? (ssize_t)moved : -LINK_EXPLAINED;
}

/* Returns whether MPI has let go of the request's buffer. Only a receive can be cancelled. */
static bool withdraw(mpi_handle *request, enum direction direction) {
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
    bool unused = withdraw(&mpi->greeting_request, OUTGOING);
    for (enum direction direction = OUTGOING; direction <= INCOMING; direction++)
        for (int i = 0; i < SLOTS; i++)
            unused &= withdraw(&mpi->streams[direction].slots[i].request, direction);
    if (unused) free(mpi);
    else mpi_abandon(mpi);
    mpi_unlock();
}

static const struct link_ops OVER_MPI = {.move = mpi_move, .close = mpi_close};

gsync_status mpi_link_create(struct mpi_port *port, int peer, const uint64_t streams[2], struct link **link) {
    struct mpi_link *mpi = malloc(sizeof *mpi);
    if (!mpi) return FAIL_MEMORY("an MPI link");
    memset(mpi, 0, offsetof(struct mpi_link, memory)); /* slots that are never used cost nothing */
    mpi->link.ops = &OVER_MPI;
    mpi->port = port;
    mpi->peer = peer;
    mpi->streams[OUTGOING].greeting.stream = streams[OUTGOING];
    mpi->streams[INCOMING].greeting.stream = streams[INCOMING];
    *link = &mpi->link;
    return GSYNC_OK;
}
